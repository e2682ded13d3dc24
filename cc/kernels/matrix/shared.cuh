// Shared memory as the tensor cores read it: tiles whose rows have 128 bytes, in pieces of 16.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>

#include "kernels/matrix/operand.h"

namespace kf {
inline namespace on_cuda {

// Where a piece lies in its tile. Each row has another order, so that ldmatrix meets no conflict.
KF_ANYWHERE int swizzled(int row, int piece) { return row * 128 + (piece ^ (row & 7)) * 16; }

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

// The same, as a value that the compiler keeps rather than works out again in each loop.
KF_INLINE char* held_shared_memory() {
  const uint32_t address = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared_memory()), 0);
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// The bytes that a block can have from there on, if it has its multiprocessor to itself.
inline int shared_room() {
  constexpr int kReserved = 1024;
  return current_limits().shared_bytes - kReserved - kSharedSlack;
}

// A piece that does not exist becomes zeros.
KF_INLINE void copy_async(void* to, const void* from, bool exists) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*static_cast<const uint4*>(from),
                                                     *static_cast<uint4*>(to), exists);
}

using Fragment = uint32_t[4];

// Four matrices of eight pieces. Each lane gives the address of one piece.
template <bool kTransposes = false>
KF_INLINE void load_fragment(Fragment& to, const void* from) {
  using Atom = std::conditional_t<kTransposes, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Atom::copy(*static_cast<const cute::uint128_t*>(from), to[0], to[1], to[2], to[3]);
}

}  // namespace on_cuda
}  // namespace kf
