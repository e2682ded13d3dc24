// Gate, as the epilogue of a convolution's data gradient. `x` gives only the gradient's shape.
#include "kernels/convolution/gate.h"
#include "kernels/window/convolve.h"

namespace kf {
namespace {

struct ConvolveGate {
  static Kernel declare() {
    return {"ConvolveGate",
            Denormalizing<float>::with({{"x"}, optional("addend"), optional("mask", Role::kByte)}),
            {{"gated"}, {"grad_y"}},
            with_slides({"slope", "ceiling", "passes_zero", "halved"})};
  }

  static void infer(Call& call) {
    Denormalizing<float>::infer(call, Convolution(call, "x"));
    AddAndGate<float>::infer(call, call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if constexpr (kHasMatrixKernels<T>) {
      convolve<T>(call, device, Walk::backward(Convolution(call, "x")), Denormalizing<T>(call),
                  AddAndGate<T>(call));
    }
  }
};

const Register<ConvolveGate> convolve_gate;

}  // namespace
}  // namespace kf
