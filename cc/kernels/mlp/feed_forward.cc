// An MLP's first GEMM, with its activation as the epilogue.
#include "kernels/mlp/feed_forward.h"

namespace kf {
namespace {

// Every activation and its slope are zero here, as at DROPPED in ir/settings.py.
constexpr float kDropped = -8192;

template <class T, class Function, bool kDrops>
struct ActivateHalves {
  static constexpr bool kForward = true;
  static constexpr int kSums = 0;

  template <int V>
  struct Operands {
    Lanes<Packed<T, V>, 2> offsets;
    Lanes<Packed<uint8_t, V>, 2> kept;
  };

  template <int V>
  KF_INLINE Operands<V> read(int64_t row, int column) const {
    Operands<V> own = {};
    if (bias) own.offsets = {fetch<V>(bias + column), fetch<V>(bias + width + column)};
    if constexpr (kDrops) {
      own.kept[0] = fetch<V>(keep + (1 + plain) * row * width + column);
      if (plain) own.kept[1] = fetch<V>(keep + (2 * row + 1) * width + column);
    }
    return own;
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int column, const Operands<V>& own,
                       Lanes<Packed<T, V>, 2> halves, Lanes<float, V>*) const {
    KF_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (bias || kDrops) {
        auto sum = unpack(halves[half]);
        const auto offset = unpack(own.offsets[half]);
        KF_LANES (i, V) sum[i] += offset[i];
        if (kDrops && (plain || half == 0)) {
          const auto kept = bit_cast<Lanes<uint8_t, V>>(own.kept[half]);
          KF_LANES (i, V) sum[i] = kept[i] ? sum[i] : kDropped;
        }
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
  const uint8_t* keep;
  T *packed, *out;
  int width;  // of one half
  bool plain;
};

// packed = x @ matrix + bias, and `out` is that activated. Where `keep` is zero, the gate in
// `packed` becomes kDropped. So the backward pass needs no mask.
struct FeedForwardGate {
  static Kernel declare() {
    return {"FeedForwardGate",
            {{"x"}, {"matrix"}, optional("bias"), optional("keep", Role::kByte)},
            {{"out"}, {"packed"}},
            {"gate", "plain", "want_packed"}};
  }

  static void infer(Call& call) {
    const int64_t width = expect_dense(call, "x", false);
    call.expect("bias", {width});
    call.produce("out", call.shape("x").with_width(
                            width == kUnknown || call.integer("plain") ? width : width / 2));
    call.expect("keep", call.shape("out"));
    if (call.integer("want_packed")) call.produce("packed", call.shape("x").with_width(width));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    if constexpr (sizeof(T) == 2) {
      const Shape& x = call.shape("x");
      const Dense<T> dense = {call.data<T>("x"), call.data<T>("matrix"), int(x.rows()),
                              int(x.back()), int(call.shape("matrix").back() / 2)};
      with_gate(call, [&](auto function) {
        auto run_with = [&](auto drops) {
          const ActivateHalves<T, QuickestFor<T, decltype(function)>, decltype(drops)::value>
              epilogue = {call.data<T>("bias"),
                          call.data<uint8_t>("keep"),
                          call.data<T>("packed"),
                          call.data<T>("out"),
                          dense.width,
                          call.integer("plain") != 0};
          multiply(call, device, dense, epilogue);
        };
        call.has("keep") ? run_with(std::true_type{}) : run_with(std::false_type{});
      });
    }
  }
};

const Register<FeedForwardGate> feed_forward_gate;

}  // namespace
}  // namespace kf
