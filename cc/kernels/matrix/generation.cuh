// Which tensor cores a matrix kernel uses on the GPU at hand, and what all generations share.
#pragma once

#include "kernels/matrix/wgmma.cuh"

namespace kf {
inline namespace on_cuda {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__;
#else
constexpr int kArchitecture = 0;
#endif

// Whether the architecture that is being compiled for has a generation's instructions.
template <class Gpu>
constexpr bool kCompiles =
    kArchitecture >= Gpu::kFirstArchitecture && kArchitecture <= Gpu::kLastArchitecture;

constexpr int kWarpgroupThreads = 128;

// Calls body(gpu). It chooses at each launch, so two GPUs in one process each get their own.
template <bool kHasTuring, class Body>
void with_generation(const Call& call, const Body& body) {
  expect_aligned(call);
  const int code = current_gpu().code_architecture;
  if (code >= 80 && !call.integer("turing")) {
    return call.integer("hopper") && code == 90 ? body(Hopper{}) : body(Ampere{});
  }
  require(kHasTuring, "`", call.kernel.name, "` needs sm_80 or later in ", name_of(call.dtype()));
  if constexpr (kHasTuring) body(Turing{});
}

// Waits until the accumulators hold every product so far.
template <class Gpu, class Accumulators>
KF_INLINE void drain(Accumulators& acc) {
  Gpu::template await<0>();
  Gpu::settle(acc);
}

// Shows the tensor cores what the block's threads have written to shared memory.
template <class Gpu>
KF_INLINE void publish() {
  Gpu::see_writes();
  __syncthreads();
}

}  // namespace on_cuda
}  // namespace kf
