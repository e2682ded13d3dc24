// The epilogue that starts the backward pass of activation(norm(x) + norm2(x2)). It adds `addend`
// to the gradient, takes that back through the activation, and sums it for both batch norms.
#pragma once

#include "kernels/norm/from_tensor.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

// The sums are those of g, g * (x - center) and g * (x2 - center2). Only kJoins takes x2 and the
// addend, which cost registers.
template <class T, bool kJoins, class Function>
struct GradientSums : BareEpilogue {
  using A = Wide<T>;
  static constexpr int kNorms = 1 + kJoins, kInputs = kJoins ? 3 : 1;
  static constexpr int kSums = 1 + kNorms, kRows = kJoins ? 1 : 4;

  explicit GradientSums(const Call& call)
      : inputs{call.data<T>("x"), call.data<T>("x2"), call.data<T>("addend")},
        norms{call.data<A>("norm"), call.data<A>("norm2")},
        grad_z(call.data<T>("grad_z")),
        activated(call.data<T>("activated")),
        channels(call.shape("x").back()),
        activation(call) {}

  template <int V>
  KF_INLINE Lanes<Affine<A, V>, kNorms> prepare(int channel) const {
    Lanes<Affine<A, V>, kNorms> affine;
    KF_UNROLL
    for (int n = 0; n < kNorms; ++n) affine[n] = Affine<A, V>::of(norms[n], channels, channel);
    return affine;
  }

  KF_INLINE void hint(int64_t row, int channel) const {
    KF_UNROLL
    for (int n = 0; n < kInputs; ++n) {
      if (inputs[n]) prefetch(inputs[n] + row * channels + channel);
    }
  }

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, kInputs> read(int64_t row, int channel) const {
    Lanes<Packed<T, V>, kInputs> operands = {};
    KF_UNROLL
    for (int n = 0; n < kInputs; ++n) {
      if (n == 0 || inputs[n]) operands[n] = fetch<V>(inputs[n] + row * channels + channel);
    }
    return operands;
  }

  template <int V, class Constants, class Operands>
  KF_INLINE void apply(int64_t row, int channel, const Constants& affine, const Operands& operands,
                       Lanes<A, V> g, Lanes<A, V>* sums) const {
    const auto x = unpack(operands[0]), x2 = unpack(operands[kJoins]);
    const auto extra = unpack(operands[kInputs - 1]);
    Lanes<A, V> z;
    KF_LANES (i, V) {
      z[i] = affine[0](x[i], i);
      if constexpr (kJoins) z[i] += affine[1](x2[i], i), g[i] += extra[i];
    }
    g = activation.backward(z, g);
    KF_LANES (i, V) {
      sums[0][i] += g[i];
      sums[1][i] = std::fma(g[i], x[i] - affine[0].center[i], sums[1][i]);
      if constexpr (kJoins) sums[2][i] = std::fma(g[i], x2[i] - affine[1].center[i], sums[2][i]);
    }
    if (grad_z) store(grad_z + row * channels + channel, g);
    if constexpr (!std::is_same_v<Function, Rectifier<A>>) {
      if (activated) store(activated + row * channels + channel, activation.forward(z));
    }
  }

  const T* inputs[3];
  const A* norms[2];
  T *grad_z, *activated;
  int channels;
  Function activation;
};

// From the sums of g and of g * (x - center). `norm` points at the channel's column of the
// coefficients.
template <class A>
KF_INLINE double grad_gamma_of(const A* norm, int channels, double total, double moment) {
  return (moment - norm[kDrift * channels] * total) * norm[kInvStd * channels];
}

template <class A>
struct FinishSums {
  explicit FinishSums(const Call& call)
      : norms{call.data<A>("norm"), call.data<A>("norm2")},
        grad_gammas{call.data<A>("grad_gamma"), call.data<A>("grad_gamma2")},
        grad_beta(call.data<A>("grad_beta")),
        channels(call.shape("x").back()) {}

  template <int S>
  KF_INLINE void operator()(int channel, const Lanes<double, S>& totals) const {
    grad_beta[channel] = totals[0];
    KF_UNROLL
    for (int n = 0; n < S - 1; ++n) {
      if (!norms[n]) continue;
      grad_gammas[n][channel] =
          grad_gamma_of(norms[n] + channel, channels, totals[0], totals[n + 1]);
    }
  }

  const A* norms[2];
  A *grad_gammas[2], *grad_beta;
  int channels;
};

// What a kernel with this epilogue takes besides its gradient, and what it gives. `activated`, the
// forward output, is for a caller that did not keep it.
const std::vector<Operand> kSumsInputs = {optional("addend"),
                                          {"x"},
                                          {"norm", Role::kWide},
                                          optional("x2"),
                                          optional("norm2", Role::kWide)};
const std::vector<Operand> kSumsOutputs = {{"grad_z"},
                                           {"activated"},
                                           {"grad_beta", Role::kWide},
                                           {"grad_gamma", Role::kWide},
                                           {"grad_gamma2", Role::kWide}};
const std::vector<const char*> kSumsAttributes = {"activation",  "slope",       "ceiling",
                                                  "passes_zero", "want_grad_z", "want_activated"};

inline void infer_sums(Call& call) {
  const Shape& shape = call.shape_with_channels("x");
  call.expect("addend", shape);
  expect_norm(call, "norm", shape.back());
  expect_shortcut(call, shape);
  if (call.integer("want_grad_z")) call.produce("grad_z", shape);
  if (call.integer("want_activated")) call.produce("activated", shape);
  call.produce("grad_beta", {shape.back()});
  call.produce("grad_gamma", {shape.back()});
  if (call.has("norm2")) call.produce("grad_gamma2", {shape.back()});
}

inline bool joins(const Call& call) { return call.has("x2") || call.has("addend"); }

}  // namespace KF_PLATFORM
}  // namespace kf
