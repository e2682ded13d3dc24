// The kernel of convolve.h. A block keeps to one tile of columns, and has two kinds of warps.
//
// Eight warps stage the pixels. Eight others multiply, 32 positions each, and run the epilogue. The
// weights stay in shared memory if they fit, and otherwise stream through it.
#pragma once

#include "kernels/convolution/direct.h"
#include "kernels/convolution/epilogue.cuh"
#include "kernels/convolution/steps.cuh"

namespace kf {
inline namespace on_cuda {

constexpr int kWarps = kTilePositions / 32;  // of each kind
constexpr int kMostSteps = 48;               // of a chunk

// What a loader tells the multiplying warp's thread about its position.
struct alignas(8) Position {
  int corner, row;
};

struct ConvolveBarriers {
  StageBarriers pixels[4], weights[kLongestPipeline];
};

// Shared memory holds the weights' stages, the warps' rows, the pixels' stages, and the small
// things. Each stage of pixels starts with the positions.
struct ConvolveJob {
  static constexpr int kPositionBytes = kTilePositions * sizeof(Position);

  // Places everything, once the stages are counted. Returns the bytes of it all.
  int lay_out(int width, int rows_bytes) {
    stage_bytes = kPositionBytes + staging.stage_bytes();
    rows_start = weight_stages * width * 128;
    stages_start = rows_start + kWarps * rows_bytes;
    barriers_start = stages_start + stages * stage_bytes;
    tables_start = barriers_start + sizeof(ConvolveBarriers);
    return tables_start + staging.table_bytes();
  }

  // Call this once the staging is settled.
  void list_pairs(const Walk& walk) {
    auto offset = [&](int i) {
      const int phase = steps.phase_of(i / 8), index = i - 8 * steps.first_step[phase];
      const int distance = staging.tiling.distance(walk.taps[steps.piece(phase, index).tap]);
      return (kPositionBytes + staging.piece_offset(distance, index)) / 16;
    };
    for (int i = 0; i < 4 * steps.of_chunk(); ++i) {
      const int near = offset(2 * i), far = offset(2 * i + 1);
      pairs[i] = near | (staging.tiling.run_pitch ? far - near : far) << 16;
    }
  }

  Staging staging;
  Steps steps;
  int stages, weight_stages;
  int staged_phases;  // after which each stage already holds the chunk that a phase needs
  int stage_bytes, rows_start, stages_start, barriers_start, tables_start;
  const char* weights;
  double* partials;            // a part for each warp
  bool has_zero_weights;       // which the convolution itself lacks
  int tiles_each, tiles_over;  // the tiles divided by gridDim.y, and the remainder
  // For each step of a chunk, its pairs of pieces: where they are from a corner, in units of 16
  // bytes. The first is in the lower half. With a regular tiling the second counts from the first.
  uint32_t pairs[4 * kMostSteps + 1];
};

template <class T, class Gpu, int kWidth, class Prologue, class Epilogue>
struct ConvolveBlock {
  using Generation = Gpu;
  static constexpr int kThreads = 2 * kTilePositions, kStepBytes = kWidth * 128;
  // A wide tile takes registers from the loaders.
  static constexpr bool kWide = kWidth > 64, kMayBeInPlace = Gpu::kAsynchronous && !kWide;
  using Weights = WeightStream<Gpu, kStepBytes>;

  KF_INLINE void run() const {
    init_pipeline(barriers().pixels, job.stages, kWarps, kWarps);
    init_pipeline(barriers().weights, job.weight_stages, 1, kWarps);
    publish<Gpu>();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < kWarps) {
      if constexpr (kWide) Gpu::template set_registers<176, true>();
      in_place() ? multiply<kMayBeInPlace>(warp) : multiply<false>(warp);
    } else {
      if constexpr (kWide) Gpu::template set_registers<80, false>();
      load();
    }
  }

  KF_INLINE void load() const {
    constexpr int kBatch = sizeof(prologue.read(0)) == 16 || !kWide ? 6 : 3;
    const Staging& staging = job.staging;
    const int thread = threadIdx.x - kTilePositions;
    const bool has_groups = staging.widths.group_columns < staging.widths.columns;
    const Loader<T, kWarps, kBatch, Prologue> loader(
        staging, prologue, memory + job.tables_start, thread,
        staging.widths.template first_vector<T>(blockIdx.x * kWidth));
    PipelineState state = {barriers().pixels, job.stages};
    for (int index = blockIdx.y; index < staging.tiling.tiles; index += gridDim.y) {
      const Tiling::Tile tile = staging.tiling.tile(index);
      loader.list(tile);
      for (int phase = 0; phase < job.steps.phases; ++phase) {
        // The blocks that stage the same chunks take turns to write the prologue's output.
        for (int chunk = 0, writer = 0; chunk < job.steps.chunks; ++chunk, state.advance()) {
          char* stage = pixels(state.stage);
          if (phase < job.staged_phases) {
            loader.fill(state, stage + job.kPositionBytes, tile, chunk,
                        phase == 0 && (has_groups || writer == blockIdx.x));
          } else {
            state.await_emptied();
          }
          if (chunk == 0)
            reinterpret_cast<Position*>(stage)[thread] = position(tile, phase, thread);
          state.mark_filled();
          writer = writer + 1 == gridDim.x ? 0 : writer + 1;
        }
      }
    }
  }

  KF_INLINE Position position(const Tiling::Tile& tile, int phase, int thread) const {
    const Tiling& tiling = job.staging.tiling;
    const Tiling::Place place = tiling.locate(tile.first + (thread < tile.positions ? thread : 0));
    const int row = tiling.result_row(place, phase);
    return {16 * tiling.corner(tile, place), thread < tile.positions ? row : -1};
  }

  template <bool kInPlace>
  KF_INLINE void multiply(int warp) const {
    PipelineState state = {barriers().pixels, job.stages};
    WarpEpilogue<T, kWidth, Epilogue> warp_epilogue(epilogue, job.staging.widths.columns,
                                                    rows_of(warp));
    // The previous kernel packs the weights. It lets this one start early, but not before the one
    // before it has ended. So only the warp that reads the weights need wait.
    if (warp == 0) await_previous_kernel();
    const int steps = job.steps.of_tile();
    const char* own_weights = job.weights + uint64_t{blockIdx.x * steps} * kStepBytes;
    Weights weights(barriers().weights, memory, job.weight_stages, own_weights, steps, own_tiles(),
                    warp == 0);
    // Where no stream of weights ties them, one warpgroup starts late, so that it multiplies while
    // the other runs its epilogue.
    bool staggers = !kWide && job.weight_stages == steps && job.steps.chunks == 1;
    if (staggers && warp >= 4) asm volatile("barrier.sync 2, %0;" ::"n"(kTilePositions));
    for (int tile = own_tiles(); tile > 0; --tile) {
      for (int phase = 0; phase < job.steps.phases; ++phase) {
        state.await_filled();
        // A warpgroup has two blocks of 64 positions, and each of its warps 16 of both.
        const auto* blocks =
            reinterpret_cast<const Position*>(pixels(state.stage)) + warp / 4 * 128;
        const int lane = threadIdx.x % 32, own = warp % 4 * 16 + lane % 16;
        const int row = blocks[lane / 16 * 64 + own].row, first = kInPlace ? 0 : own;
        const int corners[] = {blocks[first].corner, blocks[64 + first].corner};
        warp_epilogue.hint(row);
        float acc[2][kWidth / 2] = {};
        if constexpr (kInPlace) {
          accumulate_in_place(acc, corners, phase, state, weights);
        } else {
          accumulate(acc, corners, phase, state, weights);
        }
        if (staggers && warp < 4) asm volatile("barrier.arrive 2, %0;" ::"n"(kTilePositions));
        staggers = false;
        // An operand that is not finite spoils every column of its row, so one column tells.
        const float probe = (acc[0][0] + acc[0][2]) + (acc[1][0] + acc[1][2]);
        const bool is_suspect = job.has_zero_weights && __any_sync(~0u, !isfinite(probe));
        const int count = rows_of(warp).fill(acc, row);
        if (is_suspect) recompute(rows_of(warp), count);
        warp_epilogue.finish(count);
      }
    }
    if constexpr (Epilogue::kSums > 0) {
      const int part = blockIdx.y * kWarps + warp;
      warp_epilogue.write_totals(job.partials +
                                 part * Epilogue::kSums * job.staging.widths.columns);
    }
  }

  // Replaces the rows that are not finite by those of direct.h. Each lane takes a row.
  KF_INLINE void recompute(WarpRows<T, kWidth>& rows, int count) const {
    const Widths& widths = job.staging.widths;
    const int lane = threadIdx.x % 32, left = blockIdx.x * kWidth;
    // The first column that this lane has yet to look at.
    int next = lane < count && !isfinite(widen(*rows.at(lane, 0))) ? left : INT_MAX;
    KF_UNROLL_BY(1)
    for (int first = left; first < left + kWidth; first += 32) {
      const bool is_open = first + lane < widths.columns && !direct.has_nan_weight(first + lane);
      KF_UNROLL_BY(1)
      for (unsigned open = __ballot_sync(~0u, is_open); open; open &= open - 1) {
        const int column = first + __ffs(open) - 1;
        if (column < next) continue;
        const auto element = direct(prologue, rows.rows[lane], column);
        *rows.at(lane, column - left) = narrow<T>(element.value);
        if (element.reads_nan) next = (column / widths.group_columns + 1) * widths.group_columns;
      }
    }
    __syncwarp();
  }

  // A beat has both of a warp's 16-row blocks, or for a wide tile one. Then a step takes two
  // rounds.
  KF_INLINE void accumulate(float (&acc)[2][kWidth / 2], const int (&corners)[2], int phase,
                            PipelineState& state, Weights& weights) const {
    constexpr int kBlocks = kWide ? 1 : 2, kRounds = 2 / kBlocks, kDepth = 2 * kBlocks;
    const int first = job.steps.first_step[phase] * kRounds;
    const int end = job.steps.first_step[phase + 1] * kRounds;
    const int half = threadIdx.x % 32 < 16 ? 0x4410 : 0x4432;
    Fragment left[kBeats][kBlocks];
    Gpu::settle(acc);
    for (int chunk = 0; chunk < job.steps.chunks; ++chunk, state.advance()) {
      const char *stage = pixels(state.stage), *right;
      auto load = [&](int round, int beat) {
        const int offset = 16 * __byte_perm(job.pairs[round * kDepth + beat / kRounds], 0, half);
        KF_LANES (m, kBlocks) {
          const char* from = stage + corners[beat % kRounds + m] + offset;
          load_fragment(left[beat][m], from);
        }
      };
      state.await_filled();
      if (first < end) load(first, 0);
      KF_UNROLL_BY(1)
      for (int round = first; round < end; ++round) {
        const int part = round % unsigned{kRounds};
        KF_LANES (beat, kBeats) {
          load(round + (beat + 1) / kBeats, (beat + 1) % kBeats);
          if (beat == 0 && part == 0) right = weights.await();
          Gpu::start();
          Gpu::template multiply<T, false>(kBlocks, acc + beat % kRounds, left[beat], right,
                                           part * kDepth + beat / kRounds);
          Gpu::commit();
          Gpu::template await<2>();
          if (beat == 1 && part == 0) weights.release_previous();
        }
        if (part == kRounds - 1) weights.advance();
      }
      state.mark_emptied();
    }
    drain<Gpu>(acc);
  }

  // With a regular tiling, wgmma reads the pixels itself, which spares shared memory's bandwidth.
  KF_INLINE bool in_place() const { return kMayBeInPlace && job.staging.tiling.run_pitch; }

  KF_INLINE void accumulate_in_place(float (&acc)[2][kWidth / 2], const int (&corners)[2],
                                     int phase, PipelineState& state, Weights& weights) const {
    const int first = job.steps.first_step[phase], end = job.steps.first_step[phase + 1];
    Gpu::settle(acc);
    for (int chunk = 0; chunk < job.steps.chunks; ++chunk, state.advance()) {
      const uint32_t stage = cute::cast_smem_ptr_to_uint(pixels(state.stage));
      // All lanes agree, but only after a reduction does the compiler know it.
      const uint32_t starts[] = {__reduce_max_sync(~0u, (stage + corners[0]) / 16),
                                 __reduce_max_sync(~0u, (stage + corners[1]) / 16)};
      state.await_filled();
      Gpu::see_writes();
      KF_UNROLL_BY(1)
      for (int step = first; step < end; ++step, weights.advance()) {
        const char* right = weights.await();
        Gpu::start();
        KF_LANES (i, 8) {
          Gpu::template multiply_in_place<T>(acc[i % 2],
                                             starts[i % 2] + job.pairs[4 * step + i / 2],
                                             job.staging.tiling.run_pitch, right, i / 2);
        }
        Gpu::commit();
        Gpu::template await<1>();
        weights.release_previous();
      }
      Gpu::template await<0>();
      state.mark_emptied();
    }
    Gpu::settle(acc);
  }

  KF_INLINE int own_tiles() const { return job.tiles_each + (blockIdx.y < job.tiles_over); }
  KF_INLINE char* pixels(int stage) const {
    return memory + job.stages_start + stage * job.stage_bytes;
  }
  KF_INLINE WarpRows<T, kWidth>& rows_of(int warp) const {
    return reinterpret_cast<WarpRows<T, kWidth>*>(memory + job.rows_start)[warp];
  }
  KF_INLINE ConvolveBarriers& barriers() const {
    return *reinterpret_cast<ConvolveBarriers*>(memory + job.barriers_start);
  }

  const ConvolveJob& job;
  const Prologue& prologue;
  const Epilogue& epilogue;
  const Direct<T>& direct;
  char* const memory = held_shared_memory();
};

}  // namespace on_cuda
}  // namespace kf
