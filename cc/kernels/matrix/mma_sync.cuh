// mma.sync, and the pipelines of shared memory that feed it, for the GPUs before Hopper.
//
// A pipeline takes its operands from a source, which has:
//
//   kPieces            how many 16-byte pieces of a stage each thread copies
//   next(copy)         calls copy(i, from, exists) for this thread's pieces of the next stage, if
//   any
//                      is left. A piece that does not exist becomes zeros
//   place(stage, i)    where piece i goes
//
// step(rewrite, use) waits for the oldest stage. It calls rewrite(stage) once this thread's own
// pieces are there, and use(stage) once all are.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/numeric/numeric_types.hpp>

#include "kernels/matrix/generation.cuh"

namespace kf {
inline namespace on_cuda {

KF_INLINE char* dynamic_shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

// The block's dynamic shared memory, from the 1024-byte boundary that TMA's swizzle needs.
constexpr int kSharedSlack = 1024;
KF_INLINE char* shared_memory() {
  char* start = dynamic_shared_memory();
  return start + (-cute::cast_smem_ptr_to_uint(start) & (kSharedSlack - 1));
}

template <class T>
using Element =
    std::conditional_t<std::is_same_v<T, float>, cute::tfloat32_t,
                       std::conditional_t<std::is_same_v<T, Half>, cute::half_t, cute::bfloat16_t>>;

template <class Atom>
KF_INLINE void load_fragments(uint32_t (&to)[4], const void* from) {
  Atom::copy(*static_cast<const cute::uint128_t*>(from), to[0], to[1], to[2], to[3]);
}

// Makes the tensor core's truncation to TF32 a rounding to nearest.
KF_INLINE uint32_t round_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Every GPU from sm_80 on. cp.async fills one stage while the other is used. A third stage would
// take its memory from the L1 cache, which the epilogues need more.
struct Ampere {
  static constexpr int kFirstArchitecture = 800, kMostStages = 2;

  template <class T>
  KF_INLINE static void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    using Atom = std::conditional_t<
        std::is_same_v<T, float>, cute::SM80_16x8x8_F32TF32TF32F32_TN,
        std::conditional_t<std::is_same_v<T, Half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                           cute::SM80_16x8x16_F32BF16BF16F32_TN>>;
    Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]);
  }

  template <class Source>
  class Pipeline {
   public:
    KF_INLINE Pipeline(const Source& source, int stages) : source_(source), stages_(stages) {
      KF_UNROLL_BY(1)
      for (int stage = 0; stage < stages_; ++stage) fill(stage);
    }

    template <class Rewrite, class Use>
    KF_INLINE void step(const Rewrite& rewrite, const Use& use) {
      stages_ == 1 ? cute::cp_async_wait<0>() : cute::cp_async_wait<1>();
      rewrite(stage_);
      __syncthreads();
      use(stage_);
      __syncthreads();
      fill(stage_);
      stage_ = stages_ - 1 - stage_;
    }

   private:
    KF_INLINE void fill(int stage) {
      source_.next([&](int i, const void* from, bool exists) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
            *static_cast<const uint4*>(from), *static_cast<uint4*>(source_.place(stage, i)),
            exists);
      });
      cute::cp_async_fence();
    }

    Source source_;
    const int stages_;
    int stage_ = 0;
  };
};

// The T4, which multiplies only float16, and half as deep. It has no cp.async, so the next stage
// waits in registers while the one in shared memory is used.
struct Turing {
  static constexpr int kFirstArchitecture = 750, kMostStages = 1;

  template <class T>
  KF_INLINE static void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    static_assert(std::is_same_v<T, Half>);
    using Atom = cute::SM75_16x8x8_F32F16F16F32_TN;
    Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], b0, c[0], c[1], c[2], c[3]);
    Atom::fma(c[0], c[1], c[2], c[3], a[2], a[3], b1, c[0], c[1], c[2], c[3]);
  }

  template <class Source>
  class Pipeline {
   public:
    KF_INLINE Pipeline(const Source& source, int) : source_(source) { read_ahead(); }

    template <class Rewrite, class Use>
    KF_INLINE void step(const Rewrite& rewrite, const Use& use) {
      __syncthreads();
      KF_LANES (i, Source::kPieces) *static_cast<uint4*>(source_.place(0, i)) = held_[i];
      read_ahead();
      rewrite(0);
      __syncthreads();
      use(0);
    }

   private:
    KF_INLINE void read_ahead() {
      source_.next([&](int i, const void* from, bool exists) {
        held_[i] = exists ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
      });
    }

    Source source_;
    uint4 held_[Source::kPieces] = {};
  };
};

}  // namespace on_cuda
}  // namespace kf
