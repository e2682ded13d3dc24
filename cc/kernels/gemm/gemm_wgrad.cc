// x.T @ grad, the weight gradient of a 1x1 convolution, and if wanted the column sums of grad. x
// may be a slice, and may have a prologue. With `low_part`, a float32 gradient is not rounded to
// TF32.
#include "kernels/matrix/wgrad.h"

namespace kf {
namespace {

struct GemmWgrad {
  static Kernel declare() {
    return Prologue<float>::added_to({"GemmWgrad",
                                      {{"x"}, {"grad"}},
                                      {{"grad_weight", Role::kWide}, {"grad_bias", Role::kWide}},
                                      with_tiling({"low_part", "want_bias"})});
  }

  static void infer(Call& call) {
    const int64_t width = Prologue<float>::infer(call), columns = expect_matrix(call, "grad");
    call.expect("grad", call.shape("x").with_width(columns));
    call.produce("grad_weight", {width, columns});
    if (call.integer("want_bias")) call.produce("grad_bias", {columns});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& shape = call.shape("grad_weight");
    const Slice<T> x(call, "x");
    const int rows = call.shape("x").rows(), width = shape[0], columns = shape[1];
    float* grad_weight = call.data<float>("grad_weight");
    float* grad_bias = call.data<float>("grad_bias");
    Wgrad<T> wgrad = {call.data<T>("grad"), x.data, rows, columns, width, x.pitch};
    wgrad.has_sums = call.has("grad_bias");
    const int64_t size = shape.count(), end = wgrad.has_sums ? wgrad.size() : size;
    auto write = KF_LAMBDA(int64_t at, const Lanes<double, 1>& total) {
      if (at < end) (at < size ? grad_weight[at] : grad_bias[at - size]) = total[0];
    };
    auto sum = [&](const auto& problem) { return sum_wgrad<false>(call, device, problem); };
    if constexpr (sizeof(T) == 4) {
      if (call.integer("low_part"))
        return device.finish<1>(sum(WithLowPart<Wgrad<T>>{wgrad}), write);
    }
    device.finish<1>(with_any_prologue<T>(call, wgrad, sum), write);
  }
};

const Register<GemmWgrad, 4> gemm_wgrad;

}  // namespace
}  // namespace kf
