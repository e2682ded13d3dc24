// The backward pass of norm(depthwise(activation(x_norm(x)))), once the sums of `norm` are known.
// It gives the weight's gradient, that of x_norm(x), and the sums of `x_norm`.
//
// With `factor`, a squeeze-and-excite step follows, and `grad` is that of its output. Then the
// gradient of norm(y) is y_activation'(norm(y)) * (grad * factor + shift / pixels), as in Gather.
#include "kernels/depthwise/gradient.h"

#ifdef __CUDACC__
#include "kernels/depthwise/backward.cuh"
#endif

namespace kf {
namespace {

// The sums are the weight's gradient, then those of g and g * (x - center).
template <class T, int K, int S>
struct UnwindStrip : DepthwiseGradient<T> {
  using A = Wide<T>;
  using Input = DepthwiseGradient<T>;
  using Input::h, Input::w, Input::x, Input::channels, Input::gradient, Input::grad, Input::y,
      Input::factor;
  // The widest strips that spill no register.
  static constexpr int kCells = S == 1 ? (K == 7 ? 4 : 7) : K == 3 ? 4 : 2, kResident = 2;
  static constexpr int kSums = K * K + 2, kRows = 1;
  // An input pixel reaches kOpen outputs each way, so a strip reads kSpan of them across.
  static constexpr int kOpen = ceil_div(K, S), kSpan = kCells + kOpen - 1;

  explicit UnwindStrip(const Call& call)
      : Input(call), strips(call.shape("x"), h.before / S, h.cells(), w.before / S, w.cells()) {}

  template <int V>
  struct Constants : Input::template Constants<K, V> {
    typename NormGradient<A>::template Terms<V> terms;
  };

  template <int V>
  KF_INLINE Constants<V> prepare(int channel) const {
    return {this->template constants<K, V>(channel), gradient.template terms<V>(channel)};
  }

  template <int V>
  KF_INLINE Strip read(int64_t index, int) const {
    return strips[index];
  }

  // Step t takes the input rows of cell t. recent[d] is the gradient of output row t - d.
  template <int V>
  KF_INLINE void apply(int64_t, int channel, const Constants<V>& constants, const Strip& strip,
                       Lanes<A, V>* sums) const {
    const Columns<kSpan, V> outputs(
        h.output, w.output, channels,
        {strip.image, 0, strip.bottom, strip.left - (kOpen - 1), channel});
    const Columns<kCells * S, V> inputs(
        h.input, w.input, channels,
        {strip.image, strip.top * S - h.before, strip.bottom * S - h.before,
         strip.left * S - w.before, channel});
    Lanes<Packed<T, V>, kSpan> grads = {}, ys = {};
    auto read_outputs = [&](int row) {
      outputs[row].read(grad, grads);
      if (y) outputs[row].read(y, ys);
    };
    const int first = std::max(strip.top - (kOpen - 1), 0);
    read_outputs(first);
    Lanes<Packed<T, V>, kCells * S> next[S] = {};
    KF_UNROLL
    for (int p = 0; p < S; ++p) inputs[first * S + p - h.before].read(x, next[p]);
    Lanes<A, V> recent[kOpen][kSpan] = {}, excitation = {}, of_mean = {};
    if (K < 7 && factor) {
      excitation = load<V>(factor + strip.image * channels + channel);
      of_mean = load<V>(this->shift + strip.image * channels + channel);
      KF_LANES (i, V) of_mean[i] *= this->pixel_share;
    }
    KF_UNROLL_BY(1)
    for (int t = first; t < strip.bottom; ++t) {
      // `upstream` gives the gradient of norm(y) for a pixel.
      auto take_outputs = [&](const auto& upstream) {
        KF_UNROLL
        for (int j = 0; j < kSpan; ++j) {
          KF_UNROLL
          for (int d = kOpen - 1; d > 0; --d) recent[d][j] = recent[d - 1][j];
          const auto g =
              gradient.template operator()<true>(constants.terms, unpack(ys[j]), upstream(j));
          const bool exists = outputs[t].has(j);
          KF_LANES (i, V) recent[0][j][i] = exists ? g[i] : 0;
        }
      };
      if (K < 7 && factor) {
        auto z = normalize(ys, constants.terms.affine);
        const auto slopes = this->later.evaluate(z);
        take_outputs([&](int j) {
          auto g = unpack(grads[j]);
          KF_LANES (i, V) g[i] = Input::excited(g[i], excitation[i], of_mean[i], slopes[j * V + i]);
          return g;
        });
      } else {
        take_outputs([&](int j) { return unpack(grads[j]); });
      }
      read_outputs(t + 1);
      KF_UNROLL
      for (int p = 0; p < S; ++p) {
        const int row = t * S + p - h.before;
        const auto pixels = next[p];
        inputs[row + S].read(x, next[p]);
        if (inputs[row].present) unwind_row(p, pixels, inputs[row], recent, constants, sums);
      }
    }
  }

