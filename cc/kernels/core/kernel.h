// The description of a kernel, from which every framework binding is derived.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#pragma GCC visibility push(default)
namespace kf {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kInt64, kUInt8 };
const char* name_of(DType dtype);

// A dimension that is not known while a graph is traced. Kernels never run with one.
constexpr int64_t kUnknown = -1;

struct Shape : std::vector<int64_t> {
  using vector::vector;
  int rank() const { return static_cast<int>(size()); }
  // The product of dimensions [first, last).
  int64_t count(int first, int last) const;
  int64_t count() const { return count(0, rank()); }
  // The shape read as a matrix whose columns are the last axis.
  int64_t rows() const { return count(0, rank() - 1); }
  Shape with_width(int64_t width) const;
  bool compatible(const Shape& other) const;
};
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

// A dense row-major tensor, or the absence of an optional one.
struct Tensor {
  bool present = false;
  DType dtype = DType::kUInt8;
  Shape shape = {0};
  void* data = nullptr;

  // Points an inferred output at the caller's tensor, which must match it.
  void bind(const Tensor& memory);
};

// How an operand's dtype follows from that of the kernel's first input.
enum class Role {
  kValue,  // the same dtype
  kWide,   // float64 for float64, otherwise float32
  kInt64,
  kByte,
};

struct Operand {
  const char* name;
  Role role = Role::kValue;
  bool optional = false;
  // For an output: an input whose memory it may take on a CPU, where fresh memory is slow.
  const char* overwrites = nullptr;
  // For an output: an optional input of which it is a changed copy. Given that input's own memory,
  // the kernel touches only what changes.
  const char* updates = nullptr;
};
inline Operand optional(const char* name, Role role = Role::kValue) { return {name, role, true}; }
inline Operand in_place(const char* name, const char* input) {
  return {name, Role::kValue, false, input};
}
inline Operand update_of(const char* name, const char* input) {
  return {name, Role::kValue, false, nullptr, input};
}

// Some operands or attributes, and then some more.
template <class Item>
std::vector<Item> joined(std::vector<Item> first, const std::vector<Item>& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

enum class Platform { kCpu, kCuda };

// Where a kernel runs. The caller owns all of it.
struct Context {
  Platform platform = Platform::kCpu;
  void* stream = nullptr;
  int threads = 1;
  std::function<void(std::function<void()>)> schedule = {};
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  // A planning run launches nothing and only adds up the workspace it would take.
  bool planning = false;
};

class Call;

struct Kernel {
  std::string name;
  std::vector<Operand> inputs, outputs;
  // Every attribute travels as an int64, a real number as the bits of its float64, because
  // TensorFlow's own float attributes hold only 32 bits.
  std::vector<const char*> attributes;
  // Checks the operands and sets the shape of each output that the call produces.
  void (*infer)(Call&) = nullptr;
  // One entry a platform. Each returns the bytes of workspace that it took.
  size_t (*run[2])(const Call&, const Context&) = {};

  bool runs_on(Platform platform) const { return run[static_cast<int>(platform)]; }
};

std::map<std::string, Kernel, std::less<>>& kernels();

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (holds) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// One use of a kernel. A binding fills in the inputs and attributes, calls infer(), gives each
// present output its memory, and calls run(). Bad operands throw std::invalid_argument.
class Call {
 public:
  explicit Call(const Kernel& kernel);

  void infer();
  size_t workspace_bytes(Platform platform) const;
  void run(const Context& context) const;

  // These take the name of an input or an output. An absent operand's data is null.
  bool has(std::string_view name) const { return tensor(name).present; }
  const Shape& shape(std::string_view name) const { return tensor(name).shape; }
  template <class T>
  T* data(std::string_view name) const {
    return static_cast<T*>(tensor(name).data);
  }
  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  DType dtype() const { return inputs[0].dtype; }
  // Whether every operand starts on a 16-byte boundary.
  bool aligned() const;
  // The place among the present inputs of the one that an output updates, or -1.
  int updated_input(size_t output) const;

  // For Kernel::infer.
  void produce(std::string_view name, Shape shape);
  void expect(std::string_view name, const Shape& shape) const;  // passes if absent
  const Shape& shape_with_channels(std::string_view name) const;

  const Kernel& kernel;
  std::vector<Tensor> inputs, outputs;
  std::vector<int64_t> attributes;

 private:
  const Tensor& tensor(std::string_view name) const;
};

}  // namespace kf
#pragma GCC visibility pop
