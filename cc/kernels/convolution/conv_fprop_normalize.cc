// ConvFprop, then Normalize as its epilogue, for coefficients that are known beforehand.
#include "kernels/convolution/convolve.h"
#include "kernels/norm/activate.h"

namespace kf {
namespace {

struct ConvFpropNormalize {
  static Kernel declare() {
    return {
        "ConvFpropNormalize",
        {{"x"},
         {"weight", Role::kWide},
         optional("x_norm", Role::kWide),
         {"norm", Role::kWide},
         optional("x2"),
         optional("norm2", Role::kWide)},
        {{"out"}},
        with_slides(Activating<float>::with({"activation", "slope", "ceiling", "passes_zero"}))};
  }

  static void infer(Call& call) {
    const Convolution convolution(call, "x");
    expect_norm(call, "x_norm", convolution.channels);
    expect_norm(call, "norm", convolution.filters);
    expect_shortcut(call, convolution.output_shape);
    call.produce("out", convolution.output_shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if constexpr (kHasMatrixKernels<T>) {
      convolve<T>(call, device, Walk::forward(Convolution(call, "x")), Activating<T>(call),
                  AddAndActivate<T, true, QuickActivation<float>>(call));
    }
  }
};

const Register<ConvFpropNormalize> conv_fprop_normalize;

}  // namespace
}  // namespace kf
