// TMA, with which one thread of a Hopper copies a whole box to shared memory.
#pragma once

#include <cuda.h>

#include <cute/tensor.hpp>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

#include "kernels/matrix/shared.cuh"

namespace kf {
inline namespace on_cuda {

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

// A row-major matrix, in boxes of kRows rows. Its rows are `pitch` elements apart.
template <class T, int kRows>
struct TensorMap {
  static constexpr int kBoxBytes = kRows * 128;
  static constexpr auto kCacheHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

  TensorMap(const T* data, int64_t rows, int width, int pitch, bool rounds) {
    const cuuint64_t sizes[] = {cuuint64_t(width), cuuint64_t(rows)}, stride = pitch * sizeof(T);
    const cuuint32_t box[] = {kStep<T>, kRows};
    map = encode_tensor_map(data, 2, sizes, &stride, box, rounds);
  }

  KF_INLINE void copy(void* to, int row, int column, uint64_t* arrived) const {
    cute::SM90_TMA_LOAD_2D::copy(&map, arrived, kCacheHint, to, column, row);
  }

  CUtensorMap map;
};

// One thread of the block, chosen so that the compiler knows it is alone.
KF_INLINE bool is_producer() {
  return __shfl_sync(~0u, threadIdx.x / 32, 0) == 0 && cute::elect_one_sync();
}

// The barriers of stages that each await `bytes`, and that `consumers` threads of each block in a
// cluster read. They may be used once the cluster has synchronised, and by one producer in a block.
template <int kStages, int kCluster = 1>
KF_INLINE cutlass::PipelineTmaAsync<kStages> make_tma_pipeline(uint32_t bytes, uint32_t consumers) {
  using Pipeline = cutlass::PipelineTmaAsync<kStages>;
  __shared__ uint64_t barriers[2 * kStages];
  return Pipeline(reinterpret_cast<typename Pipeline::SharedStorage&>(barriers),
                  {bytes, Pipeline::ThreadCategory::ProducerConsumer, true, consumers},
                  cute::Shape<cute::Int<kCluster>, cute::_1, cute::_1>{});
}

}  // namespace on_cuda
}  // namespace kf
