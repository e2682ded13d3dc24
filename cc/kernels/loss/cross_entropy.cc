// The sparse softmax cross-entropy of each row of logits, and the index of its largest one.
// CrossEntropyGrad also turns the logits into their gradient, in place.
//
// Only the first `classes` columns count. With `clip`, the probabilities are clipped to
// [clip, 1 - clip], and with `renormalizes` divided by their new sum. That is what Keras does to a
// softmax's output on JAX and on TensorFlow. A label outside the classes gives NaN.
#include <limits>

#include "kernels/loss/row_team.h"

namespace kf {
namespace {

template <class T>
struct RowLoss {
  using A = Wide<T>;

  RowLoss(const Call& call, bool has_gradient)
      : logits(call.data<T>("logits")),
        labels(call.data<A>("labels")),
        weights(has_gradient ? call.data<A>("weights") : nullptr),
        grad(has_gradient ? call.data<T>("grad") : nullptr),
        losses(call.data<A>("losses")),
        predictions(call.data<A>("predictions")),
        width(call.shape("logits")[1]),
        classes(call.integer("classes")),
        cap(call.real("soft_cap")),
        clip(call.real("clip")),
        renormalizes(call.integer("renormalizes")) {}

  template <int V>
  KF_INLINE Lanes<A, V> capped(const Packed<T, V>& stored, int column) const {
    auto z = unpack(stored);
    if (cap != 0) {
      const A inward = 2 / cap;
      KF_LANES (i, V) z[i] = cap * (2 * sigmoid(z[i] * inward) - 1);
    }
    if (column + V > classes) {
      KF_LANES (i, V) z[i] = column + i < classes ? z[i] : -A(INFINITY);
    }
    return z;
  }

  KF_INLINE bool is_clipped(A probability) const {
    return probability < clip || probability > 1 - clip;
  }

  template <class Team>
  KF_INLINE void operator()(Team& team, int64_t row) const {
    constexpr int V = Team::kVector;
    const T* own = logits + row * width;
    const bool is_known = labels[row] >= 0 && labels[row] < classes;
    const int label = is_known ? labels[row] : 0;
    const A at_label = is_known ? capped<1>(fetch<1>(own + label), label)[0] : A(NAN);

    A top = std::numeric_limits<A>::lowest();
    int best = 0;
    Lanes<A, V> sums = {};
    team.read(own, [&](const Packed<T, V>& stored, int column) {
      const auto z = capped<V>(stored, column);
      A largest = top;
      KF_UNROLL
      for (int i = 0; i < V; ++i) largest = larger(largest, z[i]);
      if (largest > top) {
        const A shrink = fast_exp(top - largest);
        KF_LANES (i, V) sums[i] *= shrink;
        top = largest, best = column;
      }
      KF_LANES (i, V) sums[i] += fast_exp(z[i] - top);
    });
    const A highest = team.reduce(top, [](A a, A b) { return larger(a, b); });
    const A sum = team.reduce(total(sums) * fast_exp(top - highest), std::plus<A>());
    A first = classes;
    if (top == highest) {
      const auto z = capped<V>(fetch<V>(own + best), best);
      first = best;
      KF_UNROLL
      for (int i = V - 1; i >= 0; --i) first = z[i] == top ? best + i : first;
    }
    first = team.reduce(first, [](A a, A b) { return a < b ? a : b; });

    // The gradient is p * (common + inner, where p is not clipped) - peak at the label.
    const A inverse = 1 / sum, likelihood = fast_exp(at_label - highest) * inverse;
    A loss = (highest - at_label) + std::log(sum), peak = is_known ? 1 : A(NAN), inner = 0;
    if (clip != 0 && is_clipped(likelihood))
      loss = -std::log(clamp(likelihood, clip, 1 - clip)), peak = 0;
    A common = peak;
    if (renormalizes) {
      Lanes<A, V> clipped = {}, passed = {};
      team.read_again(own, [&](const Packed<T, V>& stored, int column) {
        const auto z = capped<V>(stored, column);
        KF_LANES (i, V) {
          const A p = fast_exp(z[i] - highest) * inverse;
          clipped[i] += column + i < classes ? clamp(p, clip, 1 - clip) : 0;
          passed[i] += is_clipped(p) ? 0 : p;
        }
      });
      inner = 1 / team.reduce(total(clipped), std::plus<A>());
      loss -= std::log(inner), common -= team.reduce(total(passed), std::plus<A>()) * inner;
    }
    if (team.is_first()) losses[row] = loss, predictions[row] = first;
    if (!grad) return;
    const A weight = weights[row];
    team.read_again(own, [&](const Packed<T, V>& stored, int column) {
      const auto z = capped<V>(stored, column);
      Lanes<A, V> g;
      KF_LANES (i, V) g[i] = fast_exp(z[i] - highest);
      if (renormalizes) {
        KF_LANES (i, V)
          g[i] *= (is_clipped(g[i] * inverse) ? common : common + inner) * inverse * weight;
      } else {
        KF_LANES (i, V) g[i] *= common * inverse * weight;
      }
      if (inside(label - column, V)) {
        KF_LANES (i, V) g[i] -= column + i == label ? peak * weight : 0;
      }
      if (cap != 0) {
        const A inward = 1 / cap;
        KF_LANES (i, V) g[i] *= at_least<A>(1 - z[i] * inward * z[i] * inward, 0);
      }
      team.write(grad + row * width + column, g);
    });
  }

  template <int V>
  KF_INLINE static A total(const Lanes<A, V>& lanes) {
    A sum = 0;
    KF_UNROLL
    for (int i = 0; i < V; ++i) sum += lanes[i];
    return sum;
  }

  const T* logits;
  const A *labels, *weights;
  T* grad;
  A *losses, *predictions;
  int width, classes;
  A cap, clip;
  bool renormalizes;
};

// Labels and predictions are floats, since JAX has no int64.
template <bool kHasGradient>
struct CrossEntropy {
  static Kernel declare() {
    Kernel kernel = {kHasGradient ? "CrossEntropyGrad" : "CrossEntropy",
                     {{"logits"}, {"labels", Role::kWide}},
                     {{"losses", Role::kWide}, {"predictions", Role::kWide}},
                     {"classes", "soft_cap", "clip", "renormalizes"}};
    if (kHasGradient) {
      kernel.inputs.push_back({"weights", Role::kWide});
      kernel.outputs.push_back(update_of("grad", "logits"));
    }
    return kernel;
  }

  static void infer(Call& call) {
    call.expect("logits", {kUnknown, kUnknown});
    const Shape& shape = call.shape_with_channels("logits");
    const int64_t classes = call.integer("classes");
    require(classes > 0 && classes <= shape[1] && shape[1] % 8 == 0 && shape[0] < 1 << 30,
            "`logits` must have a multiple of 8 columns, and at least `classes`, which is ",
            classes, ". Received: shape ", shape);
    call.expect("labels", {shape[0]});
    for (const char* name : {"losses", "predictions"}) call.produce(name, {shape[0]});
    if (!kHasGradient) return;
    call.expect("weights", {shape[0]});
    call.produce("grad", shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    for_wide_rows<T>(call, device, RowLoss<T>(call, kHasGradient));
  }
};

const Register<CrossEntropy<false>> cross_entropy;
const Register<CrossEntropy<true>> cross_entropy_grad;

}  // namespace
}  // namespace kf
