// A depthwise convolution of activation(x_norm(x)), and with `gamma` batch norm's coefficients for
// it.
#include "kernels/depthwise/depthwise.h"

#include "kernels/norm/measure.h"

#ifdef __CUDACC__
#include "kernels/depthwise/forward.cuh"
#endif

namespace kf {
namespace {

template <class T, int K, int S>
struct ConvolveStrip : DepthwiseInput<T> {
  using A = Wide<T>;
  using Input = DepthwiseInput<T>;
  using Input::h, Input::w, Input::x, Input::channels;
  // Seven divides the usual image widths. Both numbers are the most that spill no register.
  static constexpr int kCells = (K == 3 && S == 2) || (K == 7 && S == 1) ? 4 : 7,
                       kResident = K == 3 ? 4 : 2;
  static constexpr int kSums = 2, kRows = 1;
  // The input pixels across a strip, and how many output rows an input row can reach.
  static constexpr int kSpan = (kCells - 1) * S + K, kOpen = ceil_div(K, S);

  ConvolveStrip(const Call& call, const Measure<T>& measure)
      : Input(call), strips(call.shape("x"), 0, h.output, 0, w.output), measure(measure) {}

  template <int V>
  struct Constants : Input::template Constants<K, V> {
    Lanes<A, V> shift;
  };

  template <int V>
  KF_INLINE Constants<V> prepare(int channel) const {
    return {this->template constants<K, V>(channel), measure.template prepare<V>(channel)};
  }

  template <int V>
  KF_INLINE Strip read(int64_t index, int) const {
    return strips[index];
  }

  // Step t takes the input rows of cell t. open[d] is output row t - d, as far as it is summed.
  template <int V>
  KF_INLINE void apply(int64_t, int channel, const Constants<V>& constants, const Strip& strip,
                       Lanes<A, V>* sums) const {
    const Columns<kSpan, V> inputs(h.input, w.input, channels,
                                   {strip.image, 0, (strip.bottom - 1) * S + K - h.before,
                                    strip.left * S - w.before, channel});
    const Columns<kCells, V> outputs(h.output, w.output, channels,
                                     {strip.image, strip.top, strip.bottom, strip.left, channel});
    const int first = std::max(strip.top, h.before / S);
    Lanes<Packed<T, V>, kSpan> pixels[S] = {};
    KF_UNROLL
    for (int p = 0; p < S; ++p) inputs[first * S + p - h.before].read(x, pixels[p]);
    Lanes<A, V> open[kOpen][kCells] = {};
    KF_UNROLL_BY(1)
    for (int t = first; t < strip.bottom + kOpen - 1; ++t) {
      KF_UNROLL
      for (int p = 0; p < S; ++p) {
        const int row = t * S + p - h.before;
        auto input = normalize(pixels[p], constants.affine);
        inputs[row + S].read(x, pixels[p]);
        this->activate(input, inputs[row]);
        KF_UNROLL
        for (int d = 0; d * S + p < K; ++d) {
          add_row(input, constants.weights + (d * S + p) * K, open[d]);
        }
      }
      const auto done = outputs[t - (kOpen - 1)];
      T* to = done.start(measure.out);
      KF_UNROLL
      for (int j = 0; j < kCells; ++j, done.advance(to)) {
        const auto rounded = pack<T>(open[kOpen - 1][j]);
        if (done.has(j)) put(to, rounded), measure.add(constants.shift, unpack(rounded), sums);
      }
      KF_UNROLL
      for (int j = 0; j < kCells; ++j) {
        KF_UNROLL
        for (int d = kOpen - 1; d > 0; --d) open[d][j] = open[d - 1][j];
        open[0][j] = {};
      }
    }
  }

  template <int V>
  KF_INLINE static void add_row(const Lanes<A, kSpan * V>& input, const Lanes<A, V>* weights,
                                Lanes<A, V>* outputs) {
    KF_UNROLL
    for (int j = 0; j < kCells; ++j) {
      auto total = outputs[j];
      KF_UNROLL
      for (int k = 0; k < K; ++k) {
        KF_LANES (i, V) total[i] = std::fma(input[(j * S + k) * V + i], weights[k][i], total[i]);
      }
      outputs[j] = total;
    }
  }

  Strips<kCells> strips;
  Measure<T> measure;
};

template <class T, int K>
struct SampleOutput : DepthwiseInput<T> {
  KF_INLINE void operator()(int64_t channel) const {
    sample[channel] = this->template middle_output<K>(channel, exists);
  }

  T* sample;
  bool exists;
};

template <class T, int K, int S>
auto by_any_cores(const Call& call, Device& device, const ConvolveStrip<T, K, S>& strips,
                  T* sample) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 2) {
    const DepthwiseForward<T, K, S> pass(call, sample);
    if (const auto partials = on_tensor_cores(call, device, strips, pass)) return *partials;
  }
#endif
  device.for_each(strips.channels,
                  SampleOutput<T, K>{strips, sample, call.shape("out").rows() > 0});
  constexpr int kGpuLanes = K == 7 && S == 2 ? 1 : 2;
  return for_strips<T, kGpuLanes>(call, device, strips);
}

struct Depthwise {
  static Kernel declare() {
    return {"Depthwise",
            {{"x"},
             {"weight", Role::kWide},
             optional("x_norm", Role::kWide),
             optional("gamma", Role::kWide),
             optional("beta", Role::kWide)},
            {{"out"}, {"norm", Role::kWide}},
            with_window({"activation", "slope", "ceiling", "passes_zero", "epsilon"})};
  }

  static void infer(Call& call) {
    const Shape shape = depthwise_shape(call);
    require(call.has("gamma") == call.has("beta"), "Give both `gamma` and `beta`, or neither");
    if (call.has("gamma")) NormWriter<float>::infer(call, shape[3]);
    call.produce("out", shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    for_window(call, [&](auto size, auto stride) {
      convolve<T, decltype(size)::value, decltype(stride)::value>(call, device);
    });
  }

  template <class T, int K, int S>
  static void convolve(const Call& call, Device& device) {
    const Shape& shape = call.shape("out");
    const int channels = shape[3];
    T* sample = device.take<T>(channels);
    const Measure<T> measure = {{}, sample, 0, call.data<T>("out"), channels};
    const auto partials = by_any_cores(call, device, ConvolveStrip<T, K, S>(call, measure), sample);
    if (!call.has("norm")) return;
    device.finish<2>(partials,
                     FinishStatistics<T>{measure, NormWriter<Wide<T>>(call), shape.rows()});
  }
};

const Register<Depthwise> depthwise;

}  // namespace
}  // namespace kf
