// Clips to bounds that are scalar tensors. NaN stays NaN, and a NaN bound clips nothing.
#include "kernels/core/device.h"

namespace kf {
namespace {

void expect_bounds(const Call& call) {
  call.expect("low", {});
  call.expect("high", {});
}

// An absent bound is NaN, with which every comparison is false.
template <class T>
KF_INLINE Wide<T> bound(const T* value) {
  return value ? widen(*value) : NAN;
}

struct Clip {
  // The attribute is here for the gradient to find.
  static Kernel declare() {
    return {"Clip", {{"x"}, optional("low"), optional("high")}, {{"out"}}, {"gradient_at_bounds"}};
  }

  static void infer(Call& call) {
    expect_bounds(call);
    call.produce("out", call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const T *x = call.data<T>("x"), *lows = call.data<T>("low"), *highs = call.data<T>("high");
    T* out = call.data<T>("out");
    auto body = KF_LAMBDA(auto width, int64_t, int64_t at) {
      constexpr int V = decltype(width)::value;
      auto value = load<V>(x + at);
      const auto low = bound(lows), high = bound(highs);
      KF_LANES (i, V) {
        const auto raised = value[i] < low ? low : value[i];
        value[i] = raised > high ? high : raised;
      }
      store(out + at, value);
    };
    device.for_vectors<T>(1, call.shape("x").count(), call.aligned(), body);
  }
};

struct ClipGrad {
  static Kernel declare() {
    return {"ClipGrad",
            {{"grad"}, {"x"}, optional("low"), optional("high")},
            {{"grad_x"}},
            {"gradient_at_bounds"}};
  }

  static void infer(Call& call) {
    expect_bounds(call);
    call.expect("grad", call.shape("x"));
    call.produce("grad_x", call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const T *x = call.data<T>("x"), *lows = call.data<T>("low"), *highs = call.data<T>("high");
    const T* grad = call.data<T>("grad");
    T* grad_x = call.data<T>("grad_x");
    const int strict = !call.integer("gradient_at_bounds");
    auto body = KF_LAMBDA(auto width, int64_t, int64_t at) {
      constexpr int V = decltype(width)::value;
      auto g = load<V>(grad + at), value = load<V>(x + at);
      const auto low = bound(lows), high = bound(highs);
      KF_LANES (i, V) {
        const bool outside = (value[i] < low) | (value[i] > high);
        const bool on_bound = (value[i] == low) | (value[i] == high);
        g[i] = outside | (strict & on_bound) ? 0 : g[i];
      }
      store(grad_x + at, g);
    };
    device.for_vectors<T>(1, call.shape("x").count(), call.aligned(), body);
  }
};

const Register<Clip> clip;
const Register<ClipGrad> clip_grad;

}  // namespace
}  // namespace kf
