// Multiplies each negative element by a slope, which with a seed is random.
#include "kernels/pointwise/slopes.h"

namespace kf {
namespace {

// out = x < 0 ? value * slope : value, where the value is x or its gradient.
template <class T>
void apply_slopes(const Call& call, Device& device, const T* values, const T* given_noise, T* out,
                  T* noise) {
  using A = Wide<T>;
  const T* x = call.data<T>("x");
  const Slopes<T> slopes(call);
  const A mean = (call.real("lower") + call.real("upper")) / 2;
  auto body = KF_LAMBDA(auto width, int64_t, int64_t at) {
    constexpr int V = decltype(width)::value;
    const auto input = load<V>(x + at);
    auto value = values ? load<V>(values + at) : input;
    Lanes<A, V> slope;
    if (given_noise) {
      slope = load<V>(given_noise + at);
    } else if (slopes.seed) {
      slope = slopes.template from<V>(at);
    } else {
      KF_LANES (i, V) slope[i] = mean;
    }
    KF_LANES (i, V) {
      slope[i] = input[i] < 0 ? slope[i] : 1;
      value[i] *= slope[i];
    }
    store(out + at, value);
    if (noise) store(noise + at, slope);
  };
  device.for_vectors<T>(1, call.shape("x").count(), call.aligned(), body);
}

struct RReLU {
  static Kernel declare() {
    return {"RReLU",
            {{"x"}, optional("seed", Role::kInt64)},
            {{"out"}, {"noise"}},
            {"lower", "upper", "return_noise"}};
  }

  static void infer(Call& call) {
    call.expect("seed", {2});
    call.produce("out", call.shape("x"));
    if (call.integer("return_noise")) call.produce("noise", call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    apply_slopes<T>(call, device, nullptr, nullptr, call.data<T>("out"), call.data<T>("noise"));
  }
};

// The slopes are `noise` if it is given, and otherwise those of the forward call.
struct RReLUGrad {
  static Kernel declare() {
    return {"RReLUGrad",
            {{"grad"}, {"x"}, optional("noise"), optional("seed", Role::kInt64)},
            {{"grad_x"}},
            {"lower", "upper"}};
  }

  static void infer(Call& call) {
    call.expect("seed", {2});
    call.expect("grad", call.shape("x"));
    call.expect("noise", call.shape("x"));
    call.produce("grad_x", call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    apply_slopes<T>(call, device, call.data<T>("grad"), call.data<T>("noise"),
                    call.data<T>("grad_x"), nullptr);
  }
};

const Register<RReLU> rrelu;
const Register<RReLUGrad> rrelu_grad;

}  // namespace
}  // namespace kf
