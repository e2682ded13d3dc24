// mma.sync and cp.async, which every GPU from sm_80 on has.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "kernels/matrix/operand.h"

namespace kf {
inline namespace on_cuda {

// Every matrix kernel is one warpgroup a block. Two or three blocks share a multiprocessor, so that
// one's epilogue overlaps another's products.
constexpr int kMatrixThreads = 128;

template <class T>
using Mma = std::conditional_t<
    std::is_same_v<T, float>, cute::SM80_16x8x8_F32TF32TF32F32_TN,
    std::conditional_t<std::is_same_v<T, Half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                       cute::SM80_16x8x16_F32BF16BF16F32_TN>>;

template <class T>
KF_INLINE void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Mma<T>::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]);
}

// Copies 16 bytes, or writes zeros.
KF_INLINE void copy_async(void* to, const void* from, bool exists) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*static_cast<const uint4*>(from),
                                                     *static_cast<uint4*>(to), exists);
}

template <class Atom>
KF_INLINE void load_fragments(uint32_t (&to)[4], const void* from) {
  Atom::copy(*static_cast<const cute::uint128_t*>(from), to[0], to[1], to[2], to[3]);
}

// Makes the tensor core's truncation to TF32 a rounding to nearest.
KF_INLINE uint32_t round_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// The block's dynamic shared memory, from the 1024-byte boundary that TMA's swizzle needs.
constexpr int kSharedSlack = 1024;
KF_INLINE char* shared_memory() {
  extern __shared__ char dynamic_shared[];
  return dynamic_shared + (-cute::cast_smem_ptr_to_uint(dynamic_shared) & (kSharedSlack - 1));
}

inline bool use_hopper(const Call& call) {
  require(current_gpu().code_architecture >= 80, "Matrix kernels need a GPU and a build for sm_80");
  expect_aligned(call);
  return call.integer("hopper") && current_gpu().code_architecture == 90;
}

}  // namespace on_cuda
}  // namespace kf
