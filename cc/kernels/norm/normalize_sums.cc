// The epilogue of sums.h, on a tensor or as a 1x1 convolution's input gradient is computed.
#include "kernels/matrix/product.h"
#include "kernels/norm/sums.h"

namespace kf {
namespace {

struct NormalizeSums {
  static Kernel declare() {
    return {"NormalizeSums", GradientSource::with(kSumsInputs), kSumsOutputs,
            with_tiling(kSumsAttributes)};
  }

  static void infer(Call& call) {
    call.expect("x", GradientSource::shape(call));
    require(!call.has("weight") || !(call.integer("activation") || call.integer("want_activated")),
            "A product's epilogue takes only a rectifier, and does not write `activated`");
    infer_sums(call);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    joins(call) ? run_with<T, true>(call, device) : run_with<T, false>(call, device);
  }

  template <class T, bool kJoins>
  static void run_with(const Call& call, Device& device) {
    const Shape& shape = call.shape("x");
    const FinishSums<Wide<T>> finish(call);
    if (!call.has("weight")) {
      using Epilogue = GateAndSum<T, kJoins, Activation<Wide<T>>>;
      const FromTensor<T, Epilogue> stage = {call.data<T>("grad"), finish.channels, Epilogue(call)};
      device.finish<Epilogue::kSums>(
          device.for_channels<T>(shape.rows(), shape.back(), call.aligned(), stage), finish);
    } else if constexpr (kHasMatrixKernels<T>) {
      using Epilogue = GateAndSum<T, kJoins, Rectifier<float>>;
      const auto product = GradientSource::product<T>(call, device);
      device.finish<Epilogue::kSums>(multiply(call, device, product, Epilogue(call)), finish);
    }
  }
};

const Register<NormalizeSums> normalize_sums;

}  // namespace
}  // namespace kf
