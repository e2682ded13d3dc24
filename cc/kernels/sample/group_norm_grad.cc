// The gradient of GroupNorm. `x` is the tensor that its table is for, and `addend` a further
// gradient of that. `activated` is its output again, for the weight's gradient of the next layer.
//
// `sums` has the gradients of beta, gamma and the shift, for each channel of each sample.
#include "kernels/sample/groups.h"

namespace kf {
namespace {

// With g the gradient before the activation, that of x is scale * g + slope * (x - center) +
// constant. The sums are of g, of g * (x - center) and of the addend.
template <class T>
struct UnwindGroups : GroupStage<T, 3> {
  using A = Wide<T>;
  using Sums = Lanes<double, 3>;
  template <int V>
  using Constants = Affine<A, V>;
  static constexpr int kSums = 3, kTerms = 2;

  explicit UnwindGroups(const Call& call)
      : GroupStage<T, 3>(call, {call.data<T>("x"), call.data<T>("grad"),
                                call.data<T>(call.has("addend") ? "addend" : "shortcut")}),
        grad_x(call.data<T>("grad_x")),
        gated(call.data<T>("gated")),
        activated(call.data<T>("activated")),
        outputs(call.data<A>("sums")),
        has_addend(call.has("addend")) {}

  KF_INLINE A entry(int row, int index) const {
    return this->table[row * this->samples.count + index];
  }

  template <int V>
  KF_INLINE Affine<A, V> prepare(int index) const {
    return Affine<A, V>::of(this->table, this->samples.count, index);
  }

  template <int V>
  struct Pixel {
    Lanes<A, V> deviation, activated, g;
  };

  // A slope of zero stops an infinite gradient too.
  template <int V>
  KF_INLINE Pixel<V> redo(const Affine<A, V>& affine,
                          const Lanes<Packed<T, V>, 3>& operands) const {
    Pixel<V> p = {unpack(operands[0]), {}, unpack(operands[1])};
    KF_LANES (i, V) p.activated[i] = affine(p.deviation[i], i), p.deviation[i] -= affine.center[i];
    if (gated) {
      const auto shortcut = unpack(operands[2]);
      KF_LANES (i, V) p.activated[i] += shortcut[i];
    }
    const auto slopes = this->activation.evaluate(p.activated, 0);
    KF_LANES (i, V) p.g[i] = slopes[i] == 0 ? 0 : p.g[i] * slopes[i];
    return p;
  }

  template <int V>
  KF_INLINE void add(const Affine<A, V>& affine, const Lanes<Packed<T, V>, 3>& operands,
                     Lanes<A, V>* sums) const {
    const auto p = redo(affine, operands);
    KF_LANES (i, V) sums[0][i] += p.g[i], sums[1][i] = std::fma(p.g[i], p.deviation[i], sums[1][i]);
    if (!has_addend) return;
    const auto addend = unpack(operands[2]);
    KF_LANES (i, V) sums[2][i] += addend[i];
  }

  // The blocks of a cluster all write the same numbers.
  KF_INLINE Sums settle(int index, const Sums& sums) const {
    const double scale = entry(kScale, index), inv_std = entry(kInvStd, index);
    outputs[index] = sums[0], outputs[this->samples.count + index] = sums[1] * inv_std;
    return {sums[0] * scale, sums[1] * scale * inv_std * inv_std, sums[2]};
  }

  KF_INLINE Lanes<double, 2> merge(const Sums* channels) const {
    double total = 0, moment = 0;
    for (int i = 0; i < this->size; ++i) total += channels[i][0], moment += channels[i][1];
    const double share = 1.0 / this->size;
    return {total * share, moment * share};
  }

  KF_INLINE Lanes<A, 2> terms(int index, const Sums& own, const Lanes<double, 2>& group,
                              bool records) const {
    const double of_shift = own[0] - group[0] - group[1] * entry(kDrift, index) + own[2];
    if (records) outputs[2 * this->samples.count + index] = of_shift;
    const double share = -1.0 / this->samples.pixels;
    return {A(group[1] * share), A(group[0] * share)};
  }

  template <int V>
  KF_INLINE void write(int64_t at, const Affine<A, V>& affine, const Lanes<Lanes<A, V>, 2>& terms,
                       const Lanes<Packed<T, V>, 3>& operands) const {
    auto p = redo(affine, operands);
    if (gated) store(gated + at, p.g);
    if (activated) store(activated + at, p.activated);
    KF_LANES (i, V) {
      p.g[i] =
          std::fma(p.g[i], affine.scale[i], std::fma(p.deviation[i], terms[0][i], terms[1][i]));
    }
    if (has_addend) {
      const auto addend = unpack(operands[2]);
      KF_LANES (i, V) p.g[i] += addend[i];
    }
    store(grad_x + at, p.g);
  }

  T *grad_x, *gated, *activated;
  A* outputs;
  bool has_addend;
};

// `gated` is the gradient of `shortcut`.
struct GroupNormGrad {
  static Kernel declare() {
    return {"GroupNormGrad",
            {{"grad"}, optional("addend"), {"x"}, {"table", Role::kWide}, optional("shortcut")},
            {{"grad_x"}, {"gated"}, {"activated"}, {"sums", Role::kWide}},
            {"groups", "activation", "slope", "ceiling", "want_activated"}};
  }

  static void infer(Call& call) {
    const Shape& x = call.shape("x");
    call.expect("table", infer_groups(call, kGroupRows));
    for (const char* name : {"grad", "addend", "shortcut"}) call.expect(name, x);
    require(!(call.has("addend") && call.has("shortcut")), "`shortcut` comes without `addend`");
    call.produce("grad_x", x);
    if (call.has("shortcut")) call.produce("gated", x);
    if (call.integer("want_activated")) call.produce("activated", x);
    call.produce("sums", infer_groups(call, 3));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    for_groups(call, device, UnwindGroups<T>(call));
  }
};

const Register<GroupNormGrad> group_norm_grad;

}  // namespace
}  // namespace kf
