#include "kernels/core/kernel.h"

#include <algorithm>
#include <cstring>

namespace kf {
namespace {

DType dtype_for(Role role, DType value) {
  if (role == Role::kValue) return value;
  if (role == Role::kWide) return value == DType::kFloat64 ? value : DType::kFloat32;
  return role == Role::kInt64 ? DType::kInt64 : DType::kUInt8;
}

size_t index_of(const std::vector<Operand>& operands, std::string_view name) {
  auto named = [&](const Operand& operand) { return name == operand.name; };
  return std::find_if(operands.begin(), operands.end(), named) - operands.begin();
}

}  // namespace

const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64", "int64", "uint8"};
  return kNames[static_cast<int>(dtype)];
}

int64_t Shape::count(int first, int last) const {
  int64_t product = 1;
  for (int i = first; i < last; ++i) {
    if (at(i) == kUnknown) return kUnknown;
    product *= at(i);
  }
  return product;
}

Shape Shape::with_width(int64_t width) const {
  Shape result = *this;
  result.back() = width;
  return result;
}

bool Shape::compatible(const Shape& other) const {
  auto agree = [](int64_t a, int64_t b) { return a == b || a == kUnknown || b == kUnknown; };
  return std::equal(begin(), end(), other.begin(), other.end(), agree);
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '(';
  for (int i = 0; i < shape.rank(); ++i) {
    stream << (i ? ", " : "") << (shape[i] == kUnknown ? "None" : std::to_string(shape[i]));
  }
  return stream << (shape.rank() == 1 ? ",)" : ")");
}

void Tensor::bind(const Tensor& memory) {
  require(memory.dtype == dtype && memory.shape == shape, "An output must be ", name_of(dtype), " ",
          shape, ". Received: ", name_of(memory.dtype), " ", memory.shape);
  data = memory.data;
}

std::map<std::string, Kernel, std::less<>>& kernels() {
  static auto* all = new std::map<std::string, Kernel, std::less<>>;
  return *all;
}

Call::Call(const Kernel& kernel)
    : kernel(kernel),
      inputs(kernel.inputs.size()),
      outputs(kernel.outputs.size()),
      attributes(kernel.attributes.size()) {}

void Call::infer() {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Operand& operand = kernel.inputs[i];
    const DType wanted = dtype_for(operand.role, dtype());
    require(inputs[i].present || operand.optional, "`", operand.name, "` is required");
    require(!inputs[i].present || inputs[i].dtype == wanted, "`", operand.name, "` must be ",
            name_of(wanted), ". Received: ", name_of(inputs[i].dtype));
  }
  require(dtype() <= DType::kFloat64, "Expected a floating dtype. Received: ", name_of(dtype()));
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].dtype = dtype_for(kernel.outputs[i].role, dtype());
  }
  kernel.infer(*this);
}

size_t Call::workspace_bytes(Platform platform) const {
  require(kernel.runs_on(platform), "This build has no CUDA kernels");
  Context context{platform};
  context.planning = true;
  return kernel.run[static_cast<int>(platform)](*this, context);
}

void Call::run(const Context& context) const {
  kernel.run[static_cast<int>(context.platform)](*this, context);
}

const Tensor& Call::tensor(std::string_view name) const {
  const size_t input = index_of(kernel.inputs, name);
  return input < inputs.size() ? inputs[input] : outputs.at(index_of(kernel.outputs, name));
}

int64_t Call::integer(std::string_view name) const {
  const auto& names = kernel.attributes;
  return attributes.at(std::find(names.begin(), names.end(), name) - names.begin());
}

double Call::real(std::string_view name) const {
  const int64_t bits = integer(name);
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

bool Call::aligned() const {
  auto on_boundary = [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data) % 16 == 0; };
  return std::all_of(inputs.begin(), inputs.end(), on_boundary) &&
         std::all_of(outputs.begin(), outputs.end(), on_boundary);
}

int Call::updated_input(size_t output) const {
  const char* name = kernel.outputs[output].updates;
  if (!name || !has(name)) return -1;
  return std::count_if(inputs.begin(), inputs.begin() + index_of(kernel.inputs, name),
                       [](const Tensor& input) { return input.present; });
}

void Call::produce(std::string_view name, Shape shape) {
  Tensor& output = outputs.at(index_of(kernel.outputs, name));
  output.present = true;
  output.shape = std::move(shape);
}

void Call::expect(std::string_view name, const Shape& wanted) const {
  require(!has(name) || shape(name).compatible(wanted), "`", name, "` must have shape ", wanted,
          ". Received: ", shape(name));
}

const Shape& Call::shape_with_channels(std::string_view name) const {
  const Shape& found = shape(name);
  require(found.rank() >= 1 && found.back() < (1 << 24), "`", name,
          "` must have a last axis, of fewer than 2**24 channels. Received: shape ", found);
  return found;
}

}  // namespace kf
