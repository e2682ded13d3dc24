// A convolution of any window. It takes x through `x_norm` and an activation as it loads, and with
// `gamma` and `beta` it gives batch norm's coefficients for its output.
#include "kernels/convolution/convolve.h"

namespace kf {
namespace {

struct ConvFprop {
  static Kernel declare() {
    return {"ConvFprop",
            {{"x"},
             {"weight", Role::kWide},
             optional("x_norm", Role::kWide),
             optional("gamma", Role::kWide),
             optional("beta", Role::kWide)},
            {{"out"}, {"norm", Role::kWide}},
            with_slides(Activating<float>::with({"epsilon"}))};
  }

  static void infer(Call& call) {
    const Convolution convolution(call);
    expect_norm(call, "x_norm", convolution.input_shape.back());
    call.produce("out", convolution.output_shape);
    require(call.has("gamma") == call.has("beta"), "`gamma` and `beta` come together");
    if (call.has("gamma")) NormWriter<float>::infer(call, call.shape("out").back());
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const int width = call.shape("out").back();
    const Storing<T, Unchanged, true> epilogue = {{}, call.data<T>("out"), width};
    const Walk walk = Walk::of(Convolution(call));
    const auto partials = convolve<T>(call, device, walk, Activating<T>(call), epilogue);
    if (call.has("gamma")) write_statistics(call, device, partials, NormWriter<float>(call));
  }
};

const Register<ConvFprop, 4> convolve_and_measure;

}  // namespace
}  // namespace kf
