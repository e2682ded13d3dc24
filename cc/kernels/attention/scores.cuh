// What both passes do to a thread's scores.
#pragma once

#include "kernels/attention/tilings.cuh"

namespace kf {
inline namespace on_cuda {

constexpr float kLog2E = 1.44269504f;

KF_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Combines the numbers of the four threads that share a row.
template <class Combine>
KF_INLINE float across_row(float x, const Combine& combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

// The place of each score `i` in one visit. `held` is the warpgroup's tile.
template <class T, bool kByKey>
struct ScorePlaces {
  KF_INLINE ScorePlaces(const Problem<T>& problem, int batch, int held, const Visit& visit)
      : problem(problem),
        batch(batch),
        head(visit.head),
        query_tile(kByKey ? visit.tile : held),
        key_tile(kByKey ? held : visit.tile),
        word(visit.state == kWhole ? ~0u
                                   : problem.mask.template word<kByKey>(batch, head, query_tile,
                                                                        key_tile, thread())) {}

  KF_INLINE static int thread() { return threadIdx.x % kTileThreads; }
  KF_INLINE static int query_offset(int thread, int i) {
    return kByKey ? column_of(thread, i) : row_of(thread, i);
  }
  KF_INLINE static int key_offset(int thread, int i) {
    return kByKey ? row_of(thread, i) : column_of(thread, i);
  }
  KF_INLINE int query(int i) const {
    return query_tile * kTile + query_offset(thread(), 0) + query_offset(0, i);
  }
  KF_INLINE int key(int i) const {
    return key_tile * kTile + key_offset(thread(), 0) + key_offset(0, i);
  }
  KF_INLINE bool exists(int i) const {
    return query(i) < problem.query.length && key(i) < problem.key.length;
  }

  // A place past either end reads the last number of the bias.
  KF_INLINE void load_bias(Scores& to) const {
    const ScoreStrides& strides = problem.logits.strides;
    if (!problem.logits.bias) {
      KF_LANES (i, kThreadScores) to[i] = 0;
      return;
    }
    const float* corner =
        problem.logits.bias + strides.at(batch, head, query_tile * kTile, key_tile * kTile);
    const int last_query = problem.query.length - 1 - query_tile * kTile;
    const int last_key = problem.key.length - 1 - key_tile * kTile;
    KF_LANES (i, kThreadScores) {
      const int down = min(query_offset(thread(), i), last_query),
                across = min(key_offset(thread(), i), last_key);
      to[i] = corner[down * unsigned(strides.of[2]) + across * unsigned(strides.of[3])];
    }
  }

  KF_INLINE bool keeps(const HeadDraws& draws, int i) const {
    const int down = query_offset(0, i), across = key_offset(0, i);
    const uint32_t offset = (down & ~8) * HeadDraws::kQueryStep + (across & ~8);
    return draws.keeps(draws.counter(query(0), key(0)) + offset, down & 8, across & 8);
  }

  const Problem<T>& problem;
  int batch, head, query_tile, key_tile;
  uint32_t word;
};

// Calls body(std::true_type or std::false_type), so that a loop in it has no branch.
template <class Body>
KF_INLINE void specialized(bool condition, const Body& body) {
  condition ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace on_cuda
}  // namespace kf
