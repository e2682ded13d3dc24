// SwiGLU as the epilogue of a feed-forward layer's products. `packed` holds the gates, then the
// values.
#include "kernels/matrix/dense.h"

namespace kf {
namespace {

// Checks a matrix that multiplies `input`, and returns the product's width.
int64_t expect_dense(const Call& call, const char* input, bool transposed) {
  const Shape& shape = call.shape("matrix");
  require(call.dtype() <= DType::kBFloat16 && shape.rank() == 2,
          "`matrix` must be of 16 bits and rank 2. Received: ", name_of(call.dtype()), " ", shape);
  const int64_t depth = expect_matrix(call, input), width = shape[!transposed];
  require(width == kUnknown || (width > 0 && width % (transposed ? 8 : 16) == 0 && width < 1 << 24),
          "The hidden width must be a multiple of 8. Received: `matrix` of shape ", shape);
  call.expect("matrix", transposed ? Shape{width, depth} : Shape{depth, width});
  return width;
}

template <class T>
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
    auto gate = unpack(halves[0]), value = unpack(halves[1]);
    KF_LANES (i, V) value[i] *= gate[i] * sigmoid(gate[i]);
    store(out + row * width + column, value);
  }

  const T* bias;
  T *packed, *out;
  int width;
};

// packed = x @ matrix + bias, and out = swiglu(packed).
struct FeedForwardGate {
  static Kernel declare() {
    return {"FeedForwardGate", {{"x"}, {"matrix"}, optional("bias")}, {{"out"}, {"packed"}}, {}};
  }

  static void infer(Call& call) {
    const int64_t width = expect_dense(call, "x", false);
    call.expect("bias", {width});
    call.produce("out", call.shape("x").with_width(width == kUnknown ? kUnknown : width / 2));
    call.produce("packed", call.shape("x").with_width(width));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if constexpr (sizeof(T) == 2) {
      const Shape& x = call.shape("x");
      const Dense<T> dense = {call.data<T>("x"), call.data<T>("matrix"), int(x.rows()),
                              int(x.back()), int(call.shape("out").back())};
      multiply(call, device, dense,
               ActivateHalves<T>{call.data<T>("bias"), call.data<T>("packed"), call.data<T>("out"),
                                 dense.width});
    }
  }
};

template <class T>
struct UnwindHalves {
  static constexpr bool kForward = false;

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 2> read(int64_t row, int column) const {
    const T* gate = packed + 2 * row * width + column;
    return {fetch<V>(gate), fetch<V>(gate + width)};
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int column, const Lanes<Packed<T, V>, 2>& halves,
                       const Lanes<Packed<T, V>, 1>& grad) const {
    const auto gate = unpack(halves[0]), value = unpack(halves[1]), g = unpack(grad[0]);
    Lanes<Wide<T>, V> to_gate, to_value, out;
    KF_LANES (i, V) {
      const Wide<T> open = sigmoid(gate[i]), silu = gate[i] * open;
      to_gate[i] = g[i] * value[i] * std::fma(silu, 1 - open, open);
      to_value[i] = g[i] * silu;
      out[i] = value[i] * silu;
    }
    store(grad_packed + 2 * row * width + column, to_gate);
    store(grad_packed + (2 * row + 1) * width + column, to_value);
    store(activated + row * width + column, out);
  }

  const T* packed;
  T *grad_packed, *activated;
  int width;
};

// The gradient of swiglu(packed) is `grad`, or grad @ matrix.T. `activated` is swiglu(packed)
// again.
struct FeedForwardGateGrad {
  static Kernel declare() {
    return {"FeedForwardGateGrad",
            {{"grad"}, optional("matrix"), {"packed"}},
            {{"grad_packed"}, {"activated"}},
            {}};
  }

  static void infer(Call& call) {
    const Shape& grad = call.shape_with_channels("grad");
    const int64_t width = call.has("matrix") ? expect_dense(call, "grad", true) : grad.back();
    call.expect("packed", grad.with_width(width == kUnknown ? kUnknown : 2 * width));
    call.produce("grad_packed", call.shape("packed"));
    call.produce("activated", grad.with_width(width));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& shape = call.shape("activated");
    const int width = shape.back();
    const T* grad = call.data<T>("grad");
    const UnwindHalves<T> epilogue = {call.data<T>("packed"), call.data<T>("grad_packed"),
                                      call.data<T>("activated"), width};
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
