// Batch norm's table for x, or for the 1x1 convolution x @ weight, which is then an output too.
#include "kernels/matrix/product.h"

namespace kf {
namespace {

// Sums x - shift and its square. The shift is the mean of a few rows, so the variance survives a
// mean that dwarfs the spread.
template <class T>
struct Measure {
  using A = Wide<T>;
  static constexpr int kSums = 2, kRows = 8, kSamples = 8;
  static constexpr bool kRescales = false;

  template <int V>
  KF_INLINE Lanes<A, V> prepare(int channel) const {
    Lanes<A, V> shift = load<V>(samples + channel), drift = {};
    if (spacing == 0) return shift;
    KF_UNROLL
    for (int n = 1; n < kSamples; ++n) {
      const auto sample = load<V>(samples + n * spacing + channel);
      KF_LANES (i, V) drift[i] += sample[i] - shift[i];
    }
    KF_LANES (i, V) shift[i] += drift[i] / kSamples;
    return shift;
  }

  KF_INLINE void hint(int64_t, int) const {}

  template <int V>
  KF_INLINE bool read(int64_t, int) const {
    return true;
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int channel, const Lanes<A, V>& shift, bool, Lanes<A, V> value,
                       Lanes<A, V>* sums) const {
    if (out) {
      // The statistics are those of the values as stored.
      const auto rounded = pack<T>(value);
      put(out + row * channels + channel, rounded);
      value = unpack(rounded);
    }
    KF_LANES (i, V) {
      const A deviation = value[i] - shift[i];
      sums[0][i] += deviation;
      sums[1][i] = std::fma(deviation, deviation, sums[1][i]);
    }
  }

  const T* samples;
  int64_t spacing;
  T* out;
  int channels;
};

template <class T>
struct FinishStatistics {
  KF_INLINE void operator()(int channel, const Lanes<double, 2>& totals) const {
    if (rows == 0) return write(channel, 0, 0);
    const double drift = totals[0] / rows, shift = measure.template prepare<1>(channel)[0];
    write(channel, shift + drift, totals[1] / rows - drift * drift);
  }

  Measure<T> measure;
  NormWriter<Wide<T>> write;
  int64_t rows;
};

struct Statistics {
  static Kernel declare() {
    return {"Statistics",
            {{"x"}, optional("weight", Role::kWide), {"gamma", Role::kWide}, {"beta", Role::kWide}},
            {{"out"}, {"norm", Role::kWide}},
            with_tiling({"epsilon"})};
  }

  static void infer(Call& call) {
    if (call.has("weight")) call.produce("out", product_shape(call, "x", "weight", false));
    NormWriter<float>::infer(call, call.shape_with_channels(call.has("out") ? "out" : "x").back());
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const NormWriter<Wide<T>> write(call);
    const int64_t rows = call.shape("x").rows();
    const int channels = write.channels;
    if (!call.has("weight")) {
      const T* x = call.data<T>("x");
      const Measure<T> measure = {x, rows / Measure<T>::kSamples * channels, nullptr, channels};
      const FromTensor<T, Measure<T>> stage = {x, channels, measure};
      device.finish<2>(device.for_channels<T>(rows, channels, call.aligned(), stage),
                       FinishStatistics<T>{measure, write, rows});
    } else if constexpr (kHasMatrixKernels<T>) {
      T* sample = device.take<T>(channels);
      const Factors<T> factors = {
          factor<T>(call, "x", "weight"), {}, rows, channels, false, sample};
      const Measure<T> measure = {sample, 0, call.data<T>("out"), channels};
      device.finish<2>(multiply(call, device, pack_weights(call, device, factors), measure),
                       FinishStatistics<T>{measure, write, rows});
    }
  }
};

const Register<Statistics> statistics;

}  // namespace
}  // namespace kf
