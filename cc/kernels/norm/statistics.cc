// Batch norm's table for x, or for the 1x1 convolution x @ weight, which is then an output too.
// With `x_norm`, the convolution takes x through it and a rectifier first.
#include "kernels/matrix/product.h"
#include "kernels/norm/measure.h"

namespace kf {
namespace {

struct Statistics {
  static Kernel declare() {
    return {"Statistics",
            {{"x"},
             optional("weight", Role::kWide),
             {"gamma", Role::kWide},
             {"beta", Role::kWide},
             optional("x_norm", Role::kWide)},
            {{"out"}, {"norm", Role::kWide}},
            with_tiling({"epsilon", "slope", "ceiling"})};
  }

  static void infer(Call& call) {
    if (call.has("weight")) call.produce("out", product_shape(call, "x", "weight", false));
    require(call.has("weight") || !call.has("x_norm"), "`x_norm` needs `weight`");
    Prologue<float>::infer(call);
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
      device.finish<2>(convolve(call, device, factors, measure),
                       FinishStatistics<T>{measure, write, rows});
    }
  }

  template <class T>
  static auto convolve(const Call& call, Device& device, const Factors<T>& factors,
                       const Measure<T>& measure) {
    if constexpr (sizeof(T) == 2) {
      if (call.has("x_norm")) {
        // Packing takes its sample from the middle row, which must be activated too.
        const WithPrologue<Measure<T>, T> epilogue = {measure, Prologue<T>(call)};
        Factors<T> middle = factors;
        middle.rows = std::min<int64_t>(factors.rows, 1);
        const int64_t start = device.planning() ? 0 : factors.rows / 2 * factors.first.width;
        expect_aligned(call);
        middle.first.input =
            epilogue.prologue.written(device, factors.first.input + start, middle.rows);
        Product<T> product = pack_weights(call, device, middle);
        product.factors = factors;
        return multiply(call, device, product, epilogue);
      }
    }
    return multiply(call, device, pack_weights(call, device, factors), measure);
  }
};

const Register<Statistics> statistics;

}  // namespace
}  // namespace kf
