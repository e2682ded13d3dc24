// The backward pass of a view, whose gradient is gathered from its readers as it is needed:
//
//   g = activation'(norm(x)) * (weighting(grad + grad2) + shift / pixels)
//
// `grad` and `grad2` are slices, and every term is optional. With cells, `grad2` is the gradient of
// a pool: of the pixels that `taps` names, of each cell's first with `firsts`, or else of the
// means. `shift` is that of each sample's mean. GatherSums gives batch norm's sums of g, and Gather
// its input gradient. With a `seed`, the activation is an RReLU.
#include "kernels/memory_bound/cells.h"
#include "kernels/memory_bound/view.h"
#include "kernels/norm/sums.h"
#include "kernels/pointwise/slopes.h"

namespace kf {
namespace {

template <class T>
struct Terms {
  using A = Wide<T>;

  template <int V>
  struct Operands {
    Packed<T, V> x, grad, grad2;
    Packed<uint8_t, V> kept, taps;
    int tap;
  };

  Terms(const Call& call, const Shape& shape)
      : view(call),
        slopes(call),
        grad(call, "grad"),
        grad2(call, "grad2"),
        taps(call.data<uint8_t>("taps")),
        picks(call.has("taps") || call.integer("firsts")),
        shift(call.data<A>("shift")),
        cells(call, shape),
        weighting(call, shape),
        cell_share(A{1} / cells.taps),
        pixel_share(A{1} / weighting.pixels.divisor) {}

  static Kernel declare(const char* name, const std::vector<Operand>& more_inputs,
                        std::vector<Operand> outputs, std::vector<const char*> attributes) {
    std::vector<Operand> inputs = {{"x"},
                                   {"norm", Role::kWide},
                                   optional("grad"),
                                   optional("grad2"),
                                   optional("taps", Role::kByte),
                                   optional("keep", Role::kByte),
                                   optional("factor", Role::kWide),
                                   optional("shift", Role::kWide),
                                   optional("seed", Role::kInt64)};
    inputs.insert(inputs.end(), more_inputs.begin(), more_inputs.end());
    attributes.insert(attributes.end(), {"grad_start", "grad2_start", "size0", "size1", "size2",
                                         "firsts", "boost", "lower", "upper"});
    return {name, inputs, outputs, View<T>::with(attributes)};
  }

  static Shape infer(const Call& call, bool reads_x) {
    const Shape shape = View<T>::infer(call, reads_x), pooled = Cells::coarser(call, shape);
    expect_slice(call, "grad", shape);
    expect_slice(call, "grad2", pooled);
    call.expect("taps", pooled);
    call.expect("seed", {2});
    call.expect("shift", {shape[0], shape.back()});
    Weighting<A>::infer(call, shape);
    return shape;
  }

  KF_INLINE void hint(int64_t row, int channel) const {
    view.x.hint(row, channel), grad.hint(row, channel);
    if (cells.taps == 1) grad2.hint(row, channel);
  }

  template <int V>
  KF_INLINE Operands<V> read(int64_t row, int channel) const {
    Operands<V> operands = {view.x.template read<V>(row, channel),
                            grad.template read<V>(row, channel),
                            {},
                            weighting.template read<V>(row, channel),
                            {},
                            0};
    if (const Cells::Place place = cells.locate(row); place.cell >= 0) {
      operands.grad2 = grad2.template read<V>(place.cell, channel);
      if (taps) operands.taps = fetch<V>(taps + int64_t{place.cell} * view.channels + channel);
      operands.tap = place.tap;
    }
    return operands;
  }

  template <int V>
  KF_INLINE Lanes<A, V> plus_grad2(Lanes<A, V> g, const Operands<V>& operands) const {
    const auto other = unpack(operands.grad2);
    if (picks) {
      const auto winners = bit_cast<Lanes<uint8_t, V>>(operands.taps);
      KF_LANES (i, V) g[i] += winners[i] == operands.tap ? other[i] : 0;
    } else {
      KF_LANES (i, V) g[i] = std::fma(other[i], cell_share, g[i]);
    }
    return g;
  }

  // Takes the sum of the tensors on to the gradient of the view.
  template <int V>
  KF_INLINE Lanes<A, V> weighted(int row, int channel, const Operands<V>& operands,
                                 Lanes<A, V> g) const {
    g = weighting(row, channel, operands.kept, g);
    if (shift) {
      const auto of_mean = load<V>(shift + weighting.in_sample(row, channel));
      KF_LANES (i, V) g[i] = std::fma(of_mean[i], pixel_share, g[i]);
    }
    return g;
  }

  template <int V>
  KF_INLINE Lanes<A, V> through_activation(int64_t row, int channel, const Affine<A, V>& affine,
                                           const Lanes<A, V>& x, const Lanes<A, V>& g) const {
    if (slopes.seed)
      return leak(slopes, row * view.channels + channel, view.normalized(affine, x), g);
    return view.activation.is_identity()
               ? g
               : view.activation.backward(view.normalized(affine, x), g, channel);
  }

  View<T> view;
  Slopes<T> slopes;
  Slice<T> grad, grad2;
  const uint8_t* taps;
  bool picks;
  const A* shift;
  Cells cells;
  Weighting<A> weighting;
  A cell_share, pixel_share;
};

// With kAlphas, the third sum is the gradient of a PReLU's alpha.
template <class T, bool kAlphas>
struct SumsFunctor : Terms<T> {
  using A = Wide<T>;
  using Terms<T>::Terms;
  static constexpr int kSums = 2 + kAlphas, kRows = 2;

  template <int V>
  KF_INLINE auto prepare(int channel) const {
    return this->view.template prepare<V>(channel);
  }

