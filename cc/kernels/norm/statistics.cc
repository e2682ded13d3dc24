// Batch norm's table for x, or for the 1x1 convolution x @ weight, which is then an output too.
// With `x_norm`, the convolution takes x through it and a rectifier first. x may be a slice.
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
            with_tiling({"epsilon", "slope", "ceiling", "x_start", "x_width"})};
  }

  static void infer(Call& call) {
    require(call.has("weight") || !call.has("x_norm"), "`x_norm` needs `weight`");
    if (!call.has("weight")) return NormWriter<float>::infer(call, width_of_x(call));
    call.produce("out", product_shape(call, "x", "weight", false, Prologue<float>::infer(call)));
    NormWriter<float>::infer(call, call.shape("out").back());
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const NormWriter<Wide<T>> write(call);
    const int64_t rows = call.shape("x").rows();
    const int channels = write.channels;
    const Slice<T> x(call, "x");
    if (!call.has("weight")) {
      const Measure<T> measure = {x.data, rows / Measure<T>::kSamples * x.pitch, nullptr, channels};
      const FromTensor<T, Measure<T>> stage = {x.data, x.pitch, measure};
      const bool aligned = x.pitch == channels ? call.aligned() : slices_are_aligned<T>(call);
      device.finish<2>(device.for_channels<T>(rows, channels, aligned, stage),
                       FinishStatistics<T>{measure, write, rows});
    } else if constexpr (kHasMatrixKernels<T>) {
      T* sample = device.take<T>(channels);
      const Factor<T> input = {x.data, call.data<float>("weight"), int(width_of_x(call)), x.pitch};
      const Factors<T> factors = {input, {}, rows, channels, false, sample};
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
        const int64_t start = device.planning() ? 0 : factors.rows / 2 * factors.first.pitch;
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
