// RReLU's random slopes. Each is a function of the seed and the element's index, so a backward
// kernel draws it again and no noise tensor is kept.
#pragma once

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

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

template <class T>
struct Slopes {
  using A = Wide<T>;

  explicit Slopes(const Call& call) : seed(call.data<int64_t>("seed")) {
    const double lower = call.real("lower"), upper = call.real("upper");
    spacing = (upper - lower) / 65536, first = lower + (upper - lower) / 131072;
  }

  // They are rounded to T, so that the noise which RReLU returns is the noise that it used.
  template <int V>
  KF_INLINE Lanes<A, V> from(int64_t at) const {
    const auto bits = draw<V>(seed, at);
    Lanes<A, V> slopes;
    KF_LANES (i, V) slopes[i] = std::fma(A(bits[i]), spacing, first);
    return unpack(pack<T>(slopes));
  }

  const int64_t* seed;
  A first, spacing;
};

// Multiplies the values by their slopes where z is negative. Only on a CPU need `at` be no multiple
// of V. It is out of line, as it is long and seldom called.
template <class T, class A, int V>
KF_OUTLINED Lanes<A, V> leak(Slopes<T> slopes, int64_t at, Lanes<A, V> z, Lanes<A, V> values) {
  const int skipped = Device::kPlatform == Platform::kCpu ? at % V : 0;
  const auto own = slopes.template from<V>(at - skipped);
  const auto next = skipped ? slopes.template from<V>(at - skipped + V) : own;
  KF_UNROLL
  for (int i = 0; i < V; ++i) {
    if (z[i] < 0) values[i] *= (i + skipped < V ? own : next)[(i + skipped) % V];
  }
  return values;
}

}  // namespace KF_PLATFORM
}  // namespace kf
