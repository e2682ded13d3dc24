// Applies any activation of activations.inc. The convolution kernels have only the three of norm.h.
#pragma once

#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

// exp(x) - 1 for x <= 0. Near zero the subtraction would cancel.
KF_INLINE double exp_minus_one(double x) { return expm1(x); }
KF_INLINE float exp_minus_one(float x) {
  const float tail = 1.f / 24 + x * (1.f / 120 + x * (1.f / 720 + x * (1.f / 5040)));
  const float series = x + x * x * (0.5f + x * (1.f / 6 + x * tail));
  const float direct = exp_of_negative(x) - 1;
  return x > -0.35f ? series : direct;
}

// The chance that a standard normal number exceeds a >= 0, given exp(-a * a / 2). The polynomial is
// a fit with a relative error of 6e-8.
KF_INLINE double normal_tail(double a, double) { return erfc(a * M_SQRT1_2) / 2; }
KF_INLINE float normal_tail(float a, float bell) {
  const float t = reciprocal(1 + 0.25f * a);
  const float high = -0.205820031f + t * (0.29615598f + t * (-0.152826782f + t * 0.0257272646f));
  const float middle = 0.103748927f + t * (0.0329184457f + t * (0.201782116f + t * high));
  return bell * t * (0.0997974968f + t * (0.0985165552f + t * middle));
}

// Each row of the table becomes a functor, which activates z in place and returns its slope there.
#define KF_ACTIVATION(Name, key, ...)                                            \
  struct Name {                                                                  \
    template <class A>                                                           \
    KF_INLINE static A apply(A& z, [[maybe_unused]] A a, [[maybe_unused]] A b) { \
      __VA_ARGS__                                                                \
    }                                                                            \
  };
#include "kernels/memory_bound/activations.inc"
#undef KF_ACTIVATION

enum ActivationRow {
#define KF_ACTIVATION(Name, ...) k##Name##Row,
#include "kernels/memory_bound/activations.inc"
#undef KF_ACTIVATION
  kPreluRow,
  kActivationRows
};

// It is no row of the table, since its parameter differs by channel.
struct Prelu {
  template <class A>
  KF_INLINE static A apply(A& z, A alpha, A) {
    const A slope = z > 0 ? 1 : z == 0 ? 0 : alpha;
    z *= slope;
    return slope;
  }
};

template <class A, int V>
struct Evaluated {
  Lanes<A, V> values, slopes;
};

template <class Functor, class A, int V>
KF_INLINE Evaluated<A, V> evaluate_lanes(const Lanes<A, V>& z, const Lanes<A, V>& first, A second) {
  Evaluated<A, V> found = {z};
  KF_LANES (i, V) found.slopes[i] = Functor::apply(found.values[i], first[i], second);
  return found;
}

// Out of line, so that a kernel holds the table once however many rows it unrolls.
template <class A, int V>
KF_OUTLINED Evaluated<A, V> look_up(int index, Lanes<A, V> z, A slope, A ceiling, const A* alphas) {
  Lanes<A, V> first;
  KF_LANES (i, V) first[i] = slope;
  switch (index) {
#define KF_ACTIVATION(Name, ...) \
  case k##Name##Row:             \
    return evaluate_lanes<Name>(z, first, ceiling);
#include "kernels/memory_bound/activations.inc"
#undef KF_ACTIVATION
    default:
      return evaluate_lanes<Prelu>(z, load<V>(alphas), ceiling);
  }
}

// A PReLU's alphas take the place of the variances in `norm`, which no kernel here reads.
template <class A>
struct AnyActivation : QuickActivation<A> {
  using Base = QuickActivation<A>;

  explicit AnyActivation(const Call& call, bool has_alphas = true)
      : Base(call, "", Base::kKinds + kActivationRows - !has_alphas),
        alphas(has_alphas ? call.data<A>("norm") : nullptr) {
    if (alphas) alphas += kVariance * call.shape("norm")[1];
  }

  template <int V>
  KF_INLINE Lanes<A, V> evaluate(Lanes<A, V>& z, int channel) const {
    if (this->kind < Base::kKinds) return Base::evaluate(z);
    const auto found = look_up(this->kind - Base::kKinds, z, this->rectifier.slope,
                               this->rectifier.ceiling, alphas + channel);
    z = found.values;
    return found.slopes;
  }
  template <int V>
  KF_INLINE Lanes<A, V> forward(Lanes<A, V> z, int channel) const {
    evaluate(z, channel);
    return z;
  }
  // A slope of zero stops an infinite gradient too.
  template <int V>
  KF_INLINE Lanes<A, V> backward(Lanes<A, V> z, Lanes<A, V> g, int channel) const {
    if (this->kind < Base::kKinds) return Base::backward(z, g);
    const auto slopes = evaluate(z, channel);
    KF_LANES (i, V) g[i] = slopes[i] == 0 ? 0 : g[i] * slopes[i];
    return g;
  }

  const A* alphas;
};

}  // namespace KF_PLATFORM
}  // namespace kf
