// What the batch-norm kernels share: the per-channel coefficients, and the activation.
#pragma once

#include <limits>

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

// The rows of a `norm` operand. It maps x to (x - center) * scale + offset. Batch norm has
// center = mean, scale = gamma * inv_std and offset = beta, and its gradient reads the other rows.
// The mean is center + drift exactly. Without the drift, a mean that dwarfs the spread would leave
// its rounding in every row of the gradient, and a weight's gradient would add that up.
enum NormRow { kCenter, kScale, kOffset, kDrift, kInvStd, kVariance, kNormRows };

inline void expect_norm(const Call& call, std::string_view name, int64_t channels) {
  call.expect(name, {kNormRows, channels});
}

// Checks x2, the shortcut that is added to x, and its own optional norm2.
inline void expect_shortcut(const Call& call, const Shape& shape) {
  require(call.has("x2") || !call.has("norm2"), "`norm2` needs `x2`");
  call.expect("x2", shape);
  expect_norm(call, "norm2", shape.back());
}

// Forward and backward both go through this, so that they agree on every sign.
template <class A, int V>
struct Affine {
  // Null coefficients are the identity.
  KF_INLINE static Affine of(const A* norm, int channels, int channel) {
    Affine affine = {};
    if (norm) {
      affine.center = load<V>(norm + kCenter * channels + channel);
      affine.scale = load<V>(norm + kScale * channels + channel);
      affine.offset = load<V>(norm + kOffset * channels + channel);
    } else {
      KF_LANES (i, V) affine.scale[i] = 1;
    }
    return affine;
  }
  KF_INLINE A operator()(A x, int i) const { return std::fma(x - center[i], scale[i], offset[i]); }

  Lanes<A, V> center, scale, offset;
};

// Writes batch norm's coefficients from the statistics.
template <class A>
struct NormWriter {
  explicit NormWriter(const Call& call)
      : gamma(call.data<A>("gamma")),
        beta(call.data<A>("beta")),
        norm(call.data<A>("norm")),
        channels(call.shape("norm")[1]),
        epsilon(call.real("epsilon")) {}

  // For an output `moments`, coefficients of which only the mean and the variance count.
  NormWriter(A* moments, int channels) : norm(moments), channels(channels) {}

  static void infer(Call& call, int64_t channels) {
    call.expect("gamma", {channels});
    call.expect("beta", {channels});
    call.produce("norm", {kNormRows, channels});
  }

  KF_INLINE void operator()(int channel, double mean, A variance) const {
    if (variance < 0) variance = 0;
    const A inv_std = 1 / std::sqrt(variance + epsilon);
    const A scale = gamma ? gamma[channel] * inv_std : 0, offset = beta ? beta[channel] : 0;
    const A center = mean, drift = std::abs(center) < INFINITY ? mean - center : 0;
    const A rows[kNormRows] = {center, scale, offset, drift, inv_std, variance};
    KF_UNROLL
    for (int row = 0; row < kNormRows; ++row) norm[row * channels + channel] = rows[row];
  }

  const A *gamma = nullptr, *beta = nullptr;
  A* norm;
  int channels;
  A epsilon = 1;
};

// 1 where z is positive, and otherwise 0.
template <class A>
KF_INLINE A step(A z) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<A, float>) return __saturatef(z * INFINITY);
#endif
  return z > 0;
}

// The identity, ReLU, ReLU6 and leaky ReLU: `slope` below zero, flat from `ceiling` on. With
// `passes_zero`, a leaky one has the slope 1 at zero itself. A GPU compares and selects at half the
// rate that it multiplies, so the first two have ways of their own.
template <class A>
struct Rectifier {
  using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;

  // A call that has two of them puts a prefix before the attributes of one.
  explicit Rectifier(const Call& call, const std::string& prefix = "")
      : slope(call.real(prefix + "slope")),
        floor(slope == 0 ? 0 : -INFINITY),
        ceiling(call.real(prefix + "ceiling")),
        threshold(call.integer(prefix + "passes_zero") ? -std::numeric_limits<A>::min() : 0),
        cutoff(std::isinf(ceiling) ? NAN : ceiling),
        keeps(slope == 0 ? 0 : ~Bits{}),
        is_identity(slope == 1 && ceiling == INFINITY),
        is_relu(slope == 0 && ceiling == INFINITY) {}

  KF_INLINE bool passes(A z) const { return (z > threshold) & !(z >= cutoff); }
  KF_INLINE A operator()(A z) const {
    const A clamped = clamp(z, floor, ceiling), leaked = clamped * slope;
    return z > 0 ? clamped : leaked;
  }
  // A slope of zero stops an infinite gradient too.
  KF_INLINE A times_slope(bool passes, A g) const {
    const A leaked = bit_cast<A>(bit_cast<Bits>(g * slope) & keeps);
    return passes ? g : leaked;
  }

