// activation(norm(x) + norm2(x2)), and batch norm's input gradient once its sums are known.
#include "kernels/norm/activate.h"
#include "kernels/norm/from_tensor.h"

namespace kf {
namespace {

struct Normalize {
  static Kernel declare() {
    return {"Normalize",
            {{"x"}, {"norm", Role::kWide}, optional("x2"), optional("norm2", Role::kWide)},
            {in_place("out", "x")},
            {"activation", "slope", "ceiling", "passes_zero"}};
  }

  static void infer(Call& call) {
    const Shape& shape = call.shape_with_channels("x");
    expect_norm(call, "norm", shape.back());
    expect_shortcut(call, shape);
    call.produce("out", shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    call.has("x2") ? run_with<T, true>(call, device) : run_with<T, false>(call, device);
  }

  template <class T, bool kShortcut>
  static void run_with(const Call& call, Device& device) {
    using Epilogue = AddAndActivate<T, kShortcut, Activation<Wide<T>>>;
    const Epilogue epilogue(call, call.shape("x").back());
    const FromTensor<T, Epilogue> functor = {call.data<T>("x"), epilogue.channels, epilogue};
    device.for_channels<T>(call.shape("x").rows(), epilogue.channels, call.aligned(), functor);
  }
};

template <class T>
struct NormalizeGradFunctor {
  using A = Wide<T>;
  static constexpr int kSums = 0, kRows = 4;

  explicit NormalizeGradFunctor(const Call& call)
      : grad(call.data<T>("grad")),
        x(call.data<T>("x")),
        grad_x(call.data<T>("grad_x")),
        gradient(call, call.shape("x")),
        activation(call) {}

  template <int V>
  KF_INLINE auto prepare(int channel) const {
    return gradient.template terms<V>(channel);
  }

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 2> read(int64_t row, int channel) const {
    const int64_t at = row * gradient.channels + channel;
    return {fetch<V>(x + at), fetch<V>(grad + at)};
  }

  template <int V, class Constants, class Operands>
  KF_INLINE void apply(int64_t row, int channel, const Constants& terms, const Operands& inputs,
                       Lanes<A, V>*) const {
    const auto input = unpack(inputs[0]);
    Lanes<A, V> z;
    KF_LANES (i, V) z[i] = terms.affine(input[i], i);
    const auto g = activation.backward(z, unpack(inputs[1]));
    store(grad_x + row * gradient.channels + channel, gradient(terms, input, g));
  }

  const T *grad, *x;
  T* grad_x;
  NormGradient<A> gradient;
  Activation<A> activation;
};

// `grad` is the gradient of activation(norm(x)). One that has been through the activation takes the
// identity.
struct NormalizeGrad {
  static Kernel declare() {
    return {"NormalizeGrad",
            {{"grad"},
             {"x"},
             {"norm", Role::kWide},
             optional("grad_beta", Role::kWide),
             optional("grad_gamma", Role::kWide)},
            {in_place("grad_x", "grad")},
            {"activation", "slope", "ceiling", "passes_zero"}};
  }

  static void infer(Call& call) {
    call.expect("grad", call.shape("x"));
    NormGradient<float>::expect(call, call.shape_with_channels("x").back());
    call.produce("grad_x", call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& x = call.shape("x");
    device.for_channels<T>(x.rows(), x.back(), call.aligned(), NormalizeGradFunctor<T>(call));
  }
};

const Register<Normalize> normalize;
const Register<NormalizeGrad> normalize_grad;

}  // namespace
}  // namespace kf
