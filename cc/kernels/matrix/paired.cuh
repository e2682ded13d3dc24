// The main loop of a product on Hopper: a warp that copies by TMA, and two warpgroups that
// multiply.
//
// Their tiles lie side by side and share the inputs, or are stacked and share the weights.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/matrix/pipelines.cuh"

#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace kf {
inline namespace on_cuda {

template <class T, int kTileWidth>
class PairedPipeline {
 public:
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900, kHeldRegisters = 0;
  static constexpr int kWidth = kTileWidth, kWarpgroups = 2, kSlots = 4;
  static constexpr int kConsumers = kWarpgroups * kMatrixThreads;
  static constexpr bool kSharesConstants = true;

  struct Layout {
    Layout(const Product<T>& product, bool stacked)
        : stacked(stacked), rows(kTileRows << stacked), columns(kWidth << !stacked) {
      const Factors<T>& f = product.factors;
      first = tensor_map(f.first.input, f.rows, f.first.width, rows, f.first.pitch);
      second = f.second.width ? tensor_map(f.second.input, f.rows, f.second.width, rows) : first;
      weights =
          tensor_map(product.weights, product.padded_columns, product.steps * kStep<T>, columns);
    }
    KF_ANYWHERE int slot_bytes() const { return (rows + columns) * 128; }

    CUtensorMap first, second, weights;
    int stacked, rows, columns;  // of a block's two tiles
  };

  // The whole block makes it.
  KF_INLINE PairedPipeline(const Product<T>& product, const Layout& layout)
      : layout_(layout), ring_(make_ring()), steps_(product.steps) {
    __syncthreads();
  }

  KF_INLINE Share share() const {
    return {int(blockIdx.x * layout_.columns + !layout_.stacked * group_ * kWidth),
            int(blockIdx.y * layout_.rows + layout_.stacked * group_ * kTileRows),
            int(gridDim.y * layout_.rows)};
  }

  // Where a slot always holds the same step, its weights are copied only once.
  KF_INLINE void produce(const Product<T>& product) {
    auto turn = cutlass::make_producer_start_state<Ring>();
    for (Cursor<T> cursor(product, layout_.rows); cursor.more(); cursor.advance(), ++turn) {
      char* to = memory_ + turn.index() * layout_.slot_bytes();
      uint64_t* arrived = ring_.producer_get_barrier(turn);
      ring_.producer_acquire(turn);
      if (kSlots % steps_ != 0 || turn.count() < kSlots) {
        ring_.producer_expect_transaction(turn, layout_.columns * 128);
        copy_box(to + layout_.rows * 128, layout_.weights, blockIdx.x * layout_.columns,
                 cursor.step * kStep<T>, arrived);
      }
      copy_box(to, cursor.in_first() ? layout_.first : layout_.second, cursor.row,
               cursor.input_column(), arrived);
    }
  }

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue& epilogue, int top, int index) {
    char* slot = memory_ + turn_.index() * layout_.slot_bytes();
    char* inputs = slot + layout_.stacked * group_ * kTileRows * 128;
    char* weights = slot + (layout_.rows + !layout_.stacked * group_ * kWidth) * 128;
    ring_.consumer_wait(turn_);
    if constexpr (kHasPrologue<Epilogue>) {
      // Side by side, each warpgroup rewrites half of the rows.
      KF_UNROLL_BY(1)
      for (int half = layout_.stacked ? 0 : group_; half < 2; half += 2 - layout_.stacked) {
        rewrite_inputs<T, 64>(inputs + half * 64 * 128, epilogue, top + 64 * half, index);
      }
      cutlass::arch::fence_view_async_shared();
      layout_.stacked ? cutlass::arch::NamedBarrier::sync(kMatrixThreads, 1 + group_) : sync();
    }
    start_wgmma<T, cute::GMMA::Major::K, kWidth, kStep<T>>(acc, inputs, weights);
    ++turn_;
    // A slot is given back once the next step's products are under way.
    if (index > 0) release<1>();
    if (index + 1 == steps_) release<0>();
  }

  KF_INLINE static void settle(float (&acc)[2][kWidth / 2]) { await_wgmma(acc); }
  KF_INLINE static void sync() { cutlass::arch::NamedBarrier::sync(kConsumers, 0); }

 private:
  using Ring = cutlass::PipelineTmaAsync<kSlots>;

  KF_INLINE Ring make_ring() const {
    __shared__ uint64_t barriers[2 * kSlots];
    typename Ring::Params params;
    params.role =
        threadIdx.x < kConsumers ? Ring::ThreadCategory::Consumer : Ring::ThreadCategory::Producer;
    params.is_leader = threadIdx.x == kConsumers;
    params.num_consumers = kConsumers;
    params.transaction_bytes = layout_.rows * 128;
    return Ring(reinterpret_cast<typename Ring::SharedStorage&>(barriers), params,
                cute::Shape<cute::_1, cute::_1, cute::_1>{});
  }

  template <int kPending>
  KF_INLINE void release() {
    cute::warpgroup_wait<kPending>();
    ring_.consumer_release(done_);
    ++done_;
  }

  const Layout& layout_;
  Ring ring_;
  const int steps_, group_ = __shfl_sync(~0u, threadIdx.x / kMatrixThreads, 0);
  typename Ring::PipelineState turn_, done_;
  char* const memory_ = shared_memory();
};

}  // namespace on_cuda
}  // namespace kf
