// The gradients of LayerNorm, in one pass. It normalised x + shift, and `addend` is a further
// gradient of that. `activated` is its output again, for the weight's gradient of the next layer.
// With `keep`, `grad_dropped` and `grad_shift` are the gradients before the dropout.
#include "kernels/sample/layer_norm.h"

namespace kf {
namespace {

// With n the normalised row and g = grad * gamma, the gradient is
// inv_std * (g - mean(g) - n * mean(g * n)), where RMS norm has no mean(g).
// The sums are the gradients of beta, of gamma and optionally of the shift. Only a functor with
// all three provides for a dropout.
template <class T, int kSumCount>
struct UnwindRow : RowFunctor<T> {
  using A = Wide<T>;
  static constexpr int kSums = kSumCount;

  explicit UnwindRow(const Call& call)
      : RowFunctor<T>(call),
        grad(call.data<T>("grad")),
        addend(call.data<T>("addend")),
        grad_x(call.data<T>("grad_x")),
        grad_dropped(call.data<T>("grad_dropped")),
        activated(call.data<T>("activated")) {}

  template <class Walk>
  KF_INLINE void operator()(Walk& walk, int64_t row) const {
    const int64_t first = row * this->width;
    const RowMoments<A> own = this->moments[row];
    const auto operands = walk.hold([&](auto lanes, int64_t column) {
      constexpr int V = decltype(lanes)::value;
      if (addend) prefetch(addend + first + column);
      if (kSums > 2 && this->keep) prefetch(this->keep + first + column);
      return Lanes<Packed<T, V>, 2>{fetch<V>(this->x + first + column),
                                    fetch<V>(grad + first + column)};
    });
    const auto input = walk.keep([&](auto lanes, const Place& at) {
      const auto x = operands(lanes, at)[0];
      return this->shift ? pack<T>(this->template shifted<decltype(lanes)::value>(x, at.column))
                         : x;
    });
    auto normalized = [&](auto lanes, const Place& at) {
      auto n = unpack(input(lanes, at));
      KF_LANES (i, decltype(lanes)::value) n[i] = (n[i] - own.mean) * own.inv_std;
      return n;
    };
    auto scaled = [&](auto lanes, const Place& at) {
      constexpr int V = decltype(lanes)::value;
      auto g = unpack(operands(lanes, at)[1]);
      const auto scale = load<V>(this->gamma + at.column);
      KF_LANES (i, V) g[i] *= scale[i];
      return g;
    };
    const auto means = walk.template mean<2>([&](auto lanes, const Place& at) {
      const auto g = scaled(lanes, at);
      auto moment = normalized(lanes, at);
      KF_LANES (i, decltype(lanes)::value) moment[i] *= g[i];
      return Lanes<decltype(moment), 2>{g, moment};
    });
    const A drift = this->centers ? means[0] : 0;
    walk.each([&](auto lanes, const Place& at) {
      constexpr int V = decltype(lanes)::value;
      auto sum = unpack(addend ? fetch<V>(addend + first + at.column) : Packed<T, V>{});
      const auto n = normalized(lanes, at), g = scaled(lanes, at);
      KF_LANES (i, V) sum[i] = std::fma(g[i] - drift - n[i] * means[1], own.inv_std, sum[i]);
      if (activated) store(activated + first + at.column, this->rescaled(n, at.column));
      store(grad_x + first + at.column, sum);
      if (kSums > 2 && this->keep) {
        sum = this->dropped(sum, first + at.column);
        store(grad_dropped + first + at.column, sum);
      }
      Lanes<Lanes<A, V>, kSums> sums = {unpack(operands(lanes, at)[1])};
      KF_LANES (i, V) sums[1][i] = sums[0][i] * n[i];
      if constexpr (kSums > 2) sums[2] = sum;
      walk.add(at, sums);
    });
  }

  const T *grad, *addend;
  T *grad_x, *grad_dropped, *activated;
};

struct LayerNormGrad {
  static Kernel declare() {
    return {"LayerNormGrad",
            {{"grad"},
             optional("addend"),
             {"x"},
             optional("shift", Role::kWide),
             {"gamma", Role::kWide},
             optional("beta", Role::kWide),
             {"moments", Role::kWide},
             optional("keep", Role::kByte)},
            {{"grad_x"},
             {"activated"},
             {"grad_gamma", Role::kWide},
             {"grad_beta", Role::kWide},
             {"grad_shift", Role::kWide},
             {"grad_dropped"}},
            {"centers", "want_activated", "want_grad_shift", "boost"}};
  }

  static void infer(Call& call) {
    const Shape shape = infer_rows(call);
    for (const char* name : {"grad", "addend"}) call.expect(name, shape);
    call.expect("moments", shape.with_width(2));
    call.produce("grad_x", shape);
    if (call.has("keep")) call.produce("grad_dropped", shape);
    if (call.integer("want_activated")) call.produce("activated", shape);
    for (const char* name : {"grad_gamma", "grad_beta"}) call.produce(name, {shape.back()});
    if (call.integer("want_grad_shift")) call.produce("grad_shift", {shape.back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    call.has("grad_shift") || call.has("keep") ? run_with<T, 3>(call, device)
                                               : run_with<T, 2>(call, device);
  }

  template <class T, int kSums>
  static void run_with(const Call& call, Device& device) {
    using A = Wide<T>;
    const Lanes<A*, 3> outputs = {call.data<A>("grad_beta"), call.data<A>("grad_gamma"),
                                  call.data<A>("grad_shift")};
    auto write = KF_LAMBDA(int64_t column, const Lanes<double, kSums>& totals) {
      KF_UNROLL
      for (int i = 0; i < kSums; ++i) {
        if (outputs[i]) outputs[i][column] = totals[i];
      }
    };
    device.finish<kSums>(for_rows<T>(call, device, UnwindRow<T, kSums>(call)), write);
  }
};

const Register<LayerNormGrad> layer_norm_grad;

}  // namespace
}  // namespace kf