  template <int V, class Operands>
  KF_INLINE void apply(int64_t row, int channel, const Affine<A, V>& affine,
                       const Operands& operands, Lanes<A, V>* sums) const {
    const auto x = unpack(operands.x);
    auto g = this->template plus_grad2<V>(unpack(operands.grad), operands);
    g = this->template weighted<V>(row, channel, operands, g);
    if constexpr (kAlphas) {
      KF_LANES (i, V)
        sums[2][i] = std::fma(g[i], clamp<A>(affine(x[i], i), -INFINITY, 0), sums[2][i]);
    }
    g = this->through_activation(row, channel, affine, x, g);
    KF_LANES (i, V) {
      sums[0][i] += g[i];
      sums[1][i] = std::fma(g[i], x[i] - affine.center[i], sums[1][i]);
    }
  }
};

struct GatherSums {
  static Kernel declare() {
    return Terms<float>::declare(
        "GatherSums", {},
        {{"grad_beta", Role::kWide}, {"grad_gamma", Role::kWide}, {"grad_alpha", Role::kWide}},
        {"want_alpha"});
  }

  static void infer(Call& call) {
    const int64_t width = Terms<float>::infer(call, true).back();
    for (const char* sum : {"grad_beta", "grad_gamma"}) call.produce(sum, {width});
    if (call.integer("want_alpha")) call.produce("grad_alpha", {width});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    call.has("grad_alpha") ? run_with<T, true>(call, device) : run_with<T, false>(call, device);
  }

  template <class T, bool kAlphas>
  static void run_with(const Call& call, Device& device) {
    using A = Wide<T>;
    constexpr int S = SumsFunctor<T, kAlphas>::kSums;
    const Shape shape = View<T>::infer(call);
    const A* norm = call.data<A>("norm");
    A *grad_beta = call.data<A>("grad_beta"), *grad_gamma = call.data<A>("grad_gamma");
    A* grad_alpha = call.data<A>("grad_alpha");
    const int channels = shape.back();
    auto write = KF_LAMBDA(int channel, const Lanes<double, S>& totals) {
      grad_beta[channel] = totals[0];
      grad_gamma[channel] = grad_gamma_of(norm + channel, channels, totals[0], totals[1]);
      if (grad_alpha) grad_alpha[channel] = totals[S - 1];
    };
    const SumsFunctor<T, kAlphas> functor(call, shape);
    device.finish<S>(for_slices<T>(call, device, shape.rows(), functor), write);
  }
};

// Whether anything depends on x. Otherwise x only gives the rows, and may have no channels.
bool reads_x(const Call& call) {
  auto rectifies = [&](const std::string& prefix) {
    return call.real(prefix + "slope") != 1 || call.real(prefix + "ceiling") != INFINITY;
  };
  const bool activates = call.has("seed") || call.integer("activation") || rectifies("");
  return call.has("grad_beta") || activates || rectifies("x_");
}

template <class T>
struct GatherFunctor : Terms<T> {
  using A = Wide<T>;
  static constexpr int kSums = 1, kRows = 2;

  GatherFunctor(const Call& call, const Shape& shape)
      : Terms<T>(call, shape),
        gradient(call, shape),
        earlier(call, "x_"),
        adds_last(call.integer("adds_last")),
        grad_x(call.data<T>("grad_x")) {
    if (!reads_x(call)) this->view.x.data = nullptr;
  }

  template <int V>
  KF_INLINE auto prepare(int channel) const {
    return gradient.template terms<V>(channel);
  }

  template <int V, class Constants, class Operands>
  KF_INLINE void apply(int64_t row, int channel, const Constants& terms, const Operands& operands,
                       Lanes<A, V>* sums) const {
    const auto x = unpack(operands.x);
    auto g = unpack(operands.grad);
    if (!adds_last) g = this->template plus_grad2<V>(g, operands);
    g = this->template weighted<V>(row, channel, operands, g);
    g = gradient(terms, x, this->through_activation(row, channel, terms.affine, x, g));
    if (adds_last) g = this->template plus_grad2<V>(g, operands);
    g = earlier.backward(x, g);
    KF_LANES (i, V) sums[0][i] += g[i];
    store(grad_x + row * gradient.channels + channel, g);
  }

  NormGradient<A> gradient;
  Rectifier<A> earlier;
  bool adds_last;
  T* grad_x;
};

// With `adds_last`, grad2 is a gradient of x itself. If x is a rectifier's output, the attributes
// x_slope and x_ceiling take the result back through that too. `grad_bias` is the result's sum.
struct Gather {
  static Kernel declare() {
    return Terms<float>::declare(
        "Gather", {optional("grad_beta", Role::kWide), optional("grad_gamma", Role::kWide)},
        {{"grad_x"}, {"grad_bias", Role::kWide}},
        {"adds_last", "x_slope", "x_ceiling", "x_passes_zero", "want_bias"});
  }

  static void infer(Call& call) {
    const Shape shape = Terms<float>::infer(call, reads_x(call));
    NormGradient<float>::expect(call, shape.back());
    call.produce("grad_x", shape);
    if (call.integer("want_bias")) call.produce("grad_bias", {shape.back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& shape = call.shape("grad_x");
    const auto partials = for_slices<T>(call, device, shape.rows(), GatherFunctor<T>(call, shape));
    Wide<T>* grad_bias = call.data<Wide<T>>("grad_bias");
    auto write = KF_LAMBDA(int channel, const Lanes<double, 1>& total) {
      grad_bias[channel] = total[0];
    };
    if (call.has("grad_bias")) device.finish<1>(partials, write);
  }
};

const Register<GatherSums> gather_sums;
const Register<Gather> gather;

}  // namespace
}  // namespace kf
