// NormalizeSums, as the epilogue of a convolution's data gradient. With NormalizeGrad as its
// prologue, this is PaddlePaddle's fused_dconv_drelu_dbn but for the weight's gradient.
#include "kernels/convolution/convolve.h"
#include "kernels/norm/sums.h"

namespace kf {
namespace {

struct ConvDgradSums {
  static Kernel declare() {
    return {"ConvDgradSums", Denormalizing<float>::with(kSumsInputs),
            joined(kSumsOutputs, {Operand{"grad_y"}}), with_slides(kSumsAttributes)};
  }

  static void infer(Call& call) {
    const Convolution convolution(call);
    Denormalizing<float>::infer(call, convolution);
    call.expect("x", convolution.input_shape);
    infer_sums(call);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    joins(call) ? run_with<T, true>(call, device) : run_with<T, false>(call, device);
  }

  template <class T, bool kJoins>
  static void run_with(const Call& call, Device& device) {
    using Epilogue = GradientSums<T, kJoins, QuickActivation<float>>;
    const Walk walk = Walk::of(Convolution(call), /*is_gradient=*/true);
    device.finish<Epilogue::kSums>(
        convolve<T>(call, device, walk, Denormalizing<T>(call), Epilogue(call)),
        FinishSums<float>(call));
  }
};

const Register<ConvDgradSums, 4> conv_dgrad_sums;

}  // namespace
}  // namespace kf
