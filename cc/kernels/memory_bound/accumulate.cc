// The backward pass of one among many batch norms on a tensor, as in a dense block, in one pass.
//
// Its input gradient is scale * g + slope * (x - center) + constant. The first term is added to a
// slice of `into` at once. The other two wait for the sums of g, but are linear in x, so all the
// batch norms' are added up in one set of coefficients, `correction`, and are applied to each
// channel only once.
#include "kernels/matrix/gemm.h"
#include "kernels/memory_bound/view.h"
#include "kernels/norm/sums.h"

namespace kf {
namespace {

// A GEMM's epilogue has no registers to spare for more.
struct OnlyRectifier : Rectifier<float> {
  using Rectifier::Rectifier;

  template <int V>
  KF_INLINE Lanes<float, V> forward(const Lanes<float, V>& z, int) const {
    return Rectifier::forward(z);
  }
  template <int V>
  KF_INLINE Lanes<float, V> backward(const Lanes<float, V>& z, const Lanes<float, V>& g,
                                     int) const {
    return Rectifier::backward(z, g);
  }
};

template <class T, class Function>
struct AddToTotal : BareEpilogue {
  using A = Wide<T>;
  static constexpr int kSums = 2, kRows = 2;
  [[maybe_unused]] static constexpr bool kReadsMuch = true;

  explicit AddToTotal(const Call& call)
      : x(call, "x"),
        total(call, "into", "total"),
        adds(call.has("into")),
        norm(call.data<A>("norm")),
        activated(call.data<T>("activated")),
        channels(call.shape("norm")[1]),
        activation(call) {}

  template <int V>
  KF_INLINE Affine<A, V> prepare(int channel) const {
    return Affine<A, V>::of(norm, channels, channel);
  }

  KF_INLINE void hint(int64_t row, int channel) const {
    prefetch(x.at(row, channel));
    if (adds) prefetch(total.at(row, channel));
  }

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 2> read(int64_t row, int channel) const {
    return {fetch<V>(x.at(row, channel)), adds ? fetch<V>(total.at(row, channel)) : Packed<T, V>{}};
  }

  template <int V, class Operands>
  KF_INLINE void apply(int64_t row, int channel, const Affine<A, V>& affine,
                       const Operands& operands, Lanes<A, V> g, Lanes<A, V>* sums) const {
    const auto input = unpack(operands[0]), z = View<T>::normalized(affine, input);
    auto sum = unpack(operands[1]);
    g = activation.backward(z, g, channel);
    KF_LANES (i, V) {
      sums[0][i] += g[i];
      sums[1][i] = std::fma(g[i], input[i] - affine.center[i], sums[1][i]);
      sum[i] = std::fma(g[i], affine.scale[i], sum[i]);
    }
    store(total.at(row, channel), sum);
    if (activated) store(activated + row * channels + channel, activation.forward(z, channel));
  }

  Slice<T> x, total;
  bool adds;
  const A* norm;
  T* activated;
  int channels;
  Function activation;
};

template <class A>
struct FinishCorrection {
  explicit FinishCorrection(const Call& call)
      : norm(call.data<A>("norm")),
        earlier(call.data<A>("earlier")),
        grad_beta(call.data<A>("grad_beta")),
        grad_gamma(call.data<A>("grad_gamma")),
        correction(call.data<A>("correction")),
        channels(call.shape("norm")[1]),
        share(1.0 / std::max<int64_t>(call.shape("x").rows(), 1)) {}

  KF_INLINE void operator()(int channel, const Lanes<double, 2>& totals) const {
    const A* own = norm + channel;
    const double of_gamma = grad_gamma_of(own, channels, totals[0], totals[1]);
    grad_beta[channel] = totals[0], grad_gamma[channel] = of_gamma;
    if (!correction) return;
    const double center = own[kCenter * channels], scale = own[kScale * channels];
    const double slope = -scale * own[kInvStd * channels] * of_gamma * share;
    const auto before = Affine<A, 1>::of(earlier, channels, channel);
    A rows[kNormRows] = {};
    rows[kCenter] = center;
    rows[kScale] = slope + (earlier ? before.scale[0] : 0);
    rows[kOffset] = (earlier ? before(center, 0) : 0) - scale * totals[0] * share -
                    slope * own[kDrift * channels];
    KF_UNROLL
    for (int row = 0; row < kNormRows; ++row) correction[row * channels + channel] = rows[row];
  }

  const A *norm, *earlier;
  A *grad_beta, *grad_gamma, *correction;
  int channels;
  double share;
};

// `earlier` is the correction so far. Frozen statistics add nothing to it.
struct Accumulate {
  static Kernel declare() {
    return {"Accumulate",
            GradientSource::with(
                {{"x"}, {"norm", Role::kWide}, optional("into"), optional("earlier", Role::kWide)}),
            {update_of("total", "into"),
             {"activated"},
             {"grad_beta", Role::kWide},
             {"grad_gamma", Role::kWide},
             {"correction", Role::kWide}},
            with_tiling(View<float>::with({"into_start", "want_activated", "want_correction"}))};
  }

  static void infer(Call& call) {
    const Shape shape = View<float>::infer(call), given = GradientSource::shape(call);
    require(given.compatible(shape), "The gradient must have shape ", shape, ". Received: ", given);
    require(!call.has("weight") || !call.integer("activation"),
            "A GEMM's epilogue takes only a rectifier");
    require(!call.integer("mixes"), "A slice cannot mix its rows");
    expect_slice(call, "into", shape);
    expect_norm(call, "earlier", shape.back());
    call.produce("total", call.has("into") ? call.shape("into") : shape);
    expect_room(call, "into", shape, call.shape("total").back());
    if (call.integer("want_activated")) call.produce("activated", shape);
    if (call.integer("want_correction")) call.produce("correction", call.shape("norm"));
    for (const char* sum : {"grad_beta", "grad_gamma"}) call.produce(sum, {shape.back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const FinishCorrection<Wide<T>> finish(call);
    keep_the_rest<T>(call, device, "total");
    if (!call.has("weight")) {
      using Epilogue = AddToTotal<T, AnyActivation<Wide<T>>>;
      const FromTensor<T, Epilogue> functor = {call.data<T>("grad"), finish.channels,
                                               Epilogue(call)};
      device.finish<2>(for_slices<T>(call, device, call.shape("x").rows(), functor), finish);
    } else if constexpr (kHasMatrixKernels<T>) {
      require(slices_are_aligned<T>(call), "A GEMM needs slices on 16-byte boundaries");
      const AddToTotal<T, OnlyRectifier> epilogue(call);
      device.finish<2>(GradientSource::multiply<T>(call, device, epilogue), finish);
    }
  }
};

const Register<Accumulate> accumulate;

}  // namespace
}  // namespace kf
