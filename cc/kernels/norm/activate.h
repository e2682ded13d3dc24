// The epilogue that writes activation(norm(values) + norm2(x2)).
#pragma once

#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

// Only kShortcut takes x2, which costs registers.
template <class T, bool kShortcut, class Function>
struct AddAndActivate {
  using A = Wide<T>;
  static constexpr int kSums = 0, kRows = kShortcut ? 2 : 4;

  AddAndActivate(const Call& call, int channels)
      : x2(call.data<T>("x2")),
        norm(call.data<A>("norm")),
        norm2(call.data<A>("norm2")),
        out(call.data<T>("out")),
        channels(channels),
        activation(call) {}

  template <int V>
  KF_INLINE Lanes<Affine<A, V>, 1 + kShortcut> prepare(int channel) const {
    Lanes<Affine<A, V>, 1 + kShortcut> affine;
    affine[0] = Affine<A, V>::of(norm, channels, channel);
    if constexpr (kShortcut) affine[1] = Affine<A, V>::of(norm2, channels, channel);
    return affine;
  }

  KF_INLINE void hint(int64_t row, int channel) const {
    if (x2) prefetch(x2 + row * channels + channel);
  }

  template <int V>
  KF_INLINE Packed<T, V> read(int64_t row, int channel) const {
    return kShortcut && x2 ? fetch<V>(x2 + row * channels + channel) : Packed<T, V>{};
  }

  template <int V, class Constants>
  KF_INLINE Packed<T, V> result(const Constants& affine, const Packed<T, V>& operand,
                                const Packed<T, V>& values) const {
    return pack<T>(activated(affine, operand, unpack(values)));
  }

  template <int V, class Constants>
  KF_INLINE void apply(int64_t row, int channel, const Constants& affine,
                       const Packed<T, V>& operand, Lanes<A, V> z, Lanes<A, V>*) const {
    store(out + row * channels + channel, activated(affine, operand, z));
  }

  template <int V, class Constants>
  KF_INLINE Lanes<A, V> activated(const Constants& affine, const Packed<T, V>& operand,
                                  Lanes<A, V> z) const {
    KF_LANES (i, V) z[i] = affine[0](z[i], i);
    if (kShortcut && x2) {
      const auto shortcut = unpack(operand);
      KF_LANES (i, V) z[i] += affine[kShortcut](shortcut[i], i);
    }
    return activation.forward(z);
  }

  const T* x2;
  const A *norm, *norm2;
  T* out;
  int channels;
  Function activation;
};

}  // namespace KF_PLATFORM
}  // namespace kf
