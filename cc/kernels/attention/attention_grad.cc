// The gradients of Attention. With P the weights, dP = grad @ value.T and D the row sums of
// grad * out, the scores' gradient is dS = P * (dP - D).
#ifdef __CUDACC__
#include "kernels/attention/backward.cuh"
#else
#include "kernels/attention/cpu_passes.h"
#endif

namespace kf {
namespace {

Kernel declare_gradient(const char* name, std::vector<Operand> outputs) {
  return declare_attention(name, {{"grad"}, {"out"}, {"statistics", Role::kWide}}, outputs);
}

AttentionSizes infer_gradient(const Call& call) {
  const AttentionSizes sizes = infer_attention(call);
  for (const char* name : {"grad", "out"}) call.expect(name, sizes.output());
  call.expect("statistics", sizes.statistics());
  return sizes;
}

struct AttentionGrad {
  static Kernel declare() {
    return declare_gradient("AttentionGrad", {{"grad_query"}, {"grad_key"}, {"grad_value"}});
  }

  static void infer(Call& call) {
    infer_gradient(call);
    for (const std::string name : {"query", "key", "value"}) {
      if (call.has(name)) call.produce("grad_" + name, call.shape(name));
    }
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Gradients<T> grads = {heads_of<const T>(call, "grad"), Projections<T>(call, "grad_")};
    differentiate(call, device, Problem<T>(call), grads);
  }
};

// This is a kernel of its own, so that the compiler can prune it where the bias is only a mask.
// `grad_bias` is dS, which the caller sums to the bias's shape. If all samples share the bias, it
// has only as many of them as keep the GPU busy, and each is a sum over several.
struct AttentionBiasGrad {
  static constexpr int64_t kEnoughScores = 1 << 23;

  static Kernel declare() {
    return declare_gradient("AttentionBiasGrad", {{"grad_bias", Role::kWide}});
  }

  static void infer(Call& call) {
    Shape shape = infer_gradient(call).scores();
    require(call.has("bias"), "`bias` is required");
    const int64_t each = shape.count(1, 4), samples = call.shape("bias")[0];
    if (samples == kUnknown || (samples == 1 && each == kUnknown)) shape[0] = kUnknown;
    if (samples == 1 && each > 0) shape[0] = std::min(shape[0], ceil_div(kEnoughScores, each));
    call.produce("grad_bias", shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& shape = call.shape("grad_bias");
    Wide<T>* to_bias = call.data<Wide<T>>("grad_bias");
    if (shape.count() == 0) return;
    device.for_each(shape.count(), KF_LAMBDA(int64_t i) { to_bias[i] = 0; });
    const Gradients<T> grads = {heads_of<const T>(call, "grad"), {}, to_bias, int(shape[0])};
    differentiate(call, device, Problem<T>(call), grads);
  }
};

const Register<AttentionGrad> attention_grad;
const Register<AttentionBiasGrad> attention_bias_grad;

}  // namespace
}  // namespace kf