  template <int V>
  KF_INLINE Lanes<A, V> forward(Lanes<A, V> z) const {
    if (is_relu) {
      KF_LANES (i, V) z[i] = at_least<A>(z[i], 0);
    } else if (!is_identity) {
      KF_LANES (i, V) z[i] = (*this)(z[i]);
    }
    return z;
  }
  template <int V>
  KF_INLINE Lanes<A, V> backward(const Lanes<A, V>& z, Lanes<A, V> g) const {
    if (is_relu) {
      KF_LANES (i, V) g[i] = z[i] > 0 ? g[i] : 0;
    } else if (!is_identity) {
      KF_LANES (i, V) g[i] = times_slope(passes(z[i]), g[i]);
    }
    return g;
  }

  // Bit i says whether lane i passes.
  template <int V>
  KF_INLINE unsigned passing(const Lanes<float, V>& z) const {
    float bits = 0x1p23f;  // whose last bits count in ones
    if (is_relu) {
      KF_UNROLL
      for (int i = 0; i < V; ++i) bits = std::fma(step(z[i]), float(1 << i), bits);
    } else {
      KF_UNROLL
      for (int i = 0; i < V; ++i) bits += passes(z[i]) ? 1 << i : 0;
    }
    return bit_cast<uint32_t>(bits) & 0xff;
  }
  template <int V>
  KF_INLINE Lanes<A, V> backward(unsigned passing, Lanes<A, V> g) const {
    if (is_relu) {
      KF_LANES (i, V) g[i] = passing & 1 << i ? g[i] : 0;
    } else if (!is_identity) {
      KF_LANES (i, V) g[i] = times_slope(passing & 1 << i, g[i]);
    }
    return g;
  }

  A slope, floor, ceiling;
  A threshold;  // above which a gradient passes
  A cutoff;     // the ceiling, or NaN for none, so that an infinite input passes
  Bits keeps;
  bool is_identity, is_relu;
};

// Clamps to [0, ceiling], and keeps NaN. A GPU does two 16-bit elements at once.
template <class T, int V>
KF_INLINE Packed<T, V> rectify(const Packed<T, V>& z, float ceiling) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2) {
    auto pairs = bit_cast<Lanes<Pair<T>, V / 2>>(z);
    const Pair<T> high = {narrow<T>(ceiling), narrow<T>(ceiling)};
    KF_LANES (i, V / 2) pairs[i] = __hmin2_nan(__hmax2_nan(pairs[i], bit_cast<Pair<T>>(0u)), high);
    return bit_cast<Packed<T, V>>(pairs);
  }
#endif
  auto wide = unpack(z);
  KF_LANES (i, V) wide[i] = clamp(wide[i], 0.f, ceiling);
  return pack<T>(wide);
}

// The activations that a convolution can apply. The `activation` attribute holds the Kind.
template <class A>
struct Activation {
  enum Kind { kRectifier, kSilu, kHardSilu, kKinds };

  explicit Activation(const Call& call, const std::string& prefix = "", int kinds = kKinds)
      : kind(call.integer(prefix + "activation")), rectifier(call, prefix) {
    require(kind >= 0 && kind < kinds, "`", prefix, "activation` cannot be ", kind);
  }

  KF_INLINE bool is_identity() const { return kind == kRectifier && rectifier.is_identity; }
  // ReLU and ReLU6, which rectify() can apply to two rounded values at once.
  KF_INLINE bool only_clamps() const { return kind == kRectifier && rectifier.slope == 0; }

  template <int V>
  KF_INLINE Lanes<A, V> forward(Lanes<A, V> z) const {
    if (kind == kRectifier) return rectifier.forward(z);
    if (kind == kSilu) {
      KF_LANES (i, V) z[i] = Silu(z[i]).times(1);
    } else {
      KF_LANES (i, V) z[i] *= z[i] <= -3 ? 0 : z[i] >= 3 ? 1 : (z[i] + 3) * A(1. / 6);
    }
    return z;
  }
  template <int V>
  KF_INLINE Lanes<A, V> backward(const Lanes<A, V>& z, Lanes<A, V> g) const {
    if (kind == kRectifier) return rectifier.backward(z, g);
    if (kind == kSilu) {
      KF_LANES (i, V) g[i] = Silu(z[i]).slope_times(g[i], 1);
    } else {
      KF_LANES (i, V) g[i] *= hard_slope(z[i]);
    }
    return g;
  }

  // Written as one expression, it would become two branches.
  KF_INLINE static A hard_slope(A z) {
    const A rising = z * A(1. / 3) + A(0.5), capped = z >= 3 ? 1 : rising;
    return z <= -3 ? 0 : capped;
  }

