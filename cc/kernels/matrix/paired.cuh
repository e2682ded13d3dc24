// A main loop for Hopper in which two warpgroups multiply the same inputs, for tiles side by side.
//
// A third one only copies, so the two never wait for each other. It gives them its registers, in
// which they hold their epilogue's operands a whole tile ahead.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/matrix/mainloops.cuh"

#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace kf {
inline namespace on_cuda {

template <class T>
class PairedMainloop {
 public:
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900, kHeldRegisters = 0;
  static constexpr int kWidth = 64, kWarpgroups = 2, kConsumers = kWarpgroups * kMatrixThreads;
  static constexpr int kInputBytes = kTileRows * 128, kWeightBytes = kWarpgroups * kWidth * 128;
  static constexpr int kStages = 4, kStageBytes = kInputBytes + kWeightBytes;
  static constexpr bool kSharesConstants = true;
  using Maps = typename HopperMainloop<T, kWarpgroups * kWidth>::Maps;

  // The whole block makes it.
  KF_INLINE explicit PairedMainloop(int steps) : pipeline_(make_pipeline()), steps_(steps) {
    __syncthreads();
  }

  KF_INLINE int left() const { return (blockIdx.x * kWarpgroups + group_) * kWidth; }

  // Where a stage always holds the same step, its weights are copied only once.
  KF_INLINE void produce(const GemmProblem<T>& problem, const Maps& maps) {
    auto state = cutlass::make_producer_start_state<Pipeline>();
    for (Cursor<T> cursor{problem}; cursor.more(); cursor.advance(), ++state) {
      char* stage = memory_ + state.index() * kStageBytes;
      uint64_t* arrived = pipeline_.producer_get_barrier(state);
      pipeline_.producer_acquire(state);
      if (kStages % steps_ != 0 || state.count() < kStages) {
        pipeline_.producer_expect_transaction(state, kWeightBytes);
        copy_box(stage + kInputBytes, maps.weights, blockIdx.x * kWarpgroups * kWidth,
                 cursor.step * kStep<T>, arrived);
      }
      copy_box(stage, cursor.in_first() ? maps.first : maps.second, cursor.row,
               cursor.input_column(), arrived);
    }
  }

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue&, int, int index) {
    char* stage = memory_ + state_.index() * kStageBytes;
    pipeline_.consumer_wait(state_);
    start_wgmma<T, cute::GMMA::Major::K, kWidth, kStep<T>>(
        acc, stage, stage + kInputBytes + group_ * kWidth * 128);
    ++state_;
    // A stage is given back once the next step's products are under way.
    if (index > 0) release<1>();
    if (index + 1 == steps_) release<0>();
  }

  KF_INLINE static void settle(float (&acc)[2][kWidth / 2]) { await_wgmma(acc); }
  KF_INLINE static void sync() { cutlass::arch::NamedBarrier::sync(kConsumers, 0); }

 private:
  using Pipeline = cutlass::PipelineTmaAsync<kStages>;

  KF_INLINE static Pipeline make_pipeline() {
    __shared__ uint64_t barriers[2 * kStages];
    typename Pipeline::Params params;
    params.role = threadIdx.x < kConsumers ? Pipeline::ThreadCategory::Consumer
                                           : Pipeline::ThreadCategory::Producer;
    params.is_leader = threadIdx.x == kConsumers;
    params.num_consumers = kConsumers;
    params.transaction_bytes = kInputBytes;
    return Pipeline(reinterpret_cast<typename Pipeline::SharedStorage&>(barriers), params,
                    cute::Shape<cute::_1, cute::_1, cute::_1>{});
  }

  template <int kPending>
  KF_INLINE void release() {
    cute::warpgroup_wait<kPending>();
    pipeline_.consumer_release(done_);
    ++done_;
  }

  Pipeline pipeline_;
  const int steps_, group_ = __shfl_sync(~0u, threadIdx.x / kMatrixThreads, 0);
  typename Pipeline::PipelineState state_, done_;
  char* const memory_ = shared_memory();
};

}  // namespace on_cuda
}  // namespace kf
