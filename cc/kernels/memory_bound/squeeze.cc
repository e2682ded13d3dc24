// Sums of a view over the pixels of each sample: a global pool, and squeeze-and-excite.
//
// With a the view and s its activation's slope, Squeeze gives the mean of a. Backward, the gradient
// of a is grad * factor plus a constant that depends on the factor's own gradient. So ExciteSums
// takes all five sums that the factor and the batch norm need in one pass:
//
//   grad * a      grad * s      grad * s * (x - center)      s      s * (x - center)
//
// Given `factor`, it also writes a * factor again, for a caller that did not keep that.
#include "kernels/memory_bound/samples.h"

namespace kf {
namespace {

template <class T, bool kBackward>
struct SampleFunctor {
  using A = Wide<T>;
  static constexpr int kSums = kBackward ? 5 : 1, kRows = kBackward ? 2 : 4;
  static constexpr int kResident = kBackward ? 4 : 5;

  explicit SampleFunctor(const Call& call)
      : view(call),
        grad(call, kBackward ? "grad" : "x"),
        factor(kBackward ? call.data<A>("factor") : nullptr),
        excited(kBackward ? call.data<T>("excited") : nullptr),
        samples(View<T>::infer(call)) {}

  template <int V>
  KF_INLINE auto prepare(int index) const {
    return view.template prepare<V>(index % view.channels);
  }

  KF_INLINE void hint(int64_t pixel, int index) const {
    const auto [row, channel] = samples.locate(pixel, index);
    view.x.hint(row, channel);
    if (kBackward) grad.hint(row, channel);
  }

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 1 + kBackward> read(int64_t pixel, int index) const {
    const auto [row, channel] = samples.locate(pixel, index);
    Lanes<Packed<T, V>, 1 + kBackward> operands = {fetch<V>(view.x.at(row, channel))};
    if constexpr (kBackward) operands[1] = fetch<V>(grad.at(row, channel));
    return operands;
  }

  template <int V, class Operands>
  KF_INLINE void apply(int64_t pixel, int index, const Affine<A, V>& affine,
                       const Operands& operands, Lanes<A, V>* sums) const {
    const auto x = unpack(operands[0]);
    auto z = view.normalized(affine, x);
    [[maybe_unused]] const auto [row, channel] = samples.locate(pixel, index);
    [[maybe_unused]] const auto slopes = view.activation.evaluate(z, channel);
    if constexpr (kBackward) {
      const auto g = unpack(operands[1]);
      KF_LANES (i, V) {
        const A moment = slopes[i] * (x[i] - affine.center[i]);
        sums[0][i] = std::fma(g[i], z[i], sums[0][i]);
        sums[1][i] = std::fma(g[i], slopes[i], sums[1][i]);
        sums[2][i] = std::fma(g[i], moment, sums[2][i]);
        sums[3][i] += slopes[i];
        sums[4][i] += moment;
      }
      if (!factor) return;
      const auto by = load<V>(factor + index);
      KF_LANES (i, V) z[i] *= by[i];
      store(excited + row * view.channels + channel, z);
    } else {
      KF_LANES (i, V) sums[0][i] += z[i];
    }
  }

  View<T> view;
  Slice<T> grad;
  const A* factor;
  T* excited;
  Samples samples;
};

// Writes the sums that have `grad` in them, and the means of the others.
template <class T, bool kBackward>
void sum_samples(const Call& call, Device& device) {
  using Functor = SampleFunctor<T, kBackward>;
  constexpr int S = Functor::kSums;
  const Functor functor(call);
  const int count = functor.samples.count;
  const int64_t pixels = functor.samples.pixels;
  const auto partials =
      functor.samples.template run<T>(device, slices_are_aligned<T>(call), functor);
  Wide<T>* out = call.data<Wide<T>>("out");
  device.finish<S>(
      partials, KF_LAMBDA(int index, const Lanes<double, S>& totals) {
        for (int s = 0; s < S; ++s)
          out[s * count + index] = totals[s] / (kBackward && s < 3 ? 1 : pixels);
      });
}

struct Squeeze {
  static Kernel declare() {
    return {
        "Squeeze", {{"x"}, {"norm", Role::kWide}}, {{"out", Role::kWide}}, View<float>::with({})};
  }

  static void infer(Call& call) {
    const Shape shape = Samples::infer(View<float>::infer(call));
    call.produce("out", {shape[0], shape.back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    sum_samples<T, false>(call, device);
  }
};

struct ExciteSums {
  static Kernel declare() {
    return {"ExciteSums",
            {{"x"}, {"norm", Role::kWide}, {"grad"}, optional("factor", Role::kWide)},
            {{"out", Role::kWide}, {"excited"}},
            View<float>::with({"grad_start"})};
  }

  static void infer(Call& call) {
    const Shape shape = Samples::infer(View<float>::infer(call));
    expect_slice(call, "grad", shape);
    call.expect("factor", {shape[0], shape.back()});
    if (call.has("factor")) call.produce("excited", shape);
    call.produce("out", {5, shape[0], shape.back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    sum_samples<T, true>(call, device);
  }
};

const Register<Squeeze> squeeze;
const Register<ExciteSums> excite_sums;

}  // namespace
}  // namespace kf
