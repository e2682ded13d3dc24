// Multiplies each negative element by a slope. With a seed, the slope is a function of the seed and
// the element's index, so the backward kernel draws it again and no noise tensor is kept.
#include "kernels/core/device.h"

namespace kf {
namespace {

// Philox4x32-10 (Salmon et al., 2011). The seed's second word, which a SeedGenerator advances, is
// the high half of the counter.
KF_INLINE Lanes<uint32_t, 4> philox(const int64_t* seed, uint64_t block) {
  const uint64_t key = seed[0], step = seed[1];
  uint32_t key0 = key, key1 = key >> 32;
  Lanes<uint32_t, 4> c = {uint32_t(block), uint32_t(block >> 32), uint32_t(step),
                          uint32_t(step >> 32)};
  KF_UNROLL
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    const uint64_t a = uint64_t{0xD2511F53} * c[0], b = uint64_t{0xCD9E8D57} * c[2];
    c = {uint32_t(b >> 32) ^ c[1] ^ key0, uint32_t(b), uint32_t(a >> 32) ^ c[3] ^ key1,
         uint32_t(a)};
  }
  return c;
}

// 16 random bits for each of the V elements from `at`, a multiple of V. Drawing 32 would make the
// generator, not memory, the limit on 16-bit tensors.
template <int V>
KF_INLINE Lanes<uint16_t, V> draw(const int64_t* seed, int64_t at) {
  if constexpr (V >= 8) {
    Lanes<Lanes<uint32_t, 4>, V / 8> blocks;
    for (int i = 0; i < V / 8; ++i) blocks[i] = philox(seed, at / 8 + i);
    return bit_cast<Lanes<uint16_t, V>>(blocks);
  } else {
    const auto halves = bit_cast<Lanes<uint64_t, 2>>(philox(seed, at / 8));
    const uint64_t bits = (at & 4 ? halves[1] : halves[0]) >> (at & 3) * 16;
    Lanes<uint16_t, V> lanes;
    KF_LANES (i, V) lanes[i] = bits >> 16 * i;
    return lanes;
  }
}

// out = x < 0 ? value * slope : value, where the value is x or its gradient.
template <class T>
void apply_slopes(const Call& call, Device& device, const T* values, const T* given_noise, T* out,
                  T* noise) {
  using A = Wide<T>;
  const T* x = call.data<T>("x");
  const int64_t* seed = call.data<int64_t>("seed");
  const double lower = call.real("lower"), upper = call.real("upper");
  const A mean = (lower + upper) / 2, spacing = (upper - lower) / 65536;
  const A first = lower + (upper - lower) / 131072;
  auto body = KF_LAMBDA(auto width, int64_t, int64_t at) {
    constexpr int V = decltype(width)::value;
    const auto input = load<V>(x + at);
    auto value = values ? load<V>(values + at) : input;
    Lanes<A, V> slope;
    if (given_noise) {
      slope = load<V>(given_noise + at);
    } else if (seed) {
      const auto bits = draw<V>(seed, at);
      KF_LANES (i, V) slope[i] = std::fma(A(bits[i]), spacing, first);
      slope = unpack(pack<T>(slope));  // so that the noise returned is the noise used
    } else {
      KF_LANES (i, V) slope[i] = mean;
    }
    KF_LANES (i, V) {
      slope[i] = input[i] < 0 ? slope[i] : 1;
      value[i] *= slope[i];
    }
    store(out + at, value);
    if (noise) store(noise + at, slope);
  };
  device.for_vectors<T>(1, call.shape("x").count(), call.aligned(), body);
}

struct RReLU {
  static Kernel declare() {
    return {"RReLU",
            {{"x"}, optional("seed", Role::kInt64)},
            {{"out"}, {"noise"}},
            {"lower", "upper", "return_noise"}};
  }

  static void infer(Call& call) {
    call.expect("seed", {2});
    call.produce("out", call.shape("x"));
    if (call.integer("return_noise")) call.produce("noise", call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    apply_slopes<T>(call, device, nullptr, nullptr, call.data<T>("out"), call.data<T>("noise"));
  }
};

// The slopes are `noise` if it is given, and otherwise those of the forward call.
struct RReLUGrad {
  static Kernel declare() {
    return {"RReLUGrad",
            {{"grad"}, {"x"}, optional("noise"), optional("seed", Role::kInt64)},
            {{"grad_x"}},
            {"lower", "upper"}};
  }

  static void infer(Call& call) {
    call.expect("seed", {2});
    call.expect("grad", call.shape("x"));
    call.expect("noise", call.shape("x"));
    call.produce("grad_x", call.shape("x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    apply_slopes<T>(call, device, call.data<T>("grad"), call.data<T>("noise"),
                    call.data<T>("grad_x"), nullptr);
  }
};

const Register<RReLU> rrelu;
const Register<RReLUGrad> rrelu_grad;

}  // namespace
}  // namespace kf
