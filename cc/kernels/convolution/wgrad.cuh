// The kernel of wgrad.h. The depth of its products is the positions.
//
// A block keeps the sums for all the taps of one chunk of channels and one tile of columns in
// registers, over its share of the tiles. Four warps load, and three warpgroups multiply. Eight
// pieces make the 64 rows of one product, and the warpgroups take such bands in turn.
#pragma once

#include "kernels/convolution/loader.cuh"

namespace kf {
inline namespace on_cuda {

constexpr int kWarpgroups = 3;
// How many bands fit in a warpgroup's registers.
constexpr int bands_at(int width) { return width == 64 ? 3 : 5; }

// A stage holds the tile's gradients, each position's corner, and the staged pixels. The
// corners are in the order [64 positions][row of a product][product].
struct ConvWgradJob {
  // Places everything, once the stages are counted. Returns the bytes of it all.
  int lay_out() {
    depth = ceil_div(staging.tiling.rows, 64) * 64;
    stage_bytes = ceil_div(pixels_start() + staging.stage_bytes(), 1024) * 1024;
    barriers_start = stages * stage_bytes,
    tables_start = barriers_start + stages * sizeof(StageBarriers);
    return tables_start + staging.table_bytes();
  }
  KF_ANYWHERE int corners_start() const { return depth * 128; }
  KF_ANYWHERE int pixels_start() const { return depth * (128 + 4); }

  Staging staging;
  int taps, chunks, stages;
  int depth, stage_bytes, barriers_start, tables_start;
  const void* grad;
  Partials<float> partials;
  uint16_t distances[kMostTaps];
};

template <class T, class Gpu, int kWidth, class Prologue>
struct ConvWgradBlock {
  using Generation = Gpu;
  static constexpr int V = kLanes<T>, kLoaders = 4, kMultipliers = 4 * kWarpgroups;
  static constexpr int kThreads = 32 * (kMultipliers + kLoaders);

  KF_INLINE void run() const {
    init_pipeline(barriers(), job.stages, kLoaders, kMultipliers);
    __syncthreads();
    await_previous_kernel();
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (group < kWarpgroups) {
      Gpu::template set_registers<136, true>();
      const int bands = ((job.taps << job.staging.log_planes) + 7) / 8;
      multiply_bands<bands_at(kWidth)>((bands + kWarpgroups - 1 - group) / kWarpgroups, group);
    } else {
      Gpu::template set_registers<104, false>();
      load();
    }
  }

  KF_INLINE int left() const { return blockIdx.x / job.chunks * kWidth; }
  KF_INLINE int first_vector() const {
    const int chunk = blockIdx.x % job.chunks;
    return job.staging.widths.template first_vector<T>(left()) + (chunk << job.staging.log_planes);
  }

  KF_INLINE void load() const {
    const int thread = threadIdx.x - 32 * kMultipliers;
    Loader<T, kLoaders, 11, Prologue> loader(job.staging, prologue, memory + job.tables_start,
                                             thread, first_vector());
    PipelineState state = {barriers(), job.stages};
    const Tiling& tiling = job.staging.tiling;
    for (int index = blockIdx.y; index < tiling.tiles; index += gridDim.y) {
      const Tiling::Tile tile = tiling.tile(index);
      char* stage = memory + state.stage * job.stage_bytes;
      loader.list(tile);
      copy_gradients(state, stage, tile, thread);
      loader.fill(state, stage + job.pixels_start(), tile, 0, false);
      cute::cp_async_wait<0>();
      state.mark_filled();
      state.advance();
    }
  }

  // A position that has no result gets zeros.
  KF_INLINE void copy_gradients(const PipelineState& state, char* stage, const Tiling::Tile& tile,
                                int thread) const {
    constexpr int kPieces = kWidth / V, kEach = kTilePositions / (32 * kLoaders);
    const Tiling& tiling = job.staging.tiling;
    const int lane = thread % 32, columns = job.staging.widths.columns;
    const int column = left() + lane % kPieces * V;
    const T* grad = static_cast<const T*>(job.grad) + min(column, columns - V);
    int corners[kEach], rows[kEach];
    KF_LANES (n, kEach) {
      const int i = thread + 32 * kLoaders * n;
      const Tiling::Place place = tiling.locate(tile.first + min(i, tile.positions - 1));
      corners[n] = 16 * tiling.corner(tile, place);
      rows[n] = tiling.result_row(place, 0) | (i < tile.positions ? 0 : -1);
    }
    state.await_emptied();
    KF_LANES (n, kEach) {
      const int i = thread + 32 * kLoaders * n;
      if (i >= job.depth) break;
      reinterpret_cast<int*>(stage + job.corners_start())[i / 64 * 64 + i % 16 * 4 + i / 16 % 4] =
          corners[n];
      int others[kPieces];
      KF_LANES (r, kPieces)
        others[r] = __shfl_sync(~0u, rows[n], r * (32 / kPieces) + lane / kPieces);
      KF_LANES (r, kPieces) {
        copy_async(stage + swizzled(i - lane + r * (32 / kPieces) + lane / kPieces, lane % kPieces),
                   grad + uint64_t(unsigned(max(others[r], 0))) * unsigned(columns),
                   others[r] >= 0);
      }
    }
    cute::cp_async_fence();
  }

  template <int kMost>
  KF_INLINE void multiply_bands(int count, int group) const {
    if (count == kMost) return multiply<kMost>(group);
    if constexpr (kMost > 0) multiply_bands<kMost - 1>(count, group);
  }

  // The first of the two pieces that this warp has of its warpgroup's m-th band.
  KF_INLINE static int first_piece(int group, int m) {
    return 8 * (m * kWarpgroups + group) + threadIdx.x / 32 % 4 * 2;
  }

  template <int kBands>
  KF_INLINE void multiply(int group) const {
    constexpr int kHeld = std::max(kBands, 1);
    const int lane = threadIdx.x % 32;
    int offsets[kHeld];
    KF_LANES (m, kBands) {
      const int piece = first_piece(group, m) + lane / 8 % 2;
      const int tap = min(piece >> job.staging.log_planes, job.taps - 1);
      offsets[m] = job.pixels_start() + job.staging.piece_offset(job.distances[tap], piece);
    }
    float acc[kHeld][kWidth / 2] = {};
    PipelineState state = {barriers(), job.stages};
    for (int tile = blockIdx.y; tile < job.staging.tiling.tiles; tile += gridDim.y) {
      state.await_filled();
      if constexpr (kBands > 0) accumulate(acc, offsets, memory + state.stage * job.stage_bytes);
      state.mark_emptied();
      state.advance();
    }
    KF_LANES (i, 2 * kBands) write(acc[i / 2] + i % 2 * 2, first_piece(group, i / 2) + i % 2);
  }

  // A pass takes 64 positions. For wgmma a beat is one band, and for mma.sync all of them, which
  // share the loads of the right operand. That has no registers to load ahead.
  template <int kBands>
  KF_INLINE void accumulate(float (&acc)[kBands][kWidth / 2], const int (&offsets)[kBands],
                            const char* stage) const {
    constexpr int kBlocks = Gpu::kAsynchronous ? 1 : kBands, kEach = kBands / kBlocks;
    constexpr int kAhead = Gpu::kAsynchronous ? 1 : 0, kLength = 4 * kEach;
    const int lane = threadIdx.x % 32, passes = job.depth / 64;
    const int* listed =
        reinterpret_cast<const int*>(stage + job.corners_start()) + (lane / 16 * 8 + lane % 8) * 4;
    auto corners_of = [&](int pass) {
      return bit_cast<Lanes<int, 4>>(fetch<4>(listed + 64 * min(pass, passes - 1)));
    };
    Fragment left[kBeats][kBlocks];
    auto load = [&](int beat, const Lanes<int, 4>& corners) {
      KF_LANES (m, kBlocks) {
        const char* from = stage + corners[beat / kEach] + offsets[beat % kEach + m];
        load_fragment<true>(left[beat % kBeats][m], from);
      }
    };
    auto corners = corners_of(0);
    Gpu::see_writes();
    Gpu::settle(acc);
    KF_LANES (beat, kAhead) load(beat, corners);
    KF_UNROLL_BY(1)
    for (int pass = 0; pass < passes; ++pass) {
      const auto next = corners_of(pass + 1);
      KF_LANES (beat, kLength) {
        load((beat + kAhead) % kLength, beat + kAhead < kLength ? corners : next);
        Gpu::start();
        Gpu::template multiply<T, true>(kBlocks, acc + beat % kEach, left[beat % kBeats], stage,
                                        4 * pass + beat / kEach);
        Gpu::commit();
        Gpu::template await<1>();
      }
      corners = next;
    }
    drain<Gpu>(acc);
  }

  // Stores this thread's pairs of columns for one channel of a piece, where a weight joins the two.
  KF_INLINE void write(const float* acc, int piece) const {
    const Widths& w = job.staging.widths;
    const int tap = piece >> job.staging.log_planes, plane = piece & (job.staging.planes() - 1);
    const int channel = (first_vector() + plane) * V + threadIdx.x % 32 / 4;
    if (tap >= job.taps || channel >= w.channels) return;
    const int first = channel / w.group_channels * w.group_columns;
    float* to = job.partials.data + blockIdx.y * job.partials.channels +
                w.weight_index(tap, channel, first);
    KF_LANES (n, kWidth / 8) {
      const unsigned own = left() + 8 * n + threadIdx.x % 4 * 2 - first;
      if (own < w.group_columns) store<float, 2>(to + own, {acc[4 * n], acc[4 * n + 1]});
    }
  }

  KF_INLINE StageBarriers* barriers() const {
    return reinterpret_cast<StageBarriers*>(memory + job.barriers_start);
  }

  const ConvWgradJob& job;
  const Prologue& prologue;
  char* const memory = held_shared_memory();
};

// The widest chunks whose bands fit in the registers, and the longest tiles of which two fit.
template <class T>
ConvWgradJob size_wgrad(const Walk& walk, int width) {
  const int taps = walk.taps.size(), vectors = walk.widths.vectors<T>(width);
  int log_planes = 3;
  while (log_planes > 0 && (taps << log_planes > 8 * kWarpgroups * bands_at(width) ||
                            vectors <= 1 << (log_planes - 1))) {
    --log_planes;
  }
  for (int rows = kTilePositions; rows > 0;) {
    const int bytes =
        shared_room() - 2 * (std::max(rows, 64) * (128 + 4) + 1024 + sizeof(StageBarriers));
    if (const auto tiling = Tiling::best(walk, rows, Staging::room(bytes, 2, log_planes), false)) {
      const int chunks = ceil_div(vectors, 1 << log_planes);
      ConvWgradJob job = {{*tiling, walk.widths, log_planes}, taps, chunks, 2};
      const int spare = shared_room() - job.lay_out();
      job.stages += spare >= job.stage_bytes + int{sizeof(StageBarriers)};
      for (int i = 0; i < taps; ++i) job.distances[i] = tiling->distance(walk.taps[i]);
      return job;
    }
    if (rows > 64 || log_planes == 0) {
      rows /= 2;
    } else {
      --log_planes;
    }
  }
  throw std::runtime_error("CUDA: the GPU's shared memory has no room for this window");
}

template <class T, class Prologue>
Partials<float> conv_wgrad(const Call& call, Device& device, const Walk& walk,
                           const Prologue& prologue) {
  // All the parts together stay near 20 MB.
  const int64_t size = call.shape("weight").count();
  const int most =
      std::min({ceil_div(walk.positions(), 64), (5 << 20) / size + 1, int64_t{kMostBlocks}});
  Partials<float> partials = {device.take<float>(most * size), 0, size};
  if (device.planning() || walk.positions() == 0) return partials;

  auto launch = [&](auto gpu, auto tile) {
    constexpr int kWidth = decltype(tile)::value;
    using Block = ConvWgradBlock<T, decltype(gpu), kWidth, Prologue>;
    ConvWgradJob job = size_wgrad<T>(walk, kWidth);
    const int across = ceil_div(walk.widths.columns, kWidth) * job.chunks;
    const int filling = std::max(1, current_limits().multiprocessors / across);
    partials.parts = std::min({filling, most, job.staging.tiling.tiles});
    job.grad = call.data<T>("grad"), job.partials = partials;
    const int bytes = job.lay_out() + kSharedSlack;
    auto members = cute::make_tuple(job, prologue);
    device.launch(convolution_kernel<Block, decltype(members)>, dim3(across, partials.parts),
                  Block::kThreads, bytes, members);
  };
  const int wanted = call.integer("tile") ? call.integer("tile") : walk.widths.group_columns;
  const bool wide = wanted > 32 && walk.taps.size() <= 8 * kWarpgroups * bands_at(64);
  with_generation</*kHasTuring=*/false>(
      call, [&](auto gpu) { wide ? launch(gpu, Width<64>{}) : launch(gpu, Width<32>{}); });
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
