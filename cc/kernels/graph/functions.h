// The table of activations. Those beyond norm.h's three are not for the convolution kernels.
//
// To add one, write its functor, list it in `look_up`, and name it in ir/settings.py.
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

// A functor activates z in place, and returns its slope there. Its two parameters are the call's
// `slope` and `ceiling`.
struct Gelu {
  template <class A>
  KF_INLINE static A apply(A& z, A, A) {
    const A bell = exp_of_negative(A(-0.5) * z * z), tail = normal_tail(std::abs(z), bell);
    const A below = z < 0 ? tail : 1 - tail, slope = below + z * bell * A(0.3989422804014327);
    z *= below;
    return slope;
  }
};

struct GeluByTanh {
  template <class A>
  KF_INLINE static A apply(A& z, A, A) {
    constexpr A kLinear = 1.5957691216057308, kCubic = 0.044715 * 1.5957691216057308;
    const A square = z * z, gate = sigmoid(z * (kLinear + kCubic * square));
    z *= gate;
    return gate + z * (1 - gate) * (kLinear + 3 * kCubic * square);
  }
};

struct Elu {
  template <class A>
  KF_INLINE static A apply(A& z, A alpha, A) {
    const A negative = z > 0 ? 0 : z;
    const A value = alpha * exp_minus_one(negative), slope = alpha * exp_of_negative(negative);
    const bool positive = z > 0;
    z = positive ? z : value;
    return positive ? 1 : slope;
  }
};

// Backends differ on which side's slope it has at zero.
struct Selu {
  template <class A>
  KF_INLINE static A apply(A& z, A passes_zero, A) {
    constexpr A kScale = 1.0507009873554805;
    const bool passes = (z == 0) & (passes_zero != 0);
    const A slope = Elu::apply(z, A(1.6732632423543772), A{});
    z *= kScale;
    return passes ? kScale : slope * kScale;
  }
};

// z * tanh(softplus(z)), where the tanh is a ratio of polynomials in exp(-|z|).
struct Mish {
  template <class A>
  KF_INLINE static A apply(A& z, A, A) {
    const A e = exp_of_negative(-std::abs(z));
    const A above = z > 0 ? 1 + 2 * e : e * (e + 2), rest = z > 0 ? 2 * e * e : 2;
    const A inverse = reciprocal(above + rest), gate = above * inverse;
    const A rise = (z > 0 ? 1 : e) * reciprocal(1 + e);
    const A slope = gate + z * (rest * inverse) * (1 + gate) * rise;
    z *= gate;
    return slope;
  }
};

struct Sigmoid {
  template <class A>
  KF_INLINE static A apply(A& z, A, A) {
    const A e = exp_of_negative(-std::abs(z)), inverse = reciprocal(1 + e);
    z = (z < 0 ? e : 1) * inverse;
    return e * inverse * inverse;
  }
};

struct Tanh {
  template <class A>
  KF_INLINE static A apply(A& z, A, A) {
    const A doubled = -2 * std::abs(z), less = exp_minus_one(doubled),
            inverse = reciprocal(2 + less);
    z = (z < 0 ? less : -less) * inverse;
    return 4 * exp_of_negative(doubled) * inverse * inverse;
  }
};

struct HardSigmoid {
  template <class A>
  KF_INLINE static A apply(A& z, A, A) {
    const A slope = std::abs(z) < 3 ? A(1. / 6) : 0;
    z = z >= 3 ? 1 : z <= -3 ? 0 : (z + 3) * A(1. / 6);
    return slope;
  }
};

template <bool kPassesAtBounds>
struct Clamp {
  template <class A>
  KF_INLINE static A apply(A& z, A low, A high) {
    const bool stops = kPassesAtBounds ? (z < low) | (z > high) : (z <= low) | (z >= high);
    z = clamp(z, low, high);
    return stops ? 0 : 1;
  }
};

// A ReLU and then a clip, whose slope at the ceiling differs by backend.
struct ClippedRelu {
  template <class A>
  KF_INLINE static A apply(A& z, A at_ceiling, A ceiling) {
    const A slope = z == ceiling ? at_ceiling : (z > 0) & (z < ceiling);
    z = clamp<A>(z, 0, ceiling);
    return slope;
  }
};

// An RReLU outside training, which has the slope 1 at zero.
struct MeanRrelu {
  template <class A>
  KF_INLINE static A apply(A& z, A mean, A) {
    const A slope = z < 0 ? mean : 1;
    z *= slope;
    return slope;
  }
};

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

constexpr int kTableKinds = 13;

// Out of line, so that a kernel holds the table once however many rows it unrolls.
template <class A, int V>
KF_OUTLINED Evaluated<A, V> look_up(int index, Lanes<A, V> z, A slope, A ceiling, const A* alphas) {
  Lanes<A, V> first;
  KF_LANES (i, V) first[i] = slope;
  switch (index) {
    case 0:
      return evaluate_lanes<Gelu>(z, first, ceiling);
    case 1:
      return evaluate_lanes<GeluByTanh>(z, first, ceiling);
    case 2:
      return evaluate_lanes<Elu>(z, first, ceiling);
    case 3:
      return evaluate_lanes<Selu>(z, first, ceiling);
    case 4:
      return evaluate_lanes<Mish>(z, first, ceiling);
    case 5:
      return evaluate_lanes<Sigmoid>(z, first, ceiling);
    case 6:
      return evaluate_lanes<Tanh>(z, first, ceiling);
    case 7:
      return evaluate_lanes<HardSigmoid>(z, first, ceiling);
    case 8:
      return evaluate_lanes<Clamp<true>>(z, first, ceiling);
    case 9:
      return evaluate_lanes<Clamp<false>>(z, first, ceiling);
    case 10:
      return evaluate_lanes<MeanRrelu>(z, first, ceiling);
    case 11:
      return evaluate_lanes<ClippedRelu>(z, first, ceiling);
    default:
      return evaluate_lanes<Prelu>(z, load<V>(alphas), ceiling);
  }
}

// A PReLU's alphas take the place of the variances in `norm`, which no kernel here reads.
template <class A>
struct AnyActivation : QuickActivation<A> {
  using Base = QuickActivation<A>;

  explicit AnyActivation(const Call& call, bool has_alphas = true)
      : Base(call, "", Base::kKinds + kTableKinds - !has_alphas),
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
