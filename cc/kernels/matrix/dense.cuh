// The kernel of dense.h, for Hopper alone.
//
// A block has two warpgroups, which take turns: one multiplies a 128 x 128 tile while the other
// runs its epilogue. One more warp copies the operands. The two blocks of a cluster take
// neighbouring rows, and each copies half of the matrix's tile to both.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/matrix/generation.cuh"
#include "kernels/matrix/tma.cuh"

namespace kf {
inline namespace on_cuda {

template <class T, class Epilogue>
struct DenseKernel {
  static constexpr bool kForward = Epilogue::kForward;
  static constexpr int V = kLanes<T>, kColumns = kForward ? 64 : 128;
  static constexpr int kStages = 6, kBoxBytes = 64 * 128, kStageBytes = 4 * kBoxBytes;
  static constexpr int kStagingBytes = 16 * 256, kThreads = 2 * kWarpgroupThreads + 32;
  static constexpr int kPanelBytes = 6 << 20;
  static constexpr int kSharedBytes = kStages * kStageBytes + 8 * kStagingBytes + kSharedSlack;
  using Pipeline = cutlass::PipelineTmaAsync<kStages>;
  using HalfTiles = TensorMap<T, 64>;

  DenseKernel(const Dense<T>& dense, const Epilogue& epilogue, float* partials)
      : inputs(dense.x, dense.rows, dense.depth, dense.depth, false),
        matrix(kForward
                   ? HalfTiles(dense.matrix, dense.depth, 2 * dense.width, 2 * dense.width, false)
                   : HalfTiles(dense.matrix, dense.width, dense.depth, dense.depth, false)),
        dense(dense),
        epilogue(epilogue),
        partials(partials),
        steps(ceil_div(dense.depth, 64)),
        down(ceil_div(dense.rows, 256)),
        across(ceil_div(dense.width, kColumns)),
        panel(ceil_div(across, ceil_div(int64_t{across} * steps * 2 * kBoxBytes, kPanelBytes))),
        tiles(int64_t{down} * across) {}

  struct Tile {
    int top, left;
  };

  // All rows pass one panel of the matrix, which stays in L2, before the next.
  KF_INLINE Tile tile(int64_t index) const {
    const Division outer = divide(index, int64_t{down} * panel);
    const int first = outer.quotient * panel;
    const Division inner = divide(outer.remainder, min(panel, across - first));
    return {int(inner.quotient * 256 + blockIdx.x % 2 * 128),
            int(first + inner.remainder) * kColumns};
  }

  KF_INLINE void produce(Pipeline pipeline) const {
    const int half = blockIdx.x % 2;
    auto state = cutlass::make_producer_start_state<Pipeline>();
    for (int64_t index = blockIdx.x / 2; index < tiles; index += gridDim.x / 2) {
      const auto [top, left] = tile(index);
      for (int step = 0; step < steps; ++step, ++state) {
        char* stage = shared_memory() + state.index() * kStageBytes;
        uint64_t* filled = pipeline.producer_get_barrier(state);
        pipeline.producer_acquire(state);
        inputs.copy(stage, top, 64 * step, filled);
        const int row = kForward ? 64 * step : left + 64 * half;
        const int column = kForward ? left + dense.width * half : 64 * step;
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&matrix.map, filled, /*both blocks*/ 0b11,
                                               matrix.kCacheHint, stage + (2 + half) * kBoxBytes,
                                               column, row);
      }
    }
  }

  KF_INLINE void consume(Pipeline pipeline, int group) const {
    using cutlass::arch::NamedBarrier;
    const int clusters = gridDim.x / 2;
    typename Pipeline::PipelineState state, previous;
    state += group * steps;
    for (int64_t index = blockIdx.x / 2 + group * clusters; index < tiles; index += 2 * clusters) {
      const Tile at = tile(index);
      float acc[2][64] = {};
      if (index >= clusters) NamedBarrier::sync(2 * kWarpgroupThreads, group);
      for (int step = 0; step < steps; ++step, previous = state, ++state) {
        char* stage = shared_memory() + state.index() * kStageBytes;
        pipeline.consumer_wait(state);
        Hopper::multiply_tiles<T, false, kForward>(acc, stage, stage + 2 * kBoxBytes);
        Hopper::await<1>();
        if (step > 0) pipeline.consumer_release(previous);
      }
      if (index + clusters < tiles) NamedBarrier::arrive(2 * kWarpgroupThreads, 1 - group);
      drain<Hopper>(acc);
      pipeline.consumer_release(previous);
      state += steps;
      Packed<T, 8> rounded[2][8];
      KF_LANES (i, 16) {
        Lanes<float, 8> values;
        KF_LANES (j, 8) values[j] = acc[i / 8][i % 8 * 8 + j];
        rounded[i / 8][i % 8] = pack<T>(values);
      }
      Lanes<float, V> sums = {};
      KF_LANES (m, 2) {
        finish(rounded[m], at.top + 64 * m + threadIdx.x / 32 % 4 * 16, at.left, sums);
      }
      if constexpr (Epilogue::kSums > 0) add_up(sums, at, group);
    }
  }

  KF_INLINE static char* staging_of(int warp) {
    return shared_memory() + kStages * kStageBytes + warp * kStagingBytes;
  }

  // No warp stages again before all four have met for their next turn.
  KF_INLINE void add_up(const Lanes<float, V>& sums, const Tile& at, int group) const {
    __syncwarp();
    store(reinterpret_cast<float*>(staging_of(threadIdx.x / 32)) + threadIdx.x % 32 * V, sums);
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, 2 + group);
    const int column = threadIdx.x % kWarpgroupThreads;
    float total = 0;
    KF_LANES (i, 8) {
      total += reinterpret_cast<float*>(staging_of(4 * group + i / 2))[i % 2 * kColumns + column];
    }
    if (at.left + column >= dense.width) return;
    partials[int64_t{at.top / 128} * dense.width + at.left + column] = total;
  }

