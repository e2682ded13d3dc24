// activation(norm(x) + norm2(x2)), and batch norm's input gradient once its sums are known.
#include "kernels/norm/norm.h"

namespace kf {
namespace {

template <class T, bool kShortcut>
struct NormalizeStage {
  using A = Wide<T>;
  static constexpr int kSums = 0, kRows = kShortcut ? 2 : 4;

  explicit NormalizeStage(const Call& call)
      : x(call.data<T>("x")),
        x2(call.data<T>("x2")),
        norm(call.data<A>("norm")),
        norm2(call.data<A>("norm2")),
        out(call.data<T>("out")),
        channels(call.shape("x").back()),
        activation(call) {}

  template <int V>
  KF_INLINE Lanes<Affine<A, V>, 1 + kShortcut> prepare(int channel) const {
    Lanes<Affine<A, V>, 1 + kShortcut> affine;
    affine[0] = Affine<A, V>::of(norm, channels, channel);
    if constexpr (kShortcut) affine[1] = Affine<A, V>::of(norm2, channels, channel);
    return affine;
  }

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 1 + kShortcut> read(int64_t row, int channel) const {
    Lanes<Packed<T, V>, 1 + kShortcut> inputs;
    inputs[0] = fetch<V>(x + row * channels + channel);
    if constexpr (kShortcut) inputs[1] = fetch<V>(x2 + row * channels + channel);
    return inputs;
  }

  template <int V, class Constants, class Operands>
  KF_INLINE void apply(int64_t row, int channel, const Constants& affine, const Operands& inputs,
                       Lanes<A, V>*) const {
    auto z = unpack(inputs[0]);
    KF_LANES (i, V) z[i] = affine[0](z[i], i);
    if constexpr (kShortcut) {
      const auto shortcut = unpack(inputs[1]);
      KF_LANES (i, V) z[i] += affine[1](shortcut[i], i);
    }
    store(out + row * channels + channel, activation.forward(z));
  }

  const T *x, *x2;
  const A *norm, *norm2;
  T* out;
  int channels;
  Activation<A> activation;
};

struct Normalize {
  static Kernel declare() {
    return {"Normalize",
            {{"x"}, {"norm", Role::kWide}, optional("x2"), optional("norm2", Role::kWide)},
            {in_place("out", "x")},
            {"activation", "slope", "ceiling"}};
  }

  static void infer(Call& call) {
    const Shape& shape = call.shape_with_channels("x");
    expect_norm(call, "norm", shape.back());
    expect_shortcut(call, shape);
    call.produce("out", shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& x = call.shape("x");
    if (call.has("x2")) {
      device.for_channels<T>(x.rows(), x.back(), call.aligned(), NormalizeStage<T, true>(call));
    } else {
      device.for_channels<T>(x.rows(), x.back(), call.aligned(), NormalizeStage<T, false>(call));
    }
  }
};

template <class T>
struct NormalizeGradStage {
  using A = Wide<T>;
  static constexpr int kSums = 0, kRows = 4;

  explicit NormalizeGradStage(const Call& call)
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

// `grad` is the gradient of activation(norm(x)). One that is gated already takes the identity.
struct NormalizeGrad {
  static Kernel declare() {
    return {"NormalizeGrad",
            {{"grad"},
             {"x"},
             {"norm", Role::kWide},
             optional("grad_beta", Role::kWide),
             optional("grad_gamma", Role::kWide)},
            {in_place("grad_x", "grad")},
            {"activation", "slope", "ceiling"}};
  }

  static void infer(Call& call) {
    call.expect("grad", call.shape("x"));
    NormGradient<float>::infer(call);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& x = call.shape("x");
    device.for_channels<T>(x.rows(), x.back(), call.aligned(), NormalizeGradStage<T>(call));
  }
};

const Register<Normalize> normalize;
const Register<NormalizeGrad> normalize_grad;

}  // namespace
}  // namespace kf
