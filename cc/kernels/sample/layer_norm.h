// What layer norm's two passes share.
#pragma once

#include "kernels/sample/rows.h"

namespace kf {
inline namespace KF_PLATFORM {

// What the backward pass is told about each row.
template <class A>
struct RowMoments {
  A mean, inv_std;
};

inline Shape infer_rows(const Call& call) {
  const Shape& shape = call.shape("x");
  require(shape.rank() > 0 && shape.back() != 0 && shape.back() < 1 << 28,
          "`x` must have from 1 to 2^28 channels. Received: shape ", shape);
  for (const char* name : {"shift", "gamma", "beta"}) call.expect(name, {shape.back()});
  call.expect("keep", shape);
  return shape;
}

template <class T>
struct RowFunctor {
  using A = Wide<T>;

  explicit RowFunctor(const Call& call)
      : x(call.data<T>("x")),
        shift(call.data<A>("shift")),
        gamma(call.data<A>("gamma")),
        beta(call.data<A>("beta")),
        keep(call.data<uint8_t>("keep")),
        boost(call.real("boost")),
        moments(call.data<RowMoments<A>>("moments")),
        width(call.shape("x").back()),
        centers(call.integer("centers")) {}

  template <int V>
  KF_INLINE Lanes<A, V> shifted(const Packed<T, V>& stored, int64_t column) const {
    auto z = unpack(stored);
    if (!shift) return z;
    const auto amount = load<V>(shift + column);
    KF_LANES (i, V) z[i] += amount[i];
    return z;
  }

  template <int V>
  KF_INLINE Lanes<A, V> dropped(Lanes<A, V> z, int64_t at) const {
    const auto kept = bit_cast<Lanes<uint8_t, V>>(fetch<V>(keep + at));
    KF_LANES (i, V) z[i] = kept[i] ? z[i] * boost : 0;
    return z;
  }

  template <int V>
  KF_INLINE Lanes<A, V> rescaled(Lanes<A, V> n, int64_t column) const {
    const auto scale = load<V>(gamma + column);
    const auto offset = beta ? load<V>(beta + column) : Lanes<A, V>{};
    KF_LANES (i, V) n[i] = std::fma(n[i], scale[i], offset[i]);
    return n;
  }

  const T* x;
  const A *shift, *gamma, *beta;
  const uint8_t* keep;
  A boost;
  RowMoments<A>* moments;
  int64_t width;
  bool centers;
};

}  // namespace KF_PLATFORM
}  // namespace kf
