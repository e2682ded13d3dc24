// The epilogue of gate.h, on a tensor or as a 1x1 convolution's input gradient is computed.
#include "kernels/convolution/gate.h"

#include "kernels/matrix/product.h"

namespace kf {
namespace {

struct Gate {
  static Kernel declare() {
    return {"Gate",
            GradientSource::with({optional("addend"), optional("mask", Role::kByte)}),
            {{"gated"}},
            with_tiling({"slope", "ceiling", "passes_zero", "halved"})};
  }

  static void infer(Call& call) {
    const Shape shape = GradientSource::shape(call);
    expect_matrix(call, "grad");
    require(!(call.integer("mixes") && (call.has("mask") || call.integer("halved"))),
            "A mask or a halved addend cannot mix its rows");
    AddAndGate<float>::infer(call, shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if constexpr (kHasMatrixKernels<T>) {
      const Shape& shape = call.shape("gated");
      const int channels = shape.back();
      const AddAndGate<T> epilogue(call);
      if (call.has("weight")) {
        GradientSource::multiply<T>(call, device, epilogue);
      } else {
        expect_aligned(call);
        const FromTensor<T, AddAndGate<T>> stage = {call.data<T>("grad"), channels, epilogue};
        device.for_channels_by<T, kLanes<T>>(shape.rows(), channels, stage);
      }
    }
  }
};

const Register<Gate> gate;

}  // namespace
}  // namespace kf
