// Registers every kernel as a TensorFlow op when the library loads.
#include "tensorflow/binding.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"
#include "xla/ffi/api/ffi.h"
#include "xla/handlers.h"
#include "xla/stream_executor/stream.h"

extern "C" const XLA_FFI_Api* XLA_FFI_GetApi();

namespace kf {
namespace {

namespace tf = tensorflow;

absl::Status infer_shapes(const Kernel& kernel, tf::shape_inference::InferenceContext* context) {
  return guarded(kernel, [&] {
    for (int i = 0; i < context->num_outputs(); ++i)
      context->set_output(i, context->UnknownShape());
    Call call(kernel);
    read_node(*context, call);
    int given = 0;
    for (Tensor& input : call.inputs) {
      if (!input.present) continue;
      const auto shape = context->input(given++);
      if (!context->RankKnown(shape)) return;
      input.shape.resize(context->Rank(shape));
      for (int i = 0; i < input.shape.rank(); ++i)
        input.shape[i] = context->Value(context->Dim(shape, i));
    }
    call.infer();
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      std::vector<tf::shape_inference::DimensionHandle> sizes;
      for (int64_t size : call.outputs[i].shape) sizes.push_back(context->MakeDim(size));
      context->set_output(i, context->MakeShape(sizes));
    }
  });
}

class DirectOp : public tf::OpKernel {
 public:
  explicit DirectOp(tf::OpKernelConstruction* context)
      : OpKernel(context),
        blank_(kernel_of(def())),
        platform_(context->device_type() == tf::DEVICE_GPU ? Platform::kCuda : Platform::kCpu) {
    OP_REQUIRES_OK(context, guarded(blank_.kernel, [&] { read_node(*context, blank_); }));
  }

  void Compute(tf::OpKernelContext* context) override {
    OP_REQUIRES_OK(context, guarded(blank_.kernel, [&] { run(context); }));
  }

 private:
  void run(tf::OpKernelContext* context) const {
    Call call = blank_;
    int given = 0;
    for (Tensor& input : call.inputs) {
      if (!input.present) continue;
      const tf::Tensor& tensor = context->input(given++);
      const auto sizes = tensor.shape().dim_sizes();
      input.shape.assign(sizes.begin(), sizes.end());
      input.data = tensor.data();
    }
    call.infer();
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      tf::TensorShape shape;
      tf::Tensor* output;
      require(context->expected_output_dtype(i) == data_type(call.outputs[i].dtype), "`",
              call.kernel.outputs[i].name, "` must be ", name_of(call.outputs[i].dtype));
      check(tf::TensorShape::BuildTensorShape(call.outputs[i].shape, &shape));
      const Operand& operand = call.kernel.outputs[i];
      if (const int updated = call.updated_input(i); updated >= 0) {
        check(context->forward_input_or_allocate_output({updated}, i, shape, &output));
      } else if (platform_ == Platform::kCpu && operand.overwrites) {
        check(context->forward_input_or_allocate_output({operand.overwrites}, operand.name, shape,
                                                        &output));
      } else {
        check(context->allocate_output(i, shape, &output));
      }
      if (call.outputs[i].present) call.outputs[i].data = output->data();
    }

    Context where{platform_};
    if (platform_ == Platform::kCuda) {
      where.stream = context->op_device_context()->stream()->platform_specific_handle().stream;
    } else {
      auto* pool = context->device()->tensorflow_cpu_worker_threads();
      where.threads = pool->num_threads;
      where.schedule = [pool](std::function<void()> task) {
        pool->workers->Schedule(std::move(task));
      };
    }
    tf::Tensor workspace;
    where.workspace_bytes = call.workspace_bytes(platform_);
    check(context->allocate_temp(tf::DT_UINT8, {int64_t(where.workspace_bytes)}, &workspace));
    where.workspace = workspace.data();
    call.run(where);
  }

  Call blank_;
  const Platform platform_;
};

// The defaults let a graph load that was saved before a kernel gained an operand or an attribute.
void register_op(const Kernel& kernel) {
  tf::register_op::OpDefBuilderWrapper op(op_name(kernel).c_str());
  op.Attr("T: {half, bfloat16, float, double}");
  for (const Operand& input : kernel.inputs) {
    const std::string name = input.name, length = input.optional ? "has_" + name + " * " : "";
    if (input.optional) op.Attr("has_" + name + ": int >= 0 = 0");
    op.Input(name + ": " + length + type_of(kernel, input.role));
  }
  if (type_of(kernel, Role::kWide) == "Twide") op.Attr("Twide: {float, double} = DT_FLOAT");
  for (const Operand& output : kernel.outputs)
    op.Output(output.name + (": " + type_of(kernel, output.role)));
  for (const char* name : kernel.attributes) op.Attr(std::string(name) + ": int = 0");
  op.SetShapeFn([&kernel](auto* context) { return infer_shapes(kernel, context); });
  op();
}

// REGISTER_XLA_OP fails once XLA has run. A kernel for the JIT device works in either order.
void register_kernels(const Kernel& kernel, Platform platform) {
  const bool cuda = platform == Platform::kCuda;
  auto add = [&](const char* device, tf::OpKernel* (*make)(tf::OpKernelConstruction*)) {
    const auto* definition = tf::KernelDefBuilder(op_name(kernel).c_str()).Device(device).Build();
    tf::kernel_factory::OpKernelRegistrar(definition, op_name(kernel), make);
  };
  add(cuda ? "GPU" : "CPU",
      [](tf::OpKernelConstruction* c) -> tf::OpKernel* { return new DirectOp(c); });
  add(cuda ? "XLA_GPU_JIT" : "XLA_CPU_JIT", make_xla_op);
}

// Returns XLA's reason if it refuses the handler, and otherwise nothing.
std::string register_handler(const Kernel& kernel, Platform platform) {
  const XLA_FFI_Api* api = XLA_FFI_GetApi();
  XLA_FFI_Error* error = xla::ffi::Ffi::RegisterStaticHandler(
      api, ffi_target(kernel), platform == Platform::kCuda ? "CUDA" : "Host",
      ffi_handler(platform));
  if (!error) return {};
  std::string reason = xla::ffi::internal::GetErrorMessage(api, error);
  xla::ffi::internal::DestroyError(api, error);
  return reason;
}

// An op that XLA could not run must not exist, so the handlers go first.
const std::string refusal = []() -> std::string {
  constexpr Platform kPlatforms[] = {Platform::kCpu, Platform::kCuda};
  for (const auto& [name, kernel] : kernels()) {
    for (Platform platform : kPlatforms) {
      if (!kernel.runs_on(platform)) continue;
      if (auto reason = register_handler(kernel, platform); !reason.empty()) return reason;
    }
  }
  for (const auto& [name, kernel] : kernels()) {
    register_op(kernel);
    for (Platform platform : kPlatforms) {
      if (kernel.runs_on(platform)) register_kernels(kernel, platform);
    }
  }
  return {};
}();

}  // namespace

// Why nothing was registered, or an empty text. A library cannot fail while it loads, so the loader
// asks afterwards.
extern "C" __attribute__((visibility("default"))) const char* keras_fused_refusal() {
  return refusal.c_str();
}

absl::Status guarded(const Kernel& kernel, const std::function<void()>& body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const StatusError& error) {
    return error.status;
  } catch (const std::invalid_argument& error) {
    return absl::InvalidArgumentError(op_name(kernel) + ": " + error.what());
  } catch (const std::exception& error) {
    return absl::InternalError(op_name(kernel) + ": " + error.what());
  }
}

}  // namespace kf
