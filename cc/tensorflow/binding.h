// What the TensorFlow op, its kernel and its XLA lowering share.
//
// An optional input is a list of no tensor or one, whose length is the attribute `has_<name>`. An
// output that a call does not produce has shape (0,).
#pragma once

#include "kernels/core/kernel.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace kf {

constexpr std::string_view kOpPrefix = "KerasFused>";
inline std::string op_name(const Kernel& kernel) { return std::string(kOpPrefix) + kernel.name; }

// Indexed by DType.
constexpr tensorflow::DataType kDataTypes[] = {tensorflow::DT_HALF,  tensorflow::DT_BFLOAT16,
                                               tensorflow::DT_FLOAT, tensorflow::DT_DOUBLE,
                                               tensorflow::DT_INT64, tensorflow::DT_UINT8};
inline tensorflow::DataType data_type(DType dtype) { return kDataTypes[static_cast<int>(dtype)]; }

// The type attribute, or the type, of an operand in the op's definition. TensorFlow infers `Twide`
// only from an input that is always given. A kernel without one takes no float64.
inline std::string type_of(const Kernel& kernel, Role role) {
  constexpr const char* kTypes[] = {"T", "Twide", "int64", "uint8"};
  auto fixes = [](const Operand& input) { return input.role == Role::kWide && !input.optional; };
  if (role == Role::kWide && absl::c_none_of(kernel.inputs, fixes)) return "float";
  return kTypes[static_cast<int>(role)];
}

struct StatusError {
  absl::Status status;
};
inline void check(absl::Status status) {
  if (!status.ok()) throw StatusError{std::move(status)};
}

// Runs `body`, and turns what it throws into a status that names the op.
absl::Status guarded(const Kernel& kernel, const std::function<void()>& body);

// Gives a call the node's attributes, and its inputs' presence and dtypes, but no shapes yet.
template <class Node>
void read_node(const Node& node, Call& call) {
  const Kernel& kernel = call.kernel;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Operand& operand = kernel.inputs[i];
    int64_t length = 1;
    if (operand.optional) check(node.GetAttr(std::string("has_") + operand.name, &length));
    require(length <= 1, "`", operand.name, "` is at most one tensor. Received: ", length);
    const std::string name = type_of(kernel, operand.role);
    tensorflow::DataType type;
    if (!tensorflow::DataTypeFromString(name, &type)) check(node.GetAttr(name, &type));
    call.inputs[i].present = length;
    call.inputs[i].dtype = DType(absl::c_find(kDataTypes, type) - kDataTypes);
  }
  for (size_t i = 0; i < call.attributes.size(); ++i) {
    check(node.GetAttr(kernel.attributes[i], &call.attributes[i]));
  }
}

// The kernel that lowers an op to an XLA custom call.
tensorflow::OpKernel* make_xla_op(tensorflow::OpKernelConstruction* context);

inline const Kernel& kernel_of(const tensorflow::NodeDef& node) {
  return kernels().at(node.op().substr(kOpPrefix.size()));
}

}  // namespace kf
