// ConvFprop, then Normalize as its epilogue, for coefficients that are known beforehand. As
// Activate does, it can write a slice and give the `moments` of that.
#include "kernels/convolution/convolve.h"
#include "kernels/norm/activate.h"

namespace kf {
namespace {

struct ConvFpropNormalize {
  static Kernel declare() {
    return {"ConvFpropNormalize",
            {{"x"},
             {"weight", Role::kWide},
             optional("x_norm", Role::kWide),
             optional("norm", Role::kWide),
             optional("x2"),
             optional("norm2", Role::kWide),
             optional("into")},
            {update_of("out", "into"), {"moments", Role::kWide}},
            with_slides(Activating<float>::with({"activation", "slope", "ceiling", "passes_zero",
                                                 "into_start", "width", "want_moments"}))};
  }

  static void infer(Call& call) {
    const Convolution convolution(call);
    const Shape& shape = convolution.output_shape;
    expect_norm(call, "x_norm", convolution.input_shape.back());
    expect_norm(call, "norm", shape.back());
    expect_shortcut(call, shape);
    produce_slice(call, shape);
    expect_matrix(call, "out");
    require(call.integer("into_start") % 8 == 0,
            "`into_start` must be a multiple of 8. Received: ", call.integer("into_start"));
    if (call.integer("want_moments")) call.produce("moments", {kNormRows, shape.back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    call.has("moments") ? run_with<T, true>(call, device) : run_with<T, false>(call, device);
  }

  template <class T, bool kMeasures>
  static void run_with(const Call& call, Device& device) {
    using Step = AddAndActivate<T, true, QuickActivation<float>>;
    const Walk walk = Walk::of(Convolution(call));
    const Slice<T> out(call, "into", "out");
    const Storing<T, Step, kMeasures> epilogue = {{call, walk.widths.columns}, out.data, out.pitch};
    keep_the_rest<T>(call, device, "out");
    const auto partials = convolve<T>(call, device, walk, Activating<T>(call), epilogue);
    const NormWriter<float> write(call.data<float>("moments"), walk.widths.columns);
    if (kMeasures) write_statistics(call, device, partials, write);
  }
};

const Register<ConvFpropNormalize, 4> conv_fprop_normalize;

}  // namespace
}  // namespace kf
