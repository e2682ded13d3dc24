// The gradient of GroupNorm. `x` is the tensor that its coefficients are for, and `addend` a
// further gradient of that. `activated` is its output again, for the weight's gradient of the next
// layer.
//
// `sums` has the gradients of beta, gamma and the shift, for each channel of each sample.
#include "kernels/sample/groups.h"

namespace kf {
namespace {

// With g the gradient before the activation, that of x is scale * g + slope * (x - center) +
// constant. The sums are of g, of g * (x - center) and of the addend.
template <class T>
struct UnwindGroups : GroupFunctor<T, 3> {
  using A = Wide<T>;
  using Settled = Lanes<A, 3>;
  template <int V>
  using Constants = Affine<A, V>;
  static constexpr int kSums = 3, kTerms = 3;

  explicit UnwindGroups(const Call& call)
      : GroupFunctor<T, 3>(call,
                           {call.data<T>("x"), call.data<T>("grad"),
                            call.data<T>(call.has("addend") ? "addend" : "shortcut")},
                           false),
        grad_x(call.data<T>("grad_x")),
        grad_z(call.data<T>("grad_z")),
        activated(call.data<T>("activated")),
        outputs(call.data<A>("sums")),
        has_addend(call.has("addend")) {}

  template <int V>
  KF_INLINE Affine<A, V> prepare(int index) const {
    return Affine<A, V>::of(this->coefficients, this->samples.count, index);
  }

  // It leaves g in place of the gradient, or with an addend all that needs no sums.
  template <int V>
  KF_INLINE void digest(int64_t at, const Affine<A, V>& affine, Lanes<Packed<T, V>, 3>& operands,
                        Lanes<A, V>* sums, bool writes) const {
    const auto x = unpack(operands[0]);
    auto z = View<T>::normalized(affine, x), g = unpack(operands[1]);
    if (grad_z) {
      const auto shortcut = unpack(operands[2]);
      KF_LANES (i, V) z[i] += shortcut[i];
    }
    const auto slopes = this->activation.evaluate(z, 0);
    if (activated && writes) store(activated + at, z);
    KF_LANES (i, V) {
      g[i] = slopes[i] == 0 ? 0 : g[i] * slopes[i];  // which stops an infinite gradient too
      sums[0][i] += g[i], sums[1][i] = std::fma(g[i], x[i] - affine.center[i], sums[1][i]);
    }
    if (has_addend) {
      const auto addend = unpack(operands[2]);
      KF_LANES (i, V) sums[2][i] += addend[i], g[i] = std::fma(g[i], affine.scale[i], addend[i]);
    }
    operands[1] = pack<T>(g);
    if (grad_z && writes) put(grad_z + at, operands[1]);
  }

  struct Channel {
    int index;
    A scale, inv_std, drift;
  };

  KF_INLINE Channel channel(int index) const {
    auto entry = [&](int row) { return this->coefficients[row * this->samples.count + index]; };
    return {index, entry(kScale), entry(kInvStd), entry(kDrift)};
  }

  // The blocks of a cluster all write the same numbers.
  KF_INLINE Settled settle(const Channel& channel, const Lanes<A, 3>& sums) const {
    const A of_gamma = sums[1] * channel.inv_std;
    outputs[channel.index] = sums[0], outputs[this->samples.count + channel.index] = of_gamma;
    return {sums[0] * channel.scale, of_gamma * channel.scale * channel.inv_std, sums[2]};
  }

  KF_INLINE Lanes<A, 2> merge(const Settled* channels) const {
    CompensatedSum<A> total = {}, moment = {};
    for (int i = 0; i < this->size; ++i) total += channels[i][0], moment += channels[i][1];
    return {total.value() * this->channel_share, moment.value() * this->channel_share};
  }

  KF_INLINE Lanes<A, 3> terms(const Channel& channel, const Settled& own, const Lanes<A, 2>& group,
                              bool records) const {
    const A of_shift = own[0] - group[0] - group[1] * channel.drift + own[2];
    if (records) outputs[2 * this->samples.count + channel.index] = of_shift;
    const A share = -this->pixel_share;
    return {has_addend ? 1 : channel.scale, group[1] * share, group[0] * share};
  }

  template <int V>
  KF_INLINE void write(int64_t at, const Affine<A, V>& affine, const Lanes<Lanes<A, V>, 3>& terms,
                       const Lanes<Packed<T, V>, 3>& operands) const {
    auto x = unpack(operands[0]), g = unpack(operands[1]);
    KF_LANES (i, V) {
      const A correction = std::fma(x[i] - affine.center[i], terms[1][i], terms[2][i]);
      g[i] = std::fma(g[i], terms[0][i], correction);
    }
    store(grad_x + at, g);
  }

  T *grad_x, *grad_z, *activated;
  A* outputs;
  bool has_addend;
};

// `grad_z` is the gradient of `shortcut`.
struct GroupNormGrad {
  static Kernel declare() {
    return {
        "GroupNormGrad",
        {{"grad"}, optional("addend"), {"x"}, {"coefficients", Role::kWide}, optional("shortcut")},
        {{"grad_x"}, {"grad_z"}, {"activated"}, {"sums", Role::kWide}},
        {"groups", "activation", "slope", "ceiling", "passes_zero", "want_activated"}};
  }

  static void infer(Call& call) {
    const Shape& x = call.shape("x");
    call.expect("coefficients", infer_groups(call, kGroupRows));
    for (const char* name : {"grad", "addend", "shortcut"}) call.expect(name, x);
    require(!(call.has("addend") && call.has("shortcut")), "`shortcut` comes without `addend`");
    call.produce("grad_x", x);
    if (call.has("shortcut")) call.produce("grad_z", x);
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