  // `p` is the row's place in its cell.
  template <int N, int V>
  KF_INLINE void unwind_row(int p, const Lanes<Packed<T, V>, N>& pixels, const Line<N, V>& line,
                            const Lanes<A, V> (&recent)[kOpen][kSpan],
                            const Constants<V>& constants, Lanes<A, V>* sums) const {
    auto input = normalize(pixels, constants.affine);
    const auto slopes = this->activate(input, line);
    // In 32 bits, one running sum down a whole strip would round more than its terms do.
    Lanes<A, V> row_sums[2] = {};
    Lanes<A, V>* norm_sums = sizeof(T) == 2 ? sums + K * K : row_sums;
    T* to = line.start(this->grad_z);
    KF_UNROLL
    for (int j = 0; j < N; ++j, line.advance(to)) {
      Lanes<A, V> g = {};
      KF_UNROLL
      for (int d = 0; d < kOpen; ++d) {
        KF_UNROLL
        for (int e = 0; e < kOpen; ++e) {
          const int down = d * S + p, across = e * S + j % S, tap = down * K + across;
          if (down >= K || across >= K) continue;
          const auto& from = recent[d][j / S + kOpen - 1 - e];
          KF_LANES (i, V) {
            g[i] = std::fma(from[i], constants.weights[tap][i], g[i]);
            sums[tap][i] = std::fma(from[i], input[j * V + i], sums[tap][i]);
          }
        }
      }
      const auto pixel = unpack(pixels[j]);
      const bool exists = line.has(j);
      KF_LANES (i, V) {
        const A slope = slopes[j * V + i];
        g[i] = exists & (slope != 0) ? g[i] * slope : 0;
        norm_sums[0][i] += g[i];
        norm_sums[1][i] = std::fma(g[i], pixel[i] - constants.affine.center[i], norm_sums[1][i]);
      }
      const auto rounded = pack<T>(g);
      if (exists) put(to, rounded);
    }
    if constexpr (sizeof(T) > 2) {
      KF_LANES (i, V) sums[K * K][i] += row_sums[0][i], sums[K * K + 1][i] += row_sums[1][i];
    }
  }

  Strips<kCells> strips;
};

template <class T, int K, int S>
auto by_any_cores(const Call& call, Device& device, const UnwindStrip<T, K, S>& strips) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 2 && K < 7) {
    const DepthwiseBackward<T, K, S, true, true> both(call);
    if (const auto partials = on_tensor_cores(call, device, strips, both)) return *partials;
  } else if constexpr (sizeof(T) == 2) {
    const DepthwiseBackward<T, K, S, true, false> data(call);
    const DepthwiseBackward<T, K, S, false, true> weight(call);
    if (const auto partials = on_tensor_cores(call, device, strips, data, weight)) return *partials;
  }
#endif
  constexpr int kGpuLanes = K == 7 || (K == 5 && S == 1) ? 1 : 2;
  return for_strips<T, kGpuLanes>(call, device, strips);
}

template <class A>
struct FinishGradients {
  KF_INLINE void operator()(int64_t at, const Lanes<double, 1>& total) const {
    const int64_t beta = at - weights, gamma = beta - channels;
    if (beta < 0) {
      grad_weight[at] = total[0];
    } else if (gamma < 0) {
      grad_beta[beta] = total[0];
    } else {
      grad_gamma[gamma] = norm ? total[0] * norm[kInvStd * channels + gamma] : 0;
    }
  }

  const A* norm;
  A *grad_weight, *grad_beta, *grad_gamma;
  int64_t weights, channels;
};

// `y` is the convolution's output, which only a batch norm with sums and a `factor` need.
struct DepthwiseGrad {
  static Kernel declare() {
    return {"DepthwiseGrad",
            {{"grad"},
             optional("y"),
             optional("norm", Role::kWide),
             optional("grad_beta", Role::kWide),
             optional("grad_gamma", Role::kWide),
             {"x"},
             {"weight", Role::kWide},
             optional("x_norm", Role::kWide),
             optional("factor", Role::kWide),
             optional("shift", Role::kWide)},
            {{"grad_z"},
             {"grad_weight", Role::kWide},
             {"x_grad_beta", Role::kWide},
             {"x_grad_gamma", Role::kWide}},
            with_window({"activation", "slope", "ceiling", "passes_zero", "y_activation", "y_slope",
                         "y_ceiling", "y_passes_zero"})};
  }

  static void infer(Call& call) {
    const Shape shape = depthwise_shape(call);
    require(call.has("y") == (call.has("grad_beta") || call.has("factor")) &&
                call.has("y") <= call.has("norm"),
            "`y` comes with the sums or with `factor`, and needs `norm`");
    require(call.has("factor") == call.has("shift"), "`factor` and `shift` come together");
    require(!call.has("factor") || call.integer("size_h") < 7, "A 7x7 window takes no `factor`");
    for (const char* name : {"factor", "shift"}) call.expect(name, {shape[0], shape[3]});
    call.expect("grad", shape);
    call.expect("y", shape);
    NormGradient<float>::expect(call, shape[3]);
    call.produce("grad_z", call.shape("x"));
    call.produce("grad_weight", call.shape("weight"));
    call.produce("x_grad_beta", {shape[3]});
    call.produce("x_grad_gamma", {shape[3]});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    for_window(call, [&](auto size, auto stride) {
      backward<T, decltype(size)::value, decltype(stride)::value>(call, device);
    });
  }

  template <class T, int K, int S>
  static void backward(const Call& call, Device& device) {
    using A = Wide<T>;
    const UnwindStrip<T, K, S> functor(call);
    auto partials = by_any_cores(call, device, functor);
    partials.channels *= functor.kSums;  // each sum is finished by itself
    device.finish<1>(partials,
                     FinishGradients<A>{functor.x_norm, call.data<A>("grad_weight"),
                                        call.data<A>("x_grad_beta"), call.data<A>("x_grad_gamma"),
                                        int64_t{K * K} * functor.channels, functor.channels});
  }
};

const Register<DepthwiseGrad> depthwise_grad;

}  // namespace
}  // namespace kf
