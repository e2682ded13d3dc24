// The gradient of ConvFprop's `weight`, of which only the shape is read. It activates x again.
#include "kernels/convolution/wgrad.h"

namespace kf {
namespace {

struct ConvWgrad {
  static Kernel declare() {
    return {"ConvWgrad",
            {{"x"}, {"grad"}, {"weight", Role::kWide}, optional("x_norm", Role::kWide)},
            {{"grad_weight", Role::kWide}},
            with_slides(Activating<float>::with({}))};
  }

  static void infer(Call& call) {
    const Convolution convolution(call);
    require(call.dtype() <= DType::kBFloat16,
            "`x` must have 16 bits. Received: ", name_of(call.dtype()));
    require(!convolution.transposed, "For a transposed convolution, swap `x` and `grad`");
    require(convolution.filters / convolution.groups % 2 == 0,
            "Each group needs an even number of filters. Received: shape ", call.shape("weight"));
    expect_norm(call, "x_norm", convolution.channels);
    call.expect("grad", convolution.output_shape);
    call.produce("grad_weight", call.shape("weight"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    float* grad_weight = call.data<float>("grad_weight");
    auto write = KF_LAMBDA(int64_t at, const Lanes<double, 1>& total) {
      grad_weight[at] = total[0];
    };
    const Walk walk = Walk::of(Convolution(call));
    device.finish<1>(conv_wgrad<T>(call, device, walk, Activating<T>(call)), write);
  }
};

const Register<ConvWgrad, 2> conv_wgrad_op;

}  // namespace
}  // namespace kf
