// Layer norm over the last axis of x + shift + x2, or without `centers` RMS norm, in one pass.
// With `keep`, x + shift goes through a dropout first: it is zero where that is, or else times
// `boost`.
#include "kernels/sample/layer_norm.h"

namespace kf {
namespace {

template <class T>
struct NormalizeRow : RowFunctor<T> {
  using A = Wide<T>;
  static constexpr int kSums = 0;

  explicit NormalizeRow(const Call& call)
      : RowFunctor<T>(call),
        x2(call.data<T>("x2")),
        out(call.data<T>("out")),
        total(call.data<T>("total")),
        epsilon(call.real("epsilon")) {}

  template <int V>
  KF_INLINE Packed<T, V> sum(const Lanes<Packed<T, V>, 2>& operands, int64_t first,
                             int64_t column) const {
    if (!x2 && !this->shift) return operands[0];
    auto z = this->template shifted<V>(operands[0], column);
    if (this->keep) z = this->dropped(z, first + column);
    const auto other = unpack(operands[1]);
    KF_LANES (i, V) z[i] += other[i];
    return pack<T>(z);
  }

  template <class Walk>
  KF_INLINE void operator()(Walk& walk, int64_t row) const {
    const int64_t first = row * this->width;
    auto read = [&](auto lanes, int64_t column) {
      constexpr int V = decltype(lanes)::value;
      if (this->keep) prefetch(this->keep + first + column);
      return Lanes<Packed<T, V>, 2>{fetch<V>(this->x + first + column),
                                    x2 ? fetch<V>(x2 + first + column) : Packed<T, V>{}};
    };
    const auto corner = read(Width<1>{}, 0);
    const auto operands = walk.hold(read);
    const auto input = walk.keep([&](auto lanes, const Place& at) {
      return sum<decltype(lanes)::value>(operands(lanes, at), first, at.column);
    });
    A mean = 0;
    auto deviations = [&](auto lanes, const Place& at) {
      auto z = unpack(input(lanes, at));
      KF_LANES (i, decltype(lanes)::value) z[i] -= mean;
      return Lanes<decltype(z), 1>{z};
    };
    if (this->centers) {
      // Taken about one of the values, the mean of a constant row is exact.
      mean = unpack(sum<1>(corner, first, 0))[0];
      mean += walk.template mean<1>(deviations)[0];
    }
    const A variance = walk.template mean<1>([&](auto lanes, const Place& at) {
      auto z = deviations(lanes, at);
      KF_LANES (i, decltype(lanes)::value) z[0][i] *= z[0][i];
      return z;
    })[0];
    const A inv_std = 1 / std::sqrt(variance + epsilon);
    walk.each([&](auto lanes, const Place& at) {
      auto n = deviations(lanes, at)[0];
      KF_LANES (i, decltype(lanes)::value) n[i] *= inv_std;
      const auto z = this->rescaled(n, at.column);
      if (total) put(total + first + at.column, input(lanes, at));
      store(out + first + at.column, z);
      if (at.column == 0) this->moments[row] = {mean, inv_std};
    });
  }

  const T* x2;
  T *out, *total;
  A epsilon;
};

// `total` is the sum, which `x2` implies.
struct LayerNorm {
  static Kernel declare() {
    return {"LayerNorm",
            {{"x"},
             optional("x2"),
             optional("shift", Role::kWide),
             {"gamma", Role::kWide},
             optional("beta", Role::kWide),
             optional("keep", Role::kByte)},
            {{"out"}, {"total"}, {"moments", Role::kWide}},
            {"epsilon", "centers", "want_total", "boost"}};
  }

  static void infer(Call& call) {
    const Shape shape = infer_rows(call);
    call.expect("x2", shape);
    require(call.has("x2") || !call.has("keep"), "`keep` needs `x2`");
    call.produce("out", shape);
    if (call.has("x2") || call.integer("want_total")) call.produce("total", shape);
    call.produce("moments", shape.with_width(2));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    for_rows<T>(call, device, NormalizeRow<T>(call));
  }
};

const Register<LayerNorm> layer_norm;

}  // namespace
}  // namespace kf