  // Activates z in place and returns its slopes, in the fewest instructions.
  template <int V>
  KF_INLINE Lanes<A, V> evaluate(Lanes<A, V>& z) const {
    Lanes<A, V> slopes;
    if (kind == kSilu) {
      KF_LANES (i, V) {
        const A logistic = sigmoid(z[i]);
        z[i] *= logistic;
        slopes[i] = std::fma(z[i], 1 - logistic, logistic);
      }
    } else if (kind == kHardSilu) {
      KF_LANES (i, V) {
        slopes[i] = hard_slope(z[i]);
        z[i] *= clamp<A>((z[i] + 3) * A(1. / 6), 0, 1);
      }
    } else if (rectifier.is_relu) {
      KF_LANES (i, V) slopes[i] = step(z[i]), z[i] = at_least<A>(z[i], 0);
    } else if (rectifier.is_identity) {
      KF_LANES (i, V) slopes[i] = 1;
    } else {
      KF_LANES (i, V) slopes[i] = rectifier.passes(z[i]) ? 1 : rectifier.slope;
      if (rectifier.slope != 0) {
        KF_LANES (i, V) z[i] = rectifier(z[i]);
      } else {
        KF_LANES (i, V) z[i] = clamp<A>(z[i], 0, rectifier.ceiling);
      }
    }
    return slopes;
  }

  int kind;
  Rectifier<A> rectifier;
};

// The same in the fewest instructions, for a kernel that arithmetic limits. The far tail of SiLU
// becomes zero where its sigmoid underflows.
template <class A>
struct QuickActivation : Activation<A> {
  using Activation<A>::Activation;

  template <int V>
  KF_INLINE Lanes<A, V> forward(Lanes<A, V> z) const {
    this->evaluate(z);
    return z;
  }
  template <int V>
  KF_INLINE Lanes<A, V> backward(Lanes<A, V> z, Lanes<A, V> g) const {
    if (this->kind == this->kRectifier) return this->rectifier.backward(z, g);
    const auto slopes = this->evaluate(z);
    KF_LANES (i, V) g[i] *= slopes[i];
    return g;
  }
};

// Batch norm's input gradient from the gradient g of its output, as
// scale * g + slope * (x - center) + constant. Frozen statistics have no sums, and only the first
// term.
template <class A>
struct NormGradient {
  NormGradient(const Call& call, const Shape& shape, const std::string& prefix = "")
      : norm(call.data<A>(prefix + "norm")),
        grad_beta(call.data<A>(prefix + "grad_beta")),
        grad_gamma(call.data<A>(prefix + "grad_gamma")),
        channels(shape.back()),
        share(1.0 / shape.rows()) {}

  static void expect(const Call& call, int64_t channels, const std::string& prefix = "") {
    const std::string beta = prefix + "grad_beta", gamma = prefix + "grad_gamma";
    require(call.has(beta) == call.has(gamma), "Give both sums or neither");
    expect_norm(call, prefix + "norm", channels);
    call.expect(beta, {channels});
    call.expect(gamma, {channels});
  }

  template <int V>
  struct Terms {
    Affine<A, V> affine;
    Lanes<A, V> slope, constant;
  };

  // Without kCentred the centre is zero, which saves its registers and costs a few bits.
  template <int V, bool kCentred = true>
  KF_INLINE Terms<V> terms(int channel) const {
    Terms<V> t = {Affine<A, V>::of(norm, channels, channel), {}, {}};
    const auto center = t.affine.center;
    if (!kCentred) t.affine.center = {};
    if (!grad_beta) return t;
    const auto drift = load<V>(norm + kDrift * channels + channel);
    const auto inv_std = load<V>(norm + kInvStd * channels + channel);
    const auto beta = load<V>(grad_beta + channel), gamma = load<V>(grad_gamma + channel);
    KF_LANES (i, V) {
      t.slope[i] = -t.affine.scale[i] * inv_std[i] * (gamma[i] * share);
      const A mean = kCentred ? drift[i] : center[i] + drift[i];
      t.constant[i] = -t.slope[i] * mean - t.affine.scale[i] * (beta[i] * share);
    }
    return t;
  }

  // Without sums the correction is zero. kBranchless adds it all the same.
  template <bool kBranchless = false, int V>
  KF_INLINE Lanes<A, V> operator()(const Terms<V>& t, const Lanes<A, V>& x, Lanes<A, V> g) const {
    if (kBranchless || grad_beta) {
      KF_LANES (i, V) {
        const A correction = std::fma(x[i] - t.affine.center[i], t.slope[i], t.constant[i]);
        g[i] = std::fma(g[i], t.affine.scale[i], correction);
      }
    } else {
      KF_LANES (i, V) g[i] *= t.affine.scale[i];
    }
    return g;
  }

  const A *norm, *grad_beta, *grad_gamma;
  int channels;
  A share;
};

}  // namespace KF_PLATFORM
}  // namespace kf
