// The epilogue of rectifier_grad.h, on a tensor or as a 1x1 convolution's input gradient is
// computed.
#include "kernels/gemm/rectifier_grad.h"

#include "kernels/matrix/gemm.h"

namespace kf {
namespace {

struct RectifierGrad {
  static Kernel declare() {
    return {"RectifierGrad",
            GradientSource::with({optional("addend"), optional("mask", Role::kByte)}),
            {{"grad_z"}},
            with_tiling({"slope", "ceiling", "passes_zero", "halved"})};
  }

  static void infer(Call& call) {
    const Shape shape = GradientSource::shape(call);
    expect_matrix(call, "grad");
    require(!(call.integer("mixes") && (call.has("mask") || call.integer("halved"))),
            "A mask or a halved addend cannot mix its rows");
    AddAndMask<float>::infer(call, shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& shape = call.shape("grad_z");
    const int channels = shape.back();
    const AddAndMask<T> epilogue(call);
    if (call.has("weight")) {
      GradientSource::multiply<T>(call, device, epilogue);
    } else {
      expect_aligned(call);
      const FromTensor<T, AddAndMask<T>> functor = {call.data<T>("grad"), channels, epilogue};
      device.for_channels_by<T, kLanes<T>>(shape.rows(), channels, functor);
    }
  }
};

const Register<RectifierGrad, 4> rectifier_grad;

}  // namespace
}  // namespace kf
