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
    const Convolution convolution(call, "x");
    expect_norm(call, "x_norm", convolution.channels);
    call.produce("out", convolution.output_shape);
    require(call.has("gamma") == call.has("beta"), "`gamma` and `beta` come together");
    if (call.has("gamma")) NormWriter<float>::infer(call, convolution.filters);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if constexpr (kHasMatrixKernels<T>) measure<T>(call, device);
  }

  template <class T>
  static void measure(const Call& call, Device& device) {
    const Convolution convolution(call, "x");
    const Measure<T> epilogue = {nullptr, 0, call.data<T>("out"), convolution.filters};
    const auto partials =
        convolve<T>(call, device, Walk::forward(convolution), Activating<T>(call), epilogue);
    if (!call.has("gamma")) return;
    const NormWriter<float> write(call);
    const double rows = std::max<int64_t>(convolution.output_shape.rows(), 1);
    auto normalize = KF_LAMBDA(int channel, const Lanes<double, 2>& totals) {
      const double mean = totals[0] / rows;
      write(channel, mean, totals[1] / rows - mean * mean);
    };
    device.finish<2>(partials, normalize);
  }
};

const Register<ConvFprop> convolve_and_measure;

}  // namespace
}  // namespace kf
