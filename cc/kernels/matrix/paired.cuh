// A main loop for Hopper in which two warpgroups multiply the same inputs, for tiles side by side.
//
// A third one only copies, so the two never wait for each other. It gives them its registers, in
// which they hold their epilogue's operands a whole tile ahead.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/matrix/pipelines.cuh"

#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace kf {
inline namespace on_cuda {

template <class T>
class PairedPipeline {
 public:
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900, kHeldRegisters = 0;
  static constexpr int kWidth = 64, kWarpgroups = 2, kConsumers = kWarpgroups * kMatrixThreads;
  static constexpr int kInputBytes = kTileRows * 128, kWeightBytes = kWarpgroups * kWidth * 128;
  static constexpr int kSlots = 4, kSlotBytes = kInputBytes + kWeightBytes;
  static constexpr bool kSharesConstants = true;
  using Maps = typename HopperPipeline<T, kWarpgroups * kWidth>::Maps;

  // The whole block makes it.
  KF_INLINE explicit PairedPipeline(int steps) : ring_(make_ring()), steps_(steps) {
    __syncthreads();
  }

  KF_INLINE int left() const { return (blockIdx.x * kWarpgroups + group_) * kWidth; }

  // Where a slot always holds the same step, its weights are copied only once.
  KF_INLINE void produce(const Product<T>& product, const Maps& maps) {
    auto turn = cutlass::make_producer_start_state<Ring>();
    for (Cursor<T> cursor{product}; cursor.more(); cursor.advance(), ++turn) {
      char* slot = memory_ + turn.index() * kSlotBytes;
      uint64_t* arrived = ring_.producer_get_barrier(turn);
      ring_.producer_acquire(turn);
      if (kSlots % steps_ != 0 || turn.count() < kSlots) {
        ring_.producer_expect_transaction(turn, kWeightBytes);
        copy_box(slot + kInputBytes, maps.weights, blockIdx.x * kWarpgroups * kWidth,
                 cursor.step * kStep<T>, arrived);
      }
      copy_box(slot, cursor.in_first() ? maps.first : maps.second, cursor.row,
               cursor.input_column(), arrived);
    }
  }

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue&, int, int index) {
    char* slot = memory_ + turn_.index() * kSlotBytes;
    ring_.consumer_wait(turn_);
    start_wgmma<T, cute::GMMA::Major::K, kWidth, kStep<T>>(
        acc, slot, slot + kInputBytes + group_ * kWidth * 128);
    ++turn_;
    // A slot is given back once the next step's products are under way.
    if (index > 0) release<1>();
    if (index + 1 == steps_) release<0>();
  }

  KF_INLINE static void settle(float (&acc)[2][kWidth / 2]) { await_wgmma(acc); }
  KF_INLINE static void sync() { cutlass::arch::NamedBarrier::sync(kConsumers, 0); }

 private:
  using Ring = cutlass::PipelineTmaAsync<kSlots>;

  KF_INLINE static Ring make_ring() {
    __shared__ uint64_t barriers[2 * kSlots];
    typename Ring::Params params;
    params.role =
        threadIdx.x < kConsumers ? Ring::ThreadCategory::Consumer : Ring::ThreadCategory::Producer;
    params.is_leader = threadIdx.x == kConsumers;
    params.num_consumers = kConsumers;
    params.transaction_bytes = kInputBytes;
    return Ring(reinterpret_cast<typename Ring::SharedStorage&>(barriers), params,
                cute::Shape<cute::_1, cute::_1, cute::_1>{});
  }

  template <int kPending>
  KF_INLINE void release() {
    cute::warpgroup_wait<kPending>();
    ring_.consumer_release(done_);
    ++done_;
  }

  Ring ring_;
  const int steps_, group_ = __shfl_sync(~0u, threadIdx.x / kMatrixThreads, 0);
  typename Ring::PipelineState turn_, done_;
  char* const memory_ = shared_memory();
};

}  // namespace on_cuda
}  // namespace kf
