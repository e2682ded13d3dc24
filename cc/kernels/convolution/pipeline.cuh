// A pipeline of stages in shared memory, which some warps fill while others use them.
#pragma once

#include <cuda_awbarrier_primitives.h>

#include <cuda/ptx>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/matrix/generation.cuh"

namespace kf {
inline namespace on_cuda {

constexpr int kLongestPipeline = 16;

// Every thread of a warp arrives. That is as fast as one for all, which racecheck cannot follow.
struct StageBarriers {
  uint64_t filled, emptied;
};

KF_INLINE void init_pipeline(StageBarriers* barriers, int stages, int filling_warps,
                             int using_warps) {
  if (threadIdx.x >= stages) return;
  __mbarrier_init(&barriers[threadIdx.x].filled, 32 * filling_warps);
  __mbarrier_init(&barriers[threadIdx.x].emptied, 32 * using_warps);
}

// One warp's place in a pipeline.
struct PipelineState {
  KF_INLINE void await_filled() const { await(&barriers[stage].filled, phase); }
  KF_INLINE void await_emptied() const { await(&barriers[stage].emptied, !phase); }
  KF_INLINE void mark_filled() const { __mbarrier_arrive(&barriers[stage].filled); }
  KF_INLINE void mark_emptied() const { __mbarrier_arrive(&barriers[stage].emptied); }

  KF_INLINE void advance() {
    if (++stage == stages) stage = 0, phase ^= refills;
  }

  StageBarriers* const barriers;
  const int stages;
  const bool refills = true;  // otherwise each stage is filled once, and used in every phase
  int stage = 0, phase = 0;

 private:
  KF_INLINE static void await(uint64_t* barrier, bool parity) {
#if __CUDA_ARCH__ >= 900
    while (!__mbarrier_try_wait_parity(barrier, parity, 1000000)) continue;
#elif __CUDA_ARCH__ >= 800
    // Not __mbarrier_test_wait_parity, which before sm_90 compiles to a trap without a warning.
    while (!cuda::ptx::mbarrier_test_wait_parity(barrier, parity)) __nanosleep(32);
#endif
  }
};

// A block's weights on their way through a pipeline, the same steps for each of its tiles. Each
// multiplying warp has one. The warp that `fills` copies a step into each stage as soon as all have
// used it. If there is a stage for every step, it copies them once.
template <class Gpu, int kStepBytes>
class WeightStream {
 public:
  KF_INLINE WeightStream(StageBarriers* barriers, char* memory, int stages, const char* weights,
                         int steps, int tiles, bool fills)
      : memory_(memory),
        weights_(weights),
        steps_(steps),
        fills_(fills),
        state_{barriers, stages, stages < steps},
        behind_{barriers, stages},
        unmarked_{barriers, stages},
        left_(state_.refills ? tiles * steps : stages) {
    KF_UNROLL_BY(1)
    for (int stage = 0; stage < stages; ++stage) refill();
    complete();
  }

  // Returns the current step's weights.
  KF_INLINE const char* await() const {
    state_.await_filled();
    return memory_ + state_.stage * kStepBytes;
  }

  // Call this once the products of the step before are done, if there is one.
  KF_INLINE void release_previous() {
    if (left_ == 0 || behind_.stage == state_.stage) return;
    behind_.mark_emptied();
    complete();
    refill();
    if (left_ == 0) complete();
  }

  KF_INLINE void advance() { state_.advance(); }

 private:
  // Marks every stage that cp.async has been filling. A bulk copy marks its own.
  KF_INLINE void complete() {
    if (Gpu::kAsynchronous || !fills_) return;
    cute::cp_async_wait<0>();
    while (unmarked_.stage != behind_.stage || unmarked_.phase != behind_.phase) {
      unmarked_.mark_filled(), unmarked_.advance();
    }
  }

  KF_INLINE void copy(char* to, const char* from) const {
    if constexpr (Gpu::kAsynchronous) {
      if (!cute::elect_one_sync()) return behind_.mark_filled();
      uint64_t* filled = &behind_.barriers[behind_.stage].filled;
      cutlass::arch::ClusterTransactionBarrier::arrive_and_expect_tx(filled, kStepBytes);
      cute::SM90_BULK_COPY_G2S::copy(from, filled, to, kStepBytes);
    } else {
      KF_LANES (i, kStepBytes / 512) {
        const int at = (32 * i + threadIdx.x % 32) * 16;
        copy_async(to + at, from + at, true);
      }
      cute::cp_async_fence();
    }
  }

  KF_INLINE void refill() {
    if (fills_) {
      behind_.await_emptied();
      copy(memory_ + behind_.stage * kStepBytes, weights_ + uint64_t(unsigned(step_)) * kStepBytes);
    }
    behind_.advance();
    step_ = step_ + 1 == steps_ ? 0 : step_ + 1, --left_;
  }

  char* const memory_;
  const char* const weights_;
  const int steps_;
  const bool fills_;
  PipelineState state_, behind_, unmarked_;  // the stage in use, the next to refill, to complete
  int left_, step_ = 0;  // how many copies are still to come, and the step of the next
};

}  // namespace on_cuda
}  // namespace kf
