// TMA and wgmma, which only Hopper has. The build compiles capability 9.0 as sm_90a, always.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/atom/mma_atom.hpp>

#include "kernels/matrix/mma_sync.cuh"

#if __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "Compile for sm_90a, not sm_90"
#endif

namespace kf {
inline namespace on_cuda {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// Describes a tensor that is copied in swizzled boxes 128 bytes wide, from its last axis to its
// first. TMA fills what lies outside it with zeros, and if it `rounds`, rounds float32 to TF32.
template <class T>
CUtensorMap encode_tensor_map(const T* data, int rank, const cuuint64_t* sizes,
                              const cuuint64_t* strides, const cuuint32_t* box, bool rounds) {
  static const auto encode = [] {
    void* function;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t dense[] = {1, 1, 1, 1};
  const auto wide = rounds ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto type = sizeof(T) == 4 ? wide : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult result =
      encode(&map, type, rank, const_cast<T*>(data), sizes, strides, box, dense,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA: TMA error " + std::to_string(result));
  return map;
}

// The same for a row-major matrix. A slice of a wider one has a `pitch`.
template <class T>
CUtensorMap tensor_map(const T* data, int64_t rows, int width, int box_rows, int pitch = 0,
                       bool rounds = true) {
  const cuuint64_t sizes[] = {cuuint64_t(width), cuuint64_t(rows)};
  const cuuint64_t strides[] = {(pitch ? pitch : width) * sizeof(T)};
  const cuuint32_t box[] = {128 / sizeof(T), cuuint32_t(box_rows)};
  return encode_tensor_map(data, 2, sizes, strides, box, rounds);
}

// One thread of the block, chosen so that the compiler knows it is alone.
KF_INLINE bool is_producer() {
  return __shfl_sync(~0u, threadIdx.x / 32, 0) == 0 && cute::elect_one_sync();
}

KF_INLINE void copy_box(void* to, const CUtensorMap& from, int row, int column, uint64_t* arrived) {
  cute::SM90_TMA_LOAD_2D::copy(&from, arrived, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), to,
                               column, row);
}

template <int kCount>
KF_INLINE void init_barriers(uint64_t* barriers) {
  if (threadIdx.x == 0) {
    KF_LANES (i, kCount) Barrier::init(barriers + i, 1);
    cutlass::arch::fence_barrier_init();
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
}

// Makes the block's writes to shared memory visible to wgmma.
KF_INLINE void publish_to_wgmma() {
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
}

// Starts acc += a @ b.T on swizzled tiles of 128 and kWidth rows, kDepth deep, in shared memory.
template <class T, cute::GMMA::Major kMajor, int kWidth, int kDepth,
          cute::GMMA::Major kMajorB = kMajor>
KF_INLINE void start_wgmma(float (&acc)[2][kWidth / 2], char* a, char* b) {
  using namespace cute;
  using E = Element<T>;
  using Tile = cute::Shape<_64, Int<kWidth>, Int<kDepth>>;
  auto tile = [](char* data, auto rows, auto major) {
    const auto pointer = make_smem_ptr(reinterpret_cast<E*>(data));
    const auto shape = make_shape(rows, Int<kDepth>{});
    if constexpr (decltype(major)::value == GMMA::Major::K) {
      return make_tensor(pointer, tile_to_shape(GMMA::Layout_K_SW128_Atom<E>{}, shape));
    } else {
      return make_tensor(pointer,
                         tile_to_shape(GMMA::Layout_MN_SW128_Atom<E>{}, shape, Step<_2, _1>{}));
    }
  };
  auto atom = make_tiled_mma(GMMA::ss_op_selector<E, E, float, Tile, kMajor, kMajorB>());
  auto slice = atom.get_slice(0);
  auto left = slice.partition_fragment_A(tile(a, _128{}, C<kMajor>{}));
  auto right = slice.partition_fragment_B(tile(b, Int<kWidth>{}, C<kMajorB>{}));
  auto result = make_tensor(make_rmem_ptr(&acc[0][0]),
                            partition_fragment_C(atom, cute::Shape<_128, Int<kWidth>>{}).layout());
  warpgroup_fence_operand(result);
  warpgroup_arrive();
  KF_LANES (k, size<2>(left)) gemm(atom, left(_, _, k), right(_, _, k), result);
  warpgroup_commit_batch();
}

template <int kCount>
KF_INLINE void await_wgmma(float (&acc)[2][kCount]) {
  cute::warpgroup_wait<0>();
  KF_LANES (i, 2 * kCount) cute::warpgroup_fence_operand(acc[i / kCount][i % kCount]);
}

}  // namespace on_cuda
}  // namespace kf
