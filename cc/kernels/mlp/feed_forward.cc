// An MLP's activation as the epilogue of its products. `packed` is what goes into that: the gates
// and then the values, or with `plain` only gates.
#include "kernels/matrix/dense.h"
#include "kernels/mlp/gates.h"

namespace kf {
namespace {

// Checks a matrix that multiplies `input`, and returns the product's width.
int64_t expect_dense(const Call& call, const char* input, bool transposed) {
  const Shape& shape = call.shape("matrix");
  require(call.dtype() <= DType::kBFloat16 && shape.rank() == 2,
          "`matrix` must be of 16 bits and rank 2. Received: ", name_of(call.dtype()), " ", shape);
  const int64_t depth = expect_matrix(call, input), width = shape[!transposed];
  require(width == kUnknown || (width > 0 && width % (transposed ? 8 : 16) == 0 && width < 1 << 24),
          "Each half must be a multiple of 8 wide. Received: `matrix` of shape ", shape);
  call.expect("matrix", transposed ? Shape{width, depth} : Shape{depth, width});
  return width;
}

template <class T, class Function>
struct ActivateHalves {
  static constexpr bool kForward = true;

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 2> read(int64_t, int column) const {
    if (!bias) return {};
    return {fetch<V>(bias + column), fetch<V>(bias + width + column)};
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int column, const Lanes<Packed<T, V>, 2>& offsets,
                       Lanes<Packed<T, V>, 2> halves) const {
    KF_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (bias) {
        auto sum = unpack(halves[half]);
        const auto offset = unpack(offsets[half]);
        KF_LANES (i, V) sum[i] += offset[i];
        halves[half] = pack<T>(sum);
      }
      put(packed + (2 * row + half) * width + column, halves[half]);
    }
    auto first = unpack(halves[0]), second = unpack(halves[1]);
    KF_LANES (i, V) Function::apply(first[i], 0.f, 0.f);
    if (plain) {
      KF_LANES (i, V) Function::apply(second[i], 0.f, 0.f);
      store(out + 2 * row * width + column, first);
      store(out + (2 * row + 1) * width + column, second);
    } else {
      KF_LANES (i, V) second[i] *= first[i];
      store(out + row * width + column, second);
    }
  }

  const T* bias;
  T *packed, *out;
  int width;  // of one half
  bool plain;
};

// packed = x @ matrix + bias, and `out` is that activated.
struct FeedForwardGate {
  static Kernel declare() {
    return {"FeedForwardGate",
            {{"x"}, {"matrix"}, optional("bias")},
            {{"out"}, {"packed"}},
            {"gate", "plain"}};
  }

  static void infer(Call& call) {
    const int64_t width = expect_dense(call, "x", false);
    call.expect("bias", {width});
    call.produce("out", call.shape("x").with_width(
                            width == kUnknown || call.integer("plain") ? width : width / 2));
    call.produce("packed", call.shape("x").with_width(width));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if constexpr (sizeof(T) == 2) {
      const Shape& x = call.shape("x");
      const Dense<T> dense = {call.data<T>("x"), call.data<T>("matrix"), int(x.rows()),
                              int(x.back()), int(call.shape("packed").back() / 2)};
      with_gate(call, [&](auto function) {
        const ActivateHalves<T, decltype(function)> epilogue = {
            call.data<T>("bias"), call.data<T>("packed"), call.data<T>("out"), dense.width,
            call.integer("plain") != 0};
        multiply(call, device, dense, epilogue);
      });
    }
  }
};

template <class T, class Function>
struct UnwindHalves {
  using A = Wide<T>;
  static constexpr bool kForward = false;

  KF_INLINE int64_t gate_at(int64_t row, int column) const {
    return (row << !plain) * width + column;
  }

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 2> read(int64_t row, int column) const {
    const T* gate = packed + gate_at(row, column);
    return {fetch<V>(gate), plain ? Packed<T, V>{} : fetch<V>(gate + width)};
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int column, const Lanes<Packed<T, V>, 2>& halves,
                       const Lanes<Packed<T, V>, 1>& grad) const {
    auto out = unpack(halves[0]), g = unpack(grad[0]);
    Lanes<A, V> to_gate;
    KF_LANES (i, V) to_gate[i] = g[i] * Function::apply(out[i], A{}, A{});
    if (!plain) {
      const auto value = unpack(halves[1]);
      KF_LANES (i, V) to_gate[i] *= value[i], g[i] *= out[i], out[i] *= value[i];
      store(grad_packed + gate_at(row, column) + width, g);
    }
    store(grad_packed + gate_at(row, column), to_gate);
    if (activated) store(activated + row * width + column, out);
  }

  const T* packed;
  T *grad_packed, *activated;
  int width;
  bool plain;
};

// The gradient of the activated `packed` is `grad`, or grad @ matrix.T. `activated` is that tensor
// again, for the gradient of the last weight.
struct FeedForwardGateGrad {
  static Kernel declare() {
    return {"FeedForwardGateGrad",
            {{"grad"}, optional("matrix"), {"packed"}},
            {{"grad_packed"}, {"activated"}},
            {"gate", "plain", "want_activated"}};
  }

  static void infer(Call& call) {
    const Shape& grad = call.shape_with_channels("grad");
    const int64_t width = call.has("matrix") ? expect_dense(call, "grad", true) : grad.back();
    call.expect("packed",
                grad.with_width(width == kUnknown || call.integer("plain") ? width : 2 * width));
    call.produce("grad_packed", call.shape("packed"));
    if (call.integer("want_activated")) call.produce("activated", grad.with_width(width));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    with_gate(call, [&](auto function) { run_with<T, decltype(function)>(call, device); });
  }

  template <class T, class Function>
  static void run_with(const Call& call, Device& device) {
    const Shape& shape = call.shape("packed");
    const bool plain = call.integer("plain");
    const int width = shape.back() >> !plain;
    const T* grad = call.data<T>("grad");
    const UnwindHalves<T, Function> epilogue = {call.data<T>("packed"), call.data<T>("grad_packed"),
                                                call.data<T>("activated"), width, plain};
    if (!call.has("matrix")) {
      auto body = KF_LAMBDA(auto lanes, int64_t row, int64_t column) {
        constexpr int V = decltype(lanes)::value;
        epilogue.template apply<V>(row, column, epilogue.template read<V>(row, column),
                                   {fetch<V>(grad + row * width + column)});
      };
      device.for_vectors<T>(shape.rows(), width, call.aligned() && width % kLanes<T> == 0, body);
    } else if constexpr (sizeof(T) == 2) {
      const Dense<T> dense = {grad, call.data<T>("matrix"), int(shape.rows()),
                              int(call.shape("grad").back()), width};
      multiply(call, device, dense, epilogue);
    }
  }
};

const Register<FeedForwardGate> feed_forward_gate;
const Register<FeedForwardGateGrad> feed_forward_gate_grad;

}  // namespace
}  // namespace kf
