// RectifierGrad, as the epilogue of a convolution's data gradient. `x` gives only the gradient's
// shape.
#include "kernels/convolution/convolve.h"
#include "kernels/gemm/rectifier_grad.h"

namespace kf {
namespace {

struct ConvDgrad {
  static Kernel declare() {
    return {"ConvDgrad",
            Denormalizing<float>::with({{"x"}, optional("addend"), optional("mask", Role::kByte)}),
            {{"grad_z"}, {"grad_y"}},
            with_slides({"slope", "ceiling", "passes_zero", "halved"})};
  }

  static void infer(Call& call) {
    const Convolution convolution(call);
    Denormalizing<float>::infer(call, convolution);
    AddAndMask<float>::infer(call, convolution.input_shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    convolve<T>(call, device, Walk::of(Convolution(call), /*is_gradient=*/true),
                Denormalizing<T>(call), AddAndMask<T>(call));
  }
};

const Register<ConvDgrad, 4> conv_dgrad;

}  // namespace
}  // namespace kf
