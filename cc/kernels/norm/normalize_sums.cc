// The epilogue of sums.h, on a tensor or as a 1x1 convolution's input gradient is computed.
//
// A prologue is that of the GEMM's `second` term, for a caller that kept only x.
#include "kernels/matrix/gemm.h"
#include "kernels/norm/sums.h"

namespace kf {
namespace {

struct NormalizeSums {
  static Kernel declare() {
    return Prologue<float>::added_to({"NormalizeSums", GradientSource::with(kSumsInputs),
                                      kSumsOutputs, with_tiling(kSumsAttributes)});
  }

  static void infer(Call& call) {
    call.expect("x", GradientSource::shape(call));
    const bool is_smooth = call.integer("activation") || call.integer("want_activated");
    require(!(call.has("weight") && is_smooth && joins(call)),
            "With a shortcut or an addend, a GEMM's epilogue takes only a rectifier, and does ",
            "not write `activated`");
    if (call.has("x_norm")) {
      require(call.has("second") && !is_smooth && !joins(call),
              "A prologue needs `second`, and an epilogue with a rectifier and nothing more");
      call.expect("second", call.shape("x").with_width(Prologue<float>::infer(call)));
    }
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
      using Epilogue = GradientSums<T, kJoins, Activation<Wide<T>>>;
      const FromTensor<T, Epilogue> functor = {call.data<T>("grad"), finish.channels,
                                               Epilogue(call)};
      device.finish<Epilogue::kSums>(
          device.for_channels<T>(shape.rows(), shape.back(), call.aligned(), functor), finish);
    } else if constexpr (kHasMatrixKernels<T>) {
      auto multiply = [&](const auto& epilogue) {
        return GradientSource::multiply<T>(call, device, epilogue);
      };
      const GradientSums<T, kJoins, Rectifier<float>> rectifying(call);
      if constexpr (kJoins) {
        device.finish<3>(multiply(rectifying), finish);
      } else if (call.integer("activation") || call.has("activated")) {
        const GradientSums<T, false, QuickActivation<float>> epilogue(call);
        device.finish<2>(multiply(epilogue), finish);
      } else {
        device.finish<2>(with_any_prologue<T>(call, rectifying, multiply), finish);
      }
    }
  }
};

const Register<NormalizeSums> normalize_sums;

}  // namespace
}  // namespace kf
