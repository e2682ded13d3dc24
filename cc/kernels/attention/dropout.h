// Attention's dropout. Each pass draws the mask again from the seed, so it is never written.
#pragma once

#include "kernels/pointwise/slopes.h"

namespace kf {
inline namespace KF_PLATFORM {

// The draws of one head. Philox for each score would cost more than the softmax, so it gives only
// the head's keys, for two rounds of a multiply-and-fold hash.
//
// One hash serves the scores of queries q and q + 8 with keys k and k + 8, which a GPU thread holds
// together whether or not the tile is transposed. They take four steps of a congruential generator.
struct HeadDraws {
  static constexpr uint32_t kQueryStep = 0x9E3779B1, kMultiplier = 0x93D765DD;

  // Takes a query and a key whose bit 3 is clear.
  KF_INLINE uint32_t counter(uint32_t query, uint32_t key) const {
    return keys[0] + query * kQueryStep + key;
  }

  KF_INLINE bool keeps(uint32_t counter, bool later_query, bool later_key) const {
    const uint32_t hash = fold(fold(counter, 0xD2511F53) ^ keys[1], 0xCD9E8D57);
    const uint32_t steps =
        (later_query ? kMultiplier * kMultiplier : 1) * (later_key ? kMultiplier : 1);
    return hash * steps >= threshold;
  }

  KF_INLINE bool keeps(int query, int key) const {
    return keeps(counter(query & ~8, key & ~8), query & 8, key & 8);
  }

  uint32_t keys[2], threshold;

 private:
  KF_INLINE static uint32_t fold(uint32_t x, uint32_t factor) {
    const uint64_t product = uint64_t{x} * factor;
    return uint32_t(product) ^ uint32_t(product >> 32);
  }
};

inline void expect_dropout(const Call& call) {
  const double rate = call.real("rate");
  require(rate >= 0 && rate < 1, "`rate` must be in [0, 1). Received: ", rate);
  require(rate == 0 || call.has("seed"), "Dropout needs a `seed`");
  call.expect("seed", {2});
}

template <class A>
struct AttentionDropout {
  explicit AttentionDropout(const Call& call)
      : seed(call.data<int64_t>("seed")),
        threshold(call.real("rate") * 0x1p32),
        kept(1 - call.real("rate")) {}

  KF_INLINE HeadDraws draws(int batch, int head) const {
    if (!threshold) return {};
    const auto words = philox(seed, uint64_t(batch) << 32 | head);
    return {{words[0], words[1]}, threshold};
  }

  const int64_t* seed;
  uint32_t threshold;  // zero without dropout
  A kept;
};

}  // namespace KF_PLATFORM
}  // namespace kf
