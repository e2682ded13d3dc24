// The gradient of an MLP's activation, by itself or as the epilogue of the GEMM before it.
#include "kernels/mlp/feed_forward.h"

namespace kf {
namespace {

template <class T, class Function, bool kPlain>
struct UnwindHalves {
  using A = Wide<T>;
  [[maybe_unused]] static constexpr bool kForward = false;
  static constexpr int kSums = kPlain, kHalves = 2 - kPlain;

  KF_INLINE int64_t gate_at(int64_t row, int column) const {
    return row * kHalves * width + column;
  }

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, kHalves> read(int64_t row, int column) const {
    const T* gate = packed + gate_at(row, column);
    Lanes<Packed<T, V>, kHalves> halves = {fetch<V>(gate)};
    if constexpr (!kPlain) halves[1] = fetch<V>(gate + width);
    return halves;
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int column, const Lanes<Packed<T, V>, kHalves>& halves,
                       const Lanes<Packed<T, V>, 1>& grad, Lanes<A, V>* sums) const {
    auto out = unpack(halves[0]), g = unpack(grad[0]);
    Lanes<A, V> to_gate;
    KF_LANES (i, V) to_gate[i] = g[i] * Function::apply(out[i], A{}, A{});
    if constexpr (kPlain) {
      KF_LANES (i, V) sums[0][i] += to_gate[i];
    } else {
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
};

// The epilogue as a functor, where the gradient is a tensor.
template <class T, class Epilogue>
struct FromGradient {
  static constexpr int kSums = Epilogue::kSums, kRows = 2;

  template <int V>
  KF_INLINE bool prepare(int) const {
    return true;
  }

  template <int V>
  struct Operands {
    Lanes<Packed<T, V>, Epilogue::kHalves> halves;
    Packed<T, V> grad;
  };

  template <int V>
  KF_INLINE Operands<V> read(int64_t row, int column) const {
    return {epilogue.template read<V>(row, column), fetch<V>(grad + row * epilogue.width + column)};
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int column, bool, const Operands<V>& operands,
                       Lanes<Wide<T>, V>* sums) const {
    epilogue.template apply<V>(row, column, operands.halves, {operands.grad}, sums);
  }

  Epilogue epilogue;
  const T* grad;
};

// The gradient of the activated `packed` is `grad`, or grad @ matrix.T. `activated` is that tensor
// again, for the gradient of the last weight. Only a plain MLP has `grad_bias`.
struct FeedForwardGateGrad {
  static Kernel declare() {
    return {"FeedForwardGateGrad",
            {{"grad"}, optional("matrix"), {"packed"}},
            {update_of("grad_packed", "packed"), {"activated"}, {"grad_bias"}},
            {"gate", "plain", "want_activated", "want_grad_bias"}};
  }

  static void infer(Call& call) {
    const Shape& grad = call.shape_with_channels("grad");
    const int64_t width = call.has("matrix") ? expect_dense(call, "grad", true) : grad.back();
    call.expect("packed",
                grad.with_width(width == kUnknown || call.integer("plain") ? width : 2 * width));
    call.produce("grad_packed", call.shape("packed"));
    if (call.integer("want_activated")) call.produce("activated", grad.with_width(width));
    if (!call.integer("want_grad_bias")) return;
    require(call.integer("plain"), "`grad_bias` needs `plain`");
    call.produce("grad_bias", {width});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    with_gate(call, [&](auto function) {
      using Function = QuickestFor<T, decltype(function)>;
      call.integer("plain") ? run_with<T, UnwindHalves<T, Function, true>>(call, device)
                            : run_with<T, UnwindHalves<T, Function, false>>(call, device);
    });
  }

  template <class T, class Epilogue>
  static void run_with(const Call& call, Device& device) {
    const Shape& shape = call.shape("packed");
    const int width = shape.back() / Epilogue::kHalves;
    const T* grad = call.data<T>("grad");
    const Epilogue epilogue = {call.data<T>("packed"), call.data<T>("grad_packed"),
                               call.data<T>("activated"), width};
    if (!call.has("matrix")) {
      const FromGradient<T, Epilogue> functor = {epilogue, grad};
      finish<T>(call, device, device.for_channels<T>(shape.rows(), width, call.aligned(), functor));
    } else if constexpr (sizeof(T) == 2) {
      const Dense<T> dense = {grad, call.data<T>("matrix"), int(shape.rows()),
                              int(call.shape("grad").back()), width};
      finish<T>(call, device, multiply(call, device, dense, epilogue));
    }
  }

  template <class T, class Sum>
  static void finish(const Call& call, Device& device, const Partials<Sum>& partials) {
    T* grad_bias = call.data<T>("grad_bias");
    auto write = KF_LAMBDA(int64_t column, const Lanes<double, 1>& total) {
      grad_bias[column] = narrow<T>(Wide<T>(total[0]));
    };
    if (call.has("grad_bias")) device.finish<1>(partials, write);
  }
};

const Register<FeedForwardGateGrad> feed_forward_gate_grad;

}  // namespace
}  // namespace kf
