// Group norm and its activation, as a batch norm whose table has a column for each channel of each
// sample. The sums are taken for each of those, and only then added up over a group.
#include "kernels/graph/samples.h"
#include "kernels/norm/measure.h"

namespace kf {
namespace {

// What all four passes share.
template <class T, int kSumCount, bool kBackward>
struct GroupStage {
  using A = Wide<T>;
  static constexpr int kSums = kSumCount, kRows = kBackward ? 2 : 4;

  explicit GroupStage(const Call& call)
      : samples(call.shape("x")),
        x(call.data<T>("x")),
        grad(kBackward ? call.data<T>("grad") : nullptr),
        table(call.data<A>("table")),
        activation(call, /*has_alphas=*/false) {}

  KF_INLINE int64_t offset(int64_t pixel, int index) const {
    const auto [row, channel] = samples.locate(pixel, index);
    return row * samples.channels.divisor + channel;
  }

  template <int V>
  KF_INLINE Affine<A, V> prepare(int index) const {
    return Affine<A, V>::of(table, samples.count, index);
  }

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 1 + kBackward> read(int64_t pixel, int index) const {
    Lanes<Packed<T, V>, 1 + kBackward> operands = {fetch<V>(x + offset(pixel, index))};
    if constexpr (kBackward) operands[1] = fetch<V>(grad + offset(pixel, index));
    return operands;
  }

  // The gradient before the activation.
  template <int V, class Operands>
  KF_INLINE Lanes<A, V> gated(const Affine<A, V>& affine, const Operands& operands) const {
    const auto z = View<T>::normalized(affine, unpack(operands[0]));
    return activation.backward(z, unpack(operands[1]), 0);
  }

  Samples samples;
  const T *x, *grad;
  A* table;
  AnyActivation<A> activation;
};

// The sums of Measure, about each sample's middle pixel.
template <class T>
struct MeasureSamples : GroupStage<T, 2, false> {
  using GroupStage<T, 2, false>::GroupStage;

  template <int V>
  KF_INLINE Lanes<Wide<T>, V> prepare(int index) const {
    return load<V>(this->x + this->offset(this->samples.pixels / 2, index));
  }

  template <int V, class Operands>
  KF_INLINE void apply(int64_t, int, const Lanes<Wide<T>, V>& shift, const Operands& operands,
                       Lanes<Wide<T>, V>* sums) const {
    Measure<T>::add(shift, unpack(operands[0]), sums);
  }
};

template <class T>
struct NormalizeSamples : GroupStage<T, 0, false> {
  template <int V, class Operands>
  KF_INLINE void apply(int64_t pixel, int index, const Affine<Wide<T>, V>& affine,
                       const Operands& operands, Lanes<Wide<T>, V>*) const {
    const auto z = View<T>::normalized(affine, unpack(operands[0]));
    store(out + this->offset(pixel, index), this->activation.forward(z, 0));
  }

  T* out;
};

// Checks x and its groups, and returns the table's shape.
Shape infer_groups(const Call& call) {
  const Shape shape = Samples::infer(call.shape("x"));
  const int64_t groups = call.integer("groups"), width = shape.back();
  require(groups > 0 && width != 0 && (width == kUnknown || width % groups == 0),
          "`groups` must divide the channels. Received: ", groups, " groups of ", width,
          " channels");
  return {kNormRows, shape[0], width};
}

// Leaves the two sums of each channel of each sample in the workspace.
template <class T, class Stage>
Lanes<double, 2>* sum_each(const Call& call, Device& device, const Stage& stage) {
  auto* found = device.take<Lanes<double, 2>>(stage.samples.count);
  auto keep = KF_LAMBDA(int index, const Lanes<double, 2>& totals) { found[index] = totals; };
  device.finish<2>(stage.samples.template run<T>(device, call.aligned(), stage), keep);
  return found;
}

// Writes one group's columns of the table.
template <class T>
struct FinishGroup {
  using A = Wide<T>;

  KF_INLINE void operator()(int64_t group) const {
    const int first = group * size, count = stage.samples.count;
    const double pixels = stage.samples.pixels;
    auto shift = [&](int index) -> double { return stage.template prepare<1>(index)[0]; };
    // All the channels' sums are moved to the first one's shift.
    double drift = 0, squares = 0;
    for (int i = first; i < first + size && pixels > 0; ++i) {
      const double moved = shift(i) - shift(first), own = sums[i][0] / pixels;
      drift += (own + moved) / size;
      squares += (sums[i][1] / pixels + moved * (2 * own + moved)) / size;
    }
    const A mean = pixels > 0 ? shift(first) + drift : 0;
    const A variance = clamp<double>(squares - drift * drift, 0, INFINITY);
    const A inv_std = 1 / std::sqrt(variance + epsilon);
    for (int i = first; i < first + size; ++i) {
      const int channel = stage.samples.locate(0, i).channel;
      const A rows[kNormRows] = {mean,    gamma[channel] * inv_std, beta[channel], mean, inv_std,
                                 variance};
      KF_UNROLL
      for (int row = 0; row < kNormRows; ++row) stage.table[row * count + i] = rows[row];
    }
  }

