// Layer norm over the last axis of x + x2, or without `centers` RMS norm, in one pass each way.
#include "kernels/sample/rows.h"

namespace kf {
namespace {

// What the backward pass is told about each row.
template <class A>
struct RowMoments {
  A mean, inv_std;
};

template <class T>
struct NormalizeRow {
  using A = Wide<T>;
  static constexpr int kSums = 0;

  explicit NormalizeRow(const Call& call)
      : x(call.data<T>("x")),
        x2(call.data<T>("x2")),
        gamma(call.data<A>("gamma")),
        beta(call.data<A>("beta")),
        out(call.data<T>("out")),
        total(call.data<T>("total")),
        moments(call.data<RowMoments<A>>("moments")),
        width(call.shape("x").back()),
        epsilon(call.real("epsilon")),
        centers(call.integer("centers")) {}

  template <int V>
  KF_INLINE Packed<T, V> sum(const Lanes<Packed<T, V>, 2>& operands) const {
    if (!x2) return operands[0];
    auto z = unpack(operands[0]);
    const auto other = unpack(operands[1]);
    KF_LANES (i, V) z[i] += other[i];
    return pack<T>(z);
  }

  template <class Walk>
  KF_INLINE void operator()(Walk& walk, int64_t row) const {
    const int64_t first = row * width;
    auto read = [&](auto lanes, int64_t column) {
      constexpr int V = decltype(lanes)::value;
      return Lanes<Packed<T, V>, 2>{fetch<V>(x + first + column),
                                    x2 ? fetch<V>(x2 + first + column) : Packed<T, V>{}};
    };
    const auto operands = walk.hold(read);
    A mean = 0;
    auto deviations = [&](auto lanes, const Place& at) {
      auto z = unpack(sum(operands(lanes, at)));
      KF_LANES (i, decltype(lanes)::value) z[i] -= mean;
      return Lanes<decltype(z), 1>{z};
    };
    if (centers) {
      // Taken about one of the values, the mean of a constant row is exact.
      mean = unpack(sum(read(Width<1>{}, 0)))[0];
      mean += walk.template mean<1>(deviations)[0];
    }
    const A variance = walk.template mean<1>([&](auto lanes, const Place& at) {
      auto z = deviations(lanes, at);
      KF_LANES (i, decltype(lanes)::value) z[0][i] *= z[0][i];
      return z;
    })[0];
    const A inv_std = 1 / std::sqrt(variance + epsilon);
    walk.each([&](auto lanes, const Place& at) {
      constexpr int V = decltype(lanes)::value;
      const auto scale = load<V>(gamma + at.column);
      const auto offset = beta ? load<V>(beta + at.column) : Lanes<A, V>{};
      auto z = deviations(lanes, at)[0];
      KF_LANES (i, V) z[i] = std::fma(z[i] * inv_std, scale[i], offset[i]);
      if (total) put(total + first + at.column, sum(operands(lanes, at)));
      store(out + first + at.column, z);
      if (at.column == 0) moments[row] = {mean, inv_std};
    });
  }

  const T *x, *x2;
  const A *gamma, *beta;
  T *out, *total;
  RowMoments<A>* moments;
  int64_t width;
  A epsilon;
  bool centers;
};

Shape infer_rows(const Call& call) {
  const Shape& shape = call.shape("x");
  require(shape.rank() > 0 && shape.back() != 0 && shape.back() < 1 << 28,
          "`x` must have from 1 to 2^28 channels. Received: shape ", shape);
  call.expect("gamma", {shape.back()});
  return shape;
}

// `total` is x + x2.
struct LayerNorm {
  static Kernel declare() {
    return {"LayerNorm",
            {{"x"}, optional("x2"), {"gamma", Role::kWide}, optional("beta", Role::kWide)},
            {{"out"}, {"total"}, {"moments", Role::kWide}},
            {"epsilon", "centers"}};
  }

  static void infer(Call& call) {
    const Shape shape = infer_rows(call);
    call.expect("x2", shape);
    call.expect("beta", {shape.back()});
    call.produce("out", shape);
    if (call.has("x2")) call.produce("total", shape);
    call.produce("moments", shape.with_width(2));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    for_rows<T>(call, device, NormalizeRow<T>(call));
  }
};

// With n the normalised row and g = grad * gamma, the gradient is
// inv_std * (g - mean(g) - n * mean(g * n)), where RMS norm has no mean(g).
template <class T>
struct UnwindRow {
  using A = Wide<T>;
  static constexpr int kSums = 2;

