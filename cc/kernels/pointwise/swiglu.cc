// silu(x) * y or another gate, where x and y are two tensors or the halves of one along `axis`.
#include "kernels/mlp/gates.h"

namespace kf {
namespace {

Shape output_shape(const Call& call) {
  Shape shape = call.shape("x");
  call.expect("y", shape);
  if (call.has("y")) return shape;
  const int64_t axis = call.integer("axis");
  require(axis >= 0 && axis < shape.rank() && (shape[axis] == kUnknown || shape[axis] % 2 == 0),
          "`x` must have an even size along axis ", axis, ". Received: shape ", shape);
  if (shape[axis] != kUnknown) shape[axis] /= 2;
  return shape;
}

// Both forms as `rows` runs of `width` pairs, which lie `stride` apart in x and y.
struct Pairs {
  explicit Pairs(const Call& call) : packed(!call.has("y")) {
    const Shape& shape = call.shape("x");
    const int axis = packed ? call.integer("axis") : 0;
    rows = shape.count(0, axis);
    stride = shape.count(axis, shape.rank());
    width = packed ? stride / 2 : stride;
  }
  template <class T>
  bool aligned(const Call& call) const {
    return call.aligned() && (!packed || width % kLanes<T> == 0);
  }

  bool packed;
  int64_t rows, width, stride;
};

// activation(z) * a, and its slope times a and b. SiLU's stay accurate far into its tail.
template <class Function, class A>
KF_INLINE A gate_times(A z, A a) {
  if constexpr (std::is_same_v<Function, QuickSilu>) return Silu(z).times(a);
  Function::apply(z, A{}, A{});
  return z * a;
}
template <class Function, class A>
KF_INLINE A slope_times(A z, A a, A b) {
  if constexpr (std::is_same_v<Function, QuickSilu>) return Silu(z).slope_times(a, b);
  return a * Function::apply(z, A{}, A{}) * b;
}

struct SwiGLU {
  static Kernel declare() {
    return {"SwiGLU", {{"x"}, optional("y")}, {{"out"}}, {"axis", "gate"}};
  }

  static void infer(Call& call) { call.produce("out", output_shape(call)); }

  template <class T>
  static void run(const Call& call, Device& device) {
    if (device.planning()) return;
    with_gate(call, [&](auto function) { run_with<T, decltype(function)>(call, device); });
  }

  template <class T, class Function>
  static void run_with(const Call& call, Device& device) {
    const Pairs pairs(call);
    const T *x = call.data<T>("x"), *y = pairs.packed ? x + pairs.width : call.data<T>("y");
    T* out = call.data<T>("out");
    auto body = KF_LAMBDA(auto width, int64_t row, int64_t column) {
      constexpr int V = decltype(width)::value;
      const int64_t at = row * pairs.stride + column;
      auto gate = load<V>(x + at), value = load<V>(y + at);
      KF_LANES (i, V) value[i] = gate_times<Function>(gate[i], value[i]);
      store(out + row * pairs.width + column, value);
    };
    device.for_vectors<T>(pairs.rows, pairs.width, pairs.aligned<T>(call), body);
  }
};

// The packed form has one gradient, grad_x. The other computes those that are asked for.
struct SwiGLUGrad {
  static Kernel declare() {
    return {"SwiGLUGrad",
            {{"grad"}, {"x"}, optional("y")},
            {{"grad_x"}, {"grad_y"}},
            {"axis", "gate", "want_x", "want_y"}};
  }

  static void infer(Call& call) {
    call.expect("grad", output_shape(call));
    if (!call.has("y") || call.integer("want_x")) call.produce("grad_x", call.shape("x"));
    if (call.has("y") && call.integer("want_y")) call.produce("grad_y", call.shape("y"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if (device.planning()) return;
    with_gate(call, [&](auto function) { run_with<T, decltype(function)>(call, device); });
  }

  template <class T, class Function>
  static void run_with(const Call& call, Device& device) {
    const Pairs pairs(call);
    const T *x = call.data<T>("x"), *y = pairs.packed ? x + pairs.width : call.data<T>("y");
    const T* grad = call.data<T>("grad");
    T* grad_x = call.data<T>("grad_x");
    T* grad_y = pairs.packed ? grad_x + pairs.width : call.data<T>("grad_y");
    auto body = KF_LAMBDA(auto width, int64_t row, int64_t column) {
      constexpr int V = decltype(width)::value;
      const int64_t at = row * pairs.stride + column;
      const auto g = load<V>(grad + row * pairs.width + column), gate = load<V>(x + at);
      Lanes<Wide<T>, V> value = {}, to_x, to_y;
      if (grad_x) value = load<V>(y + at);
      KF_LANES (i, V) {
        to_x[i] = slope_times<Function>(gate[i], g[i], value[i]);
        to_y[i] = gate_times<Function>(gate[i], g[i]);
      }
      if (grad_x) store(grad_x + at, to_x);
      if (grad_y) store(grad_y + at, to_y);
    };
    device.for_vectors<T>(pairs.rows, pairs.width, pairs.aligned<T>(call), body);
  }
};

const Register<SwiGLU> swiglu;
const Register<SwiGLUGrad> swiglu_grad;

}  // namespace
}  // namespace kf
