// A pipeline of stages in shared memory, which some warps fill while others use them.
#pragma once

#include <cuda_awbarrier_primitives.h>

#include <cuda/ptx>

#include "kernels/matrix/mma_sync.cuh"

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

// shared_memory(), as a value that the compiler keeps rather than works out again in each loop.
KF_INLINE char* held_shared_memory() {
  const uint32_t address = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared_memory()), 0);
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// The bytes that a block can have from there on, if it has its multiprocessor to itself.
inline int shared_room() {
  constexpr int kReserved = 1024;
  return current_limits().shared_bytes - kReserved - kSharedSlack;
}

KF_INLINE void copy_async(void* to, const void* from, bool exists) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*static_cast<const uint4*>(from),
                                                     *static_cast<uint4*>(to), exists);
}

}  // namespace on_cuda
}  // namespace kf
