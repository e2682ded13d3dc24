// The pipelines that bring a GEMM's operands to shared memory, in boxes that are 128 bytes wide.
//
// A pipeline takes its stages from a source, which has:
//
//   kStageBytes
//   more(), advance()  whether a stage is left, and the move to the next
//   boxes(copy)        calls copy(offset in the stage, matrix, row, column) for each box of one
//
// What lies outside a matrix becomes zeros. The whole block makes a pipeline, and calls acquire(),
// which waits for the next stage and returns it. release() refills the oldest one that is in use.
#pragma once

#include "kernels/matrix/generation.cuh"
#include "kernels/matrix/tma.cuh"

namespace kf {
inline namespace on_cuda {

// What TensorMap is to TMA, for the threads of one warpgroup.
template <class T, int kRows>
struct StridedMatrix {
  StridedMatrix(const T* data, int64_t rows, int width, int pitch, bool)
      : data(data), rows(rows), width(width), pitch(pitch) {}

  // Calls copy(i, from, exists) for this thread's piece of every sixteenth row of a box.
  template <class Copy>
  KF_INLINE void pieces(int row, int column, const Copy& copy) const {
    row += threadIdx.x / 8, column += threadIdx.x % 8 * kLanes<T>;
    const int rows_left = column < width ? rows - row : 0;
    const T* from = data + int64_t{row} * pitch + column;
    KF_LANES (i, kRows / 16) {
      copy(i, 16 * i < rows_left ? from + 16 * i * pitch : data, 16 * i < rows_left);
    }
  }

  const T* data;
  int rows, width, pitch;
};

// Ampere's cp.async fills one stage while the other is used. A third would take its memory from the
// L1 cache, which the epilogues need more. On a T4 the next stage waits in registers instead.
template <class Gpu, class Source>
class ThreadPipeline {
  static constexpr bool kHolds = std::is_same_v<Gpu, Turing>;
  static constexpr int kPieceStride = 16 * 128, kPieces = Source::kStageBytes / kPieceStride;

 public:
  static constexpr int kFewestStages = 1, kMostStages = 2 - kHolds, kSpareBytes = 0;
  static constexpr int kStageBytes = Source::kStageBytes, kHeldRegisters = kHolds * 4 * kPieces;

  KF_INLINE ThreadPipeline(const Source& source, int stages)
      : source_(source), stages_(kHolds ? 1 : stages) {
    KF_UNROLL_BY(1)
    for (int stage = 0; stage < stages_; ++stage) fill(stage);
  }

  KF_INLINE char* acquire() {
    if constexpr (kHolds) {
      KF_LANES (i, kPieces) *place(0, i) = held_[i];
      fill(0);
    } else {
      stages_ == 1 ? cute::cp_async_wait<0>() : cute::cp_async_wait<1>();
    }
    __syncthreads();
    return dynamic_shared_memory() + stage_ * kStageBytes;
  }

  KF_INLINE void release() {
    __syncthreads();
    if constexpr (!kHolds) fill(stage_), stage_ = stages_ - 1 - stage_;
  }

 private:
  KF_INLINE static uint4* place(int stage, int i) {
    const int own = swizzled(threadIdx.x / 8, threadIdx.x % 8) + i * kPieceStride;
    return reinterpret_cast<uint4*>(dynamic_shared_memory() + stage * kStageBytes + own);
  }

  KF_INLINE void fill(int stage) {
    auto copy = [&](int offset, const auto& matrix, int row, int column) {
      matrix.pieces(row, column, [&](int i, const void* from, bool exists) {
        i += offset / kPieceStride;
        if constexpr (kHolds) held_[i] = exists ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
        if constexpr (!kHolds) copy_async(place(stage, i), from, exists);
      });
    };
    if (source_.more()) source_.boxes(copy), source_.advance();
    if constexpr (!kHolds) cute::cp_async_fence();
  }

  Source source_;
  const int stages_;
  int stage_ = 0;
  uint4 held_[kPieces] = {};
};

// With kConsumers, only so many threads use the stages, and they never wait for each other. The
// next thread calls produce().
template <class Source, int kStages, int kConsumers>
class TmaPipeline {
 public:
  static constexpr int kFewestStages = kStages, kMostStages = kStages, kSpareBytes = kSharedSlack;
  static constexpr int kStageBytes = Source::kStageBytes, kHeldRegisters = 0;

  KF_INLINE TmaPipeline(const Source& source, int) : source_(source) {
    publish<Hopper>();
    KF_LANES (stage, kConsumers ? 0 : kStages) refill();
  }

  KF_INLINE char* acquire() {
    barriers_.consumer_wait(used_);
    char* stage = memory_ + used_.index() * kStageBytes;
    return ++used_, stage;
  }

  KF_INLINE void release() {
    if constexpr (kConsumers > 0) return barriers_.consumer_release(oldest_), ++oldest_;
    __syncthreads();
    refill();
  }

  KF_INLINE void produce() {
    oldest_ = cutlass::make_producer_start_state<cutlass::PipelineTmaAsync<kStages>>();
    while (source_.more()) refill();
  }

 private:
  KF_INLINE void refill() {
    using cutlass::BarrierStatus;
    if (source_.more() && (kConsumers || is_producer())) {
      int bytes = 0;
      source_.boxes([&](int, const auto& matrix, int, int) { bytes += matrix.kBoxBytes; });
      barriers_.producer_acquire(oldest_,
                                 {kConsumers ? BarrierStatus::WaitAgain : BarrierStatus::WaitDone});
      barriers_.producer_expect_transaction(oldest_, bytes - kFewestBytes);
      source_.boxes([&](int offset, const auto& matrix, int row, int column) {
        matrix.copy(memory_ + oldest_.index() * kStageBytes + offset, row, column,
                    barriers_.producer_get_barrier(oldest_));
      });
    }
    source_.advance(), ++oldest_;
  }

  static constexpr int kFewestBytes = 128;  // which keep a stage open until the rest are expected

  Source source_;
  cutlass::PipelineTmaAsync<kStages> barriers_ =
      make_tma_pipeline<kStages>(kFewestBytes, std::max(kConsumers, 1));
  cutlass::PipelineState<kStages> used_, oldest_;
  char* const memory_ = shared_memory();
};

template <class Gpu, class T, int kRows>
using Matrix = std::conditional_t<Gpu::kAsynchronous, TensorMap<T, kRows>, StridedMatrix<T, kRows>>;

template <class Gpu, class Source, int kTmaStages, int kConsumers = 0>
using BoxPipeline =
    std::conditional_t<Gpu::kAsynchronous, TmaPipeline<Source, kTmaStages, kConsumers>,
                       ThreadPipeline<Gpu, Source>>;

// The stages in a block's pipeline, and how many such blocks run on one multiprocessor.
struct Fit {
  int stages, shared_bytes, resident;
};

// Two or three blocks share a multiprocessor, so that one's epilogue overlaps another's products.
// That gains more than a stage does, so this gives the deepest pipeline that leaves two.
template <class Pipeline, class Function>
Fit fit_pipeline(Function kernel, int threads, int most_blocks) {
  for (int stages = Pipeline::kMostStages;; --stages) {
    const int bytes = stages * Pipeline::kStageBytes + Pipeline::kSpareBytes;
    const int resident = std::min(most_blocks, resident_blocks(kernel, threads, bytes));
    if (resident >= std::min(most_blocks, 2) || stages == Pipeline::kFewestStages) {
      return {stages, bytes, resident};
    }
  }
}

}  // namespace on_cuda
}  // namespace kf
