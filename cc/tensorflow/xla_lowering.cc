// Lowers every op to a custom call of the FFI handler, so that it runs inside XLA.
#include "tensorflow/binding.h"
#include "tensorflow/compiler/tf2xla/type_util.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "xla/handlers.h"
#include "xla/hlo/builder/xla_builder.h"

namespace kf {
namespace {

namespace tf = tensorflow;

xla::Shape row_major(DType dtype, const Shape& shape) {
  xla::PrimitiveType type;
  check(tf::DataTypeToPrimitiveType(data_type(dtype), &type));
  return xla::ShapeUtil::MakeShapeWithDescendingLayout(type, shape);
}

std::string backend_config(const Call& call) {
  int64_t present = 0;
  for (size_t i = 0; i < call.inputs.size(); ++i) present |= int64_t{call.inputs[i].present} << i;
  std::string config =
      absl::StrCat("{kernel = \"", call.kernel.name, "\", present = ", present, " : i64");
  for (size_t i = 0; i < call.attributes.size(); ++i) {
    absl::StrAppend(&config, ", ", call.kernel.attributes[i], " = ", call.attributes[i], " : i64");
  }
  return config + "}";
}

class XlaOp : public tf::XlaOpKernel {
 public:
  explicit XlaOp(tf::OpKernelConstruction* context)
      : XlaOpKernel(context),
        blank_(kernel_of(def())),
        platform_(context->device_type() == tf::DeviceType("XLA_GPU_JIT") ? Platform::kCuda
                                                                          : Platform::kCpu) {
    OP_REQUIRES_OK(context, guarded(blank_.kernel, [&] { read_node(*context, blank_); }));
  }

  void Compile(tf::XlaOpKernelContext* context) override {
    OP_REQUIRES_OK(context, guarded(blank_.kernel, [&] { lower(context); }));
  }

 private:
  void lower(tf::XlaOpKernelContext* context) const {
    Call call = blank_;
    std::vector<xla::XlaOp> operands;
    std::vector<xla::Shape> operand_shapes, result_shapes;
    for (Tensor& input : call.inputs) {
      if (!input.present) continue;
      const auto shape = context->InputXlaShape(operands.size());
      check(shape.status());
      require(shape->is_static(),
              "Under XLA a size cannot depend on data. Received: ", shape->ToString(),
              ". Compile with jit_compile=False, or call this layer inside ",
              "keras_fused.kernels(\"reference\")");
      input.shape.assign(shape->dimensions().begin(), shape->dimensions().end());
      operands.push_back(context->Input(operands.size()));
      operand_shapes.push_back(row_major(input.dtype, input.shape));
    }
    call.infer();
    std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>> aliases;
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      const Tensor& output = call.outputs[i];
      if (const int updated = call.updated_input(i); updated >= 0) {
        aliases.push_back({{int64_t(result_shapes.size())}, {updated, {}}});
      }
      if (output.present) result_shapes.push_back(row_major(output.dtype, output.shape));
    }
    result_shapes.push_back(row_major(DType::kUInt8, {int64_t(call.workspace_bytes(platform_))}));

    const xla::XlaOp results = xla::CustomCallWithLayout(
        context->builder(), ffi_target(call.kernel), operands,
        xla::ShapeUtil::MakeTupleShape(result_shapes), operand_shapes, backend_config(call),
        /*has_side_effect=*/false, aliases, /*literal=*/nullptr, xla::SCHEDULE_NONE,
        xla::API_VERSION_TYPED_FFI);
    for (size_t i = 0, produced = 0; i < call.outputs.size(); ++i) {
      const Tensor& output = call.outputs[i];
      if (output.present) {
        context->SetOutput(i, xla::GetTupleElement(results, produced++));
      } else {
        context->SetConstantOutput(i, tf::Tensor(data_type(output.dtype), tf::TensorShape({0})));
      }
    }
  }

  Call blank_;
  const Platform platform_;
};

}  // namespace

tf::OpKernel* make_xla_op(tf::OpKernelConstruction* context) { return new XlaOp(context); }

}  // namespace kf