  // A warp passes its 16 rows through shared memory, so that each thread gets whole vectors.
  KF_INLINE void finish(const Packed<T, 8> (&rounded)[8], int top, int left,
                        Lanes<float, V>& sums) const {
    constexpr int kPieces = kColumns / V, kRowsAtOnce = 32 / kPieces, kRounds = 16 / kRowsAtOnce;
    const int lane = threadIdx.x % 32, column = left + lane % kPieces * V;
    char* staging = staging_of(threadIdx.x / 32);
    auto staged = [&](int row, int piece) { return staging + row * 128 + swizzled(row, piece); };
    __syncwarp();
    KF_LANES (n, 8) {
      const uint4 bits = rounded[n].unit[0];
      auto* to = reinterpret_cast<cute::uint128_t*>(staged(lane % 16, 2 * n + lane / 16));
      cute::SM90_U32x4_STSM_N::copy(bits.x, bits.y, bits.z, bits.w, *to);
    }
    __syncwarp();
    if (column >= dense.width) return;
    decltype(epilogue.template read<V>(0, 0)) operands[kRounds];
    KF_LANES (i, kRounds) {
      const int row = min(top + i * kRowsAtOnce + lane / kPieces, dense.rows - 1);
      operands[i] = epilogue.template read<V>(row, column);
    }
    KF_LANES (i, kRounds) {
      const int row = i * kRowsAtOnce + lane / kPieces;
      DenseVectors<T, Epilogue> products;
      KF_LANES (half, 1 + kForward) {
        products[half] = {*reinterpret_cast<uint4*>(staged(row, 8 * half + lane % kPieces))};
      }
      if (top + row >= dense.rows) continue;
      epilogue.template apply<V>(top + row, column, operands[i], products, &sums);
    }
  }

  TensorMap<T, 128> inputs;
  HalfTiles matrix;
  Dense<T> dense;
  Epilogue epilogue;
  float* partials;  // one part for every 128 rows
  int steps, down, across, panel;
  int64_t tiles;
};

template <class Method>
__global__ void __launch_bounds__(Method::kThreads, 1)
    dense_kernel(const __grid_constant__ Method method) {
#if __CUDA_ARCH__ == 900
  const auto pipeline =
      make_tma_pipeline<Method::kStages, 2>(Method::kStageBytes, kWarpgroupThreads);
  cute::cluster_sync();
  await_previous_kernel();
  const int group = __shfl_sync(~0u, threadIdx.x / kWarpgroupThreads, 0);
  if (group < 2) {
    method.consume(pipeline, group);
  } else if (cute::elect_one_sync()) {
    method.produce(pipeline);
  }
  __syncwarp();
  cute::cluster_sync();  // the other block may still signal this one
#else
  __trap();
#endif
}

template <class T, class Epilogue>
Partials<float> multiply(const Call& call, Device& device, const Dense<T>& dense,
                         const Epilogue& epilogue) {
  const int parts = Epilogue::kSums * 2 * ceil_div(dense.rows, 256);
  const Partials<float> partials = {device.take<float>(int64_t{parts} * dense.width), parts,
                                    dense.width};
  if (device.planning() || dense.rows == 0) return partials;
  require(current_gpu().code_architecture == 90, "This GEMM needs a Hopper GPU");
  expect_aligned(call);
  using Method = DenseKernel<T, Epilogue>;
  const Method method(dense, epilogue, partials.data);
  const int clusters =
      std::min<int64_t>(method.tiles, ceil_div(current_limits().multiprocessors, 2));
  device.launch_in_clusters(2, dense_kernel<Method>, 2 * clusters, Method::kThreads,
                            Method::kSharedBytes, method);
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
