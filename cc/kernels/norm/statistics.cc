// Batch norm's coefficients for x, or for the 1x1 convolution x @ weight, which is then an output
// too. That may have a prologue, and x may be a slice.
#include "kernels/matrix/gemm.h"
#include "kernels/norm/measure.h"

namespace kf {
namespace {

struct Statistics {
  static Kernel declare() {
    return Prologue<float>::added_to(
        {"Statistics",
         {{"x"}, optional("weight", Role::kWide), {"gamma", Role::kWide}, {"beta", Role::kWide}},
         {{"out"}, {"norm", Role::kWide}},
         with_tiling({"epsilon"})});
  }

  static void infer(Call& call) {
    require(call.has("weight") || !call.has("x_norm"), "`x_norm` needs `weight`");
    if (!call.has("weight"))
      return NormWriter<float>::infer(call, call.shape_with_channels("x").back());
    call.produce("out", gemm_shape(call, "x", "weight", false, Prologue<float>::infer(call)));
    NormWriter<float>::infer(call, call.shape("out").back());
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const NormWriter<Wide<T>> write(call);
    const int64_t rows = call.shape("x").rows();
    const int channels = write.channels;
    if (!call.has("weight")) {
      const T* x = call.data<T>("x");
      const Measure<T> measure = {{}, x, rows / Measure<T>::kSamples * channels, nullptr, channels};
      const FromTensor<T, Measure<T>> functor = {x, channels, measure};
      device.finish<2>(device.for_channels<T>(rows, channels, call.aligned(), functor),
                       FinishStatistics<T>{measure, write, rows});
    } else if constexpr (kHasMatrixKernels<T>) {
      T* sample = device.take<T>(channels);
      const Factors<T> factors = {first_factor<T>(call), {}, rows, channels, false, sample};
      const Measure<T> measure = {{}, sample, 0, call.data<T>("out"), channels};
      device.finish<2>(multiply_with_any_prologue(call, device, factors, measure),
                       FinishStatistics<T>{measure, write, rows});
    }
  }
};

const Register<Statistics> statistics;

}  // namespace
}  // namespace kf
