// The main loop of a GEMM, for every generation of GPU.
//
// A block walks down one column of tiles. Copies run ahead across tiles, so they stay in flight
// during an epilogue. A stage holds one step's inputs, and then its weights.
#pragma once

#include "kernels/matrix/pipelines.cuh"
#include "kernels/matrix/weights.h"

namespace kf {
inline namespace on_cuda {

constexpr int kTileRows = 128, kInputBytes = kTileRows * 128;

template <class T, class Gpu, int kColumns>
struct GemmSource {
  static constexpr int kStageBytes = kInputBytes + kColumns * 128;

  struct Operands {
    // Where a stage always holds the same step, its weights are copied only once.
    Operands(const GemmProblem<T>& p, bool has_low_part, int stages, int blocks_down)
        : first(of(p.factors.first, p.factors.rows, !has_low_part)),
          second(p.factors.second.width ? of(p.factors.second, p.factors.rows, true) : first),
          weights(p.weights, p.padded_columns, p.steps * kStep<T>, p.steps * kStep<T>, true),
          weights_until(stages % p.steps ? INT_MAX : stages / p.steps * blocks_down * kTileRows) {}

    static Matrix<Gpu, T, kTileRows> of(const Factor<T>& factor, int64_t rows, bool rounds) {
      return {factor.input, rows, factor.width, factor.pitch, rounds};
    }

    Matrix<Gpu, T, kTileRows> first, second;
    Matrix<Gpu, T, kColumns> weights;
    int weights_until;  // a row
  };

  KF_INLINE bool more() const { return row < problem.factors.rows; }
  KF_INLINE void advance() {
    if (++step == problem.steps) step = 0, row += gridDim.y * kTileRows;
  }

  // A split second factor is walked twice.
  template <class Copy>
  KF_INLINE void boxes(const Copy& copy) const {
    const int later = step - problem.factors.first.steps(), phase = problem.factors.second.steps();
    const int own = later < 0 ? step : later < phase ? later : later - phase;
    copy(0, later < 0 ? operands.first : operands.second, row, own * kStep<T>);
    if (int(row) >= operands.weights_until) return;
    copy(kInputBytes, operands.weights, blockIdx.x * kColumns, step * kStep<T>);
  }

  const GemmProblem<T> problem;
  const Operands& operands;
  int64_t row = blockIdx.y * kTileRows;
  int step = 0;
};

// On a Hopper two warpgroups can multiply the same inputs, for tiles side by side. A third one then
// copies. It gives them its registers, in which they hold their epilogue's operands a tile ahead.
template <class T, class Generation, int kTileWidth, int kGroups = 1>
class Mainloop {
 public:
  static constexpr int kWidth = kTileWidth, kWarpgroups = kGroups;
  static constexpr int kConsumers = kGroups > 1 ? kGroups * kWarpgroupThreads : 0;
  static constexpr int kThreads = kConsumers + kWarpgroupThreads;
  using Gpu = Generation;
  using Source = GemmSource<T, Gpu, kGroups * kWidth>;
  using Pipeline = BoxPipeline<Gpu, Source, 2 + kGroups, kConsumers>;

  KF_INLINE Mainloop(const Source& source, int stages)
      : pipeline_(source, stages),
        steps_(source.problem.steps),
        first_steps_(source.problem.factors.first.steps()) {}

  KF_INLINE int left() const { return (blockIdx.x * kGroups + group_) * kWidth; }
  KF_INLINE void produce() { pipeline_.produce(); }
  KF_INLINE static void sync() {
    kGroups > 1 ? cutlass::arch::NamedBarrier::sync(kConsumers, 0) : __syncthreads();
  }

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue& epilogue, int top, int index) {
    char* inputs = pipeline_.acquire();
    char* weights = inputs + kInputBytes + group_ * kWidth * 128;
    if constexpr (kHasPrologue<Epilogue>) rewrite(inputs, epilogue.prologue, top, index);
    const bool splits = kHasLowPart<Epilogue> && index < first_steps_;
    if (Gpu::kAsynchronous || !splits) Gpu::template multiply_tiles<T, false>(acc, inputs, weights);
    if constexpr (kHasLowPart<Epilogue>) {
      if (splits) add_low_parts(acc, inputs, weights);
    }
    // Where products take their time, a stage is released once the next step's are under way.
    if (Gpu::kAsynchronous && index > 0) Gpu::template await<1>(), pipeline_.release();
    if (!Gpu::kAsynchronous || index + 1 == steps_) Gpu::template await<0>(), pipeline_.release();
  }

 private:
  KF_INLINE static void rewrite(char* inputs, const Prologue<T>& prologue, int top, int index) {
    const int piece = threadIdx.x % 8, row = threadIdx.x / 8;
    const int own = index - prologue.first_step, phase = ceil_div(prologue.width, kStep<T>);
    if (own < 0) return;
    const int column = (own < phase ? own : own - phase) * kStep<T> + piece * kLanes<T>;
    prologue.template rewrite<kTileRows / 16, 16>(inputs + swizzled(row, piece), 16 * 128,
                                                  prologue.prepare(column), top + row);
    publish<Gpu>();
  }

  // Through registers, half of the step at a time. mma.sync takes the high parts along.
  KF_INLINE static void add_low_parts(float (&acc)[2][kWidth / 2], char* inputs, char* weights) {
    KF_LANES (half, 2) {
      Fragment a[2][2];
      KF_LANES (k, 2) load_blocks<false>(a[k], inputs, 2 * half + k);
      if constexpr (Gpu::kAsynchronous) {
        KF_LANES (i, 16) a[i / 8][i / 4 % 2][i % 4] = low_part(a[i / 8][i / 4 % 2][i % 4]);
        KF_LANES (k, 2) Gpu::settle(a[k]);
        Gpu::start();
        KF_LANES (k, 2) Gpu::template multiply<T, false>(2, acc, a[k], weights, 2 * half + k);
        Gpu::commit();
        drain<Gpu>(acc);
      } else {
        multiply_split(acc, a, weights, 2 * half);
      }
    }
  }

  Pipeline pipeline_;
  const int steps_, first_steps_;
  const int group_ = kGroups > 1 ? __shfl_sync(~0u, threadIdx.x / kWarpgroupThreads, 0) : 0;
};

}  // namespace on_cuda
}  // namespace kf