  explicit UnwindRow(const Call& call)
      : x(call.data<T>("x")),
        grad(call.data<T>("grad")),
        addend(call.data<T>("addend")),
        gamma(call.data<A>("gamma")),
        moments(call.data<RowMoments<A>>("moments")),
        grad_x(call.data<T>("grad_x")),
        width(call.shape("x").back()),
        centers(call.integer("centers")) {}

  template <class Walk>
  KF_INLINE void operator()(Walk& walk, int64_t row) const {
    const int64_t first = row * width;
    const RowMoments<A> own = moments[row];
    const auto operands = walk.hold([&](auto lanes, int64_t column) {
      constexpr int V = decltype(lanes)::value;
      return Lanes<Packed<T, V>, 2>{fetch<V>(x + first + column), fetch<V>(grad + first + column)};
    });
    auto normalized = [&](auto lanes, const Place& at) {
      auto n = unpack(operands(lanes, at)[0]);
      KF_LANES (i, decltype(lanes)::value) n[i] = (n[i] - own.mean) * own.inv_std;
      return n;
    };
    auto scaled = [&](auto lanes, const Place& at) {
      constexpr int V = decltype(lanes)::value;
      auto g = unpack(operands(lanes, at)[1]);
      const auto scale = load<V>(gamma + at.column);
      KF_LANES (i, V) g[i] *= scale[i];
      return g;
    };
    const auto means = walk.template mean<2>([&](auto lanes, const Place& at) {
      const auto g = scaled(lanes, at);
      auto moment = normalized(lanes, at);
      KF_LANES (i, decltype(lanes)::value) moment[i] *= g[i];
      return Lanes<decltype(moment), 2>{g, moment};
    });
    const A drift = centers ? means[0] : 0;
    walk.each([&](auto lanes, const Place& at) {
      constexpr int V = decltype(lanes)::value;
      auto sum = unpack(addend ? fetch<V>(addend + first + at.column) : Packed<T, V>{});
      auto n = normalized(lanes, at);
      const auto g = scaled(lanes, at);
      KF_LANES (i, V) sum[i] = std::fma(g[i] - drift - n[i] * means[1], own.inv_std, sum[i]);
      const auto upstream = unpack(operands(lanes, at)[1]);
      KF_LANES (i, V) n[i] *= upstream[i];
      walk.add(at, Lanes<Lanes<A, V>, 2>{upstream, n});
      store(grad_x + first + at.column, sum);
    });
  }

  const T *x, *grad, *addend;
  const A* gamma;
  const RowMoments<A>* moments;
  T* grad_x;
  int64_t width;
  bool centers;
};

// `x` is the sum that was normalised, and `addend` a further gradient of that.
struct LayerNormGrad {
  static Kernel declare() {
    return {"LayerNormGrad",
            {{"grad"}, optional("addend"), {"x"}, {"gamma", Role::kWide}, {"moments", Role::kWide}},
            {{"grad_x"}, {"grad_gamma", Role::kWide}, {"grad_beta", Role::kWide}},
            {"centers"}};
  }

  static void infer(Call& call) {
    const Shape shape = infer_rows(call);
    for (const char* name : {"grad", "addend"}) call.expect(name, shape);
    call.expect("moments", shape.with_width(2));
    call.produce("grad_x", shape);
    for (const char* name : {"grad_gamma", "grad_beta"}) call.produce(name, {shape.back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    using A = Wide<T>;
    A *grad_gamma = call.data<A>("grad_gamma"), *grad_beta = call.data<A>("grad_beta");
    auto write = KF_LAMBDA(int64_t column, const Lanes<double, 2>& totals) {
      grad_beta[column] = totals[0], grad_gamma[column] = totals[1];
    };
    device.finish<2>(for_rows<T>(call, device, UnwindRow<T>(call)), write);
  }
};

const Register<LayerNorm> layer_norm;
const Register<LayerNormGrad> layer_norm_grad;

}  // namespace
}  // namespace kf
