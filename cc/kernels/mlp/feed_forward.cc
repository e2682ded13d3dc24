// An MLP's first product, with its activation as the epilogue.
#include "kernels/mlp/feed_forward.h"

namespace kf {
namespace {

template <class T, class Function>
struct ActivateHalves {
  static constexpr bool kForward = true;
  static constexpr int kSums = 0;

  template <int V>
  KF_INLINE Lanes<Packed<T, V>, 2> read(int64_t, int column) const {
    if (!bias) return {};
    return {fetch<V>(bias + column), fetch<V>(bias + width + column)};
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int column, const Lanes<Packed<T, V>, 2>& offsets,
                       Lanes<Packed<T, V>, 2> halves, Lanes<float, V>*) const {
    KF_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (bias) {
        auto sum = unpack(halves[half]);
        const auto offset = unpack(offsets[half]);
        KF_LANES (i, V) sum[i] += offset[i];
        halves[half] = pack<T>(sum);
      }
      if (packed) put(packed + (2 * row + half) * width + column, halves[half]);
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
            {"gate", "plain", "want_packed"}};
  }

  static void infer(Call& call) {
    const int64_t width = expect_dense(call, "x", false);
    call.expect("bias", {width});
    call.produce("out", call.shape("x").with_width(
                            width == kUnknown || call.integer("plain") ? width : width / 2));
    if (call.integer("want_packed")) call.produce("packed", call.shape("x").with_width(width));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if constexpr (sizeof(T) == 2) {
      const Shape& x = call.shape("x");
      const Dense<T> dense = {call.data<T>("x"), call.data<T>("matrix"), int(x.rows()),
                              int(x.back()), int(call.shape("matrix").back() / 2)};
      with_gate(call, [&](auto function) {
        const ActivateHalves<T, QuickestFor<T, decltype(function)>> epilogue = {
            call.data<T>("bias"), call.data<T>("packed"), call.data<T>("out"), dense.width,
            call.integer("plain") != 0};
        multiply(call, device, dense, epilogue);
      });
    }
  }
};

const Register<FeedForwardGate> feed_forward_gate;

}  // namespace
}  // namespace kf