  MeasureSamples<T> stage;
  const Lanes<double, 2>* sums;
  const A *gamma, *beta;
  int size;
  A epsilon;
};

struct GroupNorm {
  static Kernel declare() {
    return {"GroupNorm",
            {{"x"}, {"gamma", Role::kWide}, {"beta", Role::kWide}},
            {{"out"}, {"table", Role::kWide}},
            {"groups", "epsilon", "activation", "slope", "ceiling"}};
  }

  static void infer(Call& call) {
    call.produce("table", infer_groups(call));
    for (const char* name : {"gamma", "beta"}) call.expect(name, {call.shape("x").back()});
    call.produce("out", call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    using A = Wide<T>;
    const MeasureSamples<T> measure(call);
    const int size = call.shape("x").back() / call.integer("groups");
    device.for_each(
        measure.samples.count / size,
        FinishGroup<T>{measure, sum_each<T>(call, device, measure), call.data<A>("gamma"),
                       call.data<A>("beta"), size, A(call.real("epsilon"))});
    const NormalizeSamples<T> stage = {GroupStage<T, 0, false>(call), call.data<T>("out")};
    stage.samples.template run<T>(device, call.aligned(), stage);
  }
};

// The sums of g and of g * (x - mean).
template <class T>
struct SumSamples : GroupStage<T, 2, true> {
  using GroupStage<T, 2, true>::GroupStage;

  template <int V, class Operands>
  KF_INLINE void apply(int64_t, int, const Affine<Wide<T>, V>& affine, const Operands& operands,
                       Lanes<Wide<T>, V>* sums) const {
    const auto x = unpack(operands[0]), g = this->gated(affine, operands);
    KF_LANES (i, V) {
      sums[0][i] += g[i];
      sums[1][i] = std::fma(g[i], x[i] - affine.center[i], sums[1][i]);
    }
  }
};

// The input's gradient is scale * g + slope * (x - mean) + constant, with the last two for each
// group of each sample.
template <class T>
struct UnwindSamples : GroupStage<T, 0, true> {
  using A = Wide<T>;

  template <int V>
  KF_INLINE auto prepare(int index) const {
    const int count = this->samples.count;
    return typename NormGradient<A>::template Terms<V>{Affine<A, V>::of(this->table, count, index),
                                                       load<V>(terms + index),
                                                       load<V>(terms + count + index)};
  }

  template <int V, class Terms, class Operands>
  KF_INLINE void apply(int64_t pixel, int index, const Terms& t, const Operands& operands,
                       Lanes<A, V>*) const {
    const auto x = unpack(operands[0]);
    auto g = this->gated(t.affine, operands);
    KF_LANES (i, V) {
      const A correction = std::fma(x[i] - t.affine.center[i], t.slope[i], t.constant[i]);
      g[i] = std::fma(g[i], t.affine.scale[i], correction);
    }
    store(grad_x + this->offset(pixel, index), g);
  }

  const A* terms;
  T* grad_x;
};

struct GroupNormGrad {
  static Kernel declare() {
    return {"GroupNormGrad",
            {{"grad"}, {"x"}, {"table", Role::kWide}},
            {{"grad_x"}, {"grad_gamma", Role::kWide}, {"grad_beta", Role::kWide}},
            {"groups", "activation", "slope", "ceiling"}};
  }

  static void infer(Call& call) {
    call.expect("table", infer_groups(call));
    call.expect("grad", call.shape("x"));
    call.produce("grad_x", call.shape("x"));
    for (const char* name : {"grad_gamma", "grad_beta"})
      call.produce(name, {call.shape("x").back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    using A = Wide<T>;
    const SumSamples<T> summing(call);
    const int count = summing.samples.count, channels = summing.samples.channels.divisor;
    const int size = channels / call.integer("groups"), groups = count / size;
    const double share = 1.0 / size / std::max<int64_t>(summing.samples.pixels, 1);
    const Lanes<double, 2>* sums = sum_each<T>(call, device, summing);
    const A *scale = summing.table + kScale * count, *inv_std = summing.table + kInvStd * count;
    A *terms = device.take<A>(2 * count), *grad_gamma = call.data<A>("grad_gamma"),
      *grad_beta = call.data<A>("grad_beta");
    // One launch adds them up over each group, and for the weights over the samples.
    auto combine = KF_LAMBDA(int64_t item) {
      double total = 0, moment = 0;
      if (const int channel = item - groups; channel >= 0) {
        for (int i = channel; i < count; i += channels) {
          total += sums[i][0], moment += sums[i][1] * inv_std[i];
        }
        grad_beta[channel] = total, grad_gamma[channel] = moment;
        return;
      }
      const int first = item * size;
      for (int i = first; i < first + size; ++i) {
        total += sums[i][0] * scale[i], moment += sums[i][1] * scale[i];
      }
      for (int i = first; i < first + size; ++i) {
        terms[i] = -moment * share * inv_std[i] * inv_std[i], terms[count + i] = -total * share;
      }
    };
    device.for_each(groups + channels, combine);
    const UnwindSamples<T> stage = {GroupStage<T, 0, true>(call), terms, call.data<T>("grad_x")};
    stage.samples.template run<T>(device, call.aligned(), stage);
  }
};

const Register<GroupNorm> group_norm;
const Register<GroupNormGrad> group_norm_grad;

}  // namespace
}  // namespace kf
