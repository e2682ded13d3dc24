// What is done to each pixel as it is staged. Padding never goes through a prologue, so it is zero.
//
// A prologue has:
//
//   copies()                         whether it leaves the values as they are
//   prepare(channel)                 returns the constants of a vector's channels
//   pitch                            the elements from one row of its operands to the next
//   read(at)                         returns the operands at an offset, the source's vector first
//   apply(constants, operands)       returns the vector
//   written                          if not null, receives each vector too
#pragma once

#include "kernels/convolution/convolution.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

// activation(x_norm(x)), or without coefficients and with the identity, x itself.
template <class T>
struct Activating {
  static constexpr int V = kLanes<T>;
  static constexpr T* written = nullptr;

  explicit Activating(const Call& call)
      : source(Slice<T>(call, "x").data),
        norm(call.data<float>("x_norm")),
        channels(width_of_x(call)),
        pitch(call.shape("x").back()),
        activation(call, "x_") {}

  static std::vector<const char*> with(std::vector<const char*> attributes) {
    return joined(attributes, {"x_activation", "x_slope", "x_ceiling", "x_passes_zero"});
  }

  KF_INLINE bool copies() const { return !norm && activation.is_identity(); }
  KF_INLINE Lanes<Packed<T, V>, 1> read(int64_t at) const { return {fetch<V>(source + at)}; }

  // The centre joins the offset. That rounds far less than the tensor cores do.
  KF_INLINE Lanes<Lanes<float, V>, 2> prepare(int channel) const {
    auto affine = Affine<float, V>::of(norm, channels, channel);
    KF_LANES (i, V) affine.offset[i] = affine(0, i);
    return {affine.scale, affine.offset};
  }

  KF_INLINE Packed<T, V> apply(const Lanes<Lanes<float, V>, 2>& terms,
                               const Lanes<Packed<T, V>, 1>& operands) const {
    auto z = unpack(operands[0]);
    KF_LANES (i, V) z[i] = std::fma(z[i], terms[0][i], terms[1][i]);
    if (activation.only_clamps()) return rectify(pack<T>(z), activation.rectifier.ceiling);
    return pack<T>(activation.forward(z));
  }

  const T* source;
  const float* norm;
  int channels, pitch;
  QuickActivation<float> activation;
};

// The gradient of a convolution's output y. With `y_norm`, `grad` is that of y_norm(y), and
// NormalizeGrad is done here. Its result is then the output `grad_y`, for the weight's gradient.
template <class T>
struct Denormalizing {
  static constexpr int V = kLanes<T>;

  explicit Denormalizing(const Call& call)
      : source(call.data<T>("grad")),
        y(call.data<T>("y")),
        written(call.data<T>("grad_y")),
        pitch(call.shape("grad").back()),
        gradient(call, call.shape("grad"), "y_") {}

  static std::vector<Operand> with(const std::vector<Operand>& rest) {
    return joined({{"grad"},
                   {"weight", Role::kWide},
                   optional("y"),
                   optional("y_norm", Role::kWide),
                   optional("y_grad_beta", Role::kWide),
                   optional("y_grad_gamma", Role::kWide)},
                  rest);
  }

  static void infer(Call& call, const Convolution& convolution) {
    const Shape& shape = convolution.output_shape;
    call.expect("grad", shape);
    call.expect("y", shape);
    NormGradient<float>::expect(call, shape.back(), "y_");
    require(call.has("y") == call.has("y_grad_beta") && call.has("y_norm") >= call.has("y"),
            "`y` comes with the sums, and needs `y_norm`");
    if (!call.has("y_norm")) return;
    auto is_whole = [](const Slide& axis) { return axis.span() >= axis.stride; };
    require(!convolution.transposed ||
                std::all_of(convolution.axes, convolution.axes + kAxes, is_whole),
            "`y_norm` needs a transposed window that is no smaller than its stride");
    call.produce("grad_y", shape);
  }

  KF_INLINE bool copies() const { return !gradient.norm; }

  // The factors of g and y, and a constant.
  KF_INLINE Lanes<Lanes<float, V>, 3> prepare(int channel) const {
    auto t = gradient.template terms<V, /*kCentred=*/false>(channel);
    return {t.affine.scale, t.slope, t.constant};
  }

  KF_INLINE Lanes<Packed<T, V>, 2> read(int64_t at) const {
    return {fetch<V>(source + at), y ? fetch<V>(y + at) : Packed<T, V>{}};
  }

  KF_INLINE Packed<T, V> apply(const Lanes<Lanes<float, V>, 3>& terms,
                               const Lanes<Packed<T, V>, 2>& operands) const {
    auto g = unpack(operands[0]);
    const auto x = unpack(operands[1]);
    KF_LANES (i, V) g[i] = std::fma(g[i], terms[0][i], std::fma(x[i], terms[1][i], terms[2][i]));
    return pack<T>(g);
  }

  const T *source, *y;
  T* written;
  int pitch;
  NormGradient<float> gradient;
};

}  // namespace KF_PLATFORM
}  // namespace kf
