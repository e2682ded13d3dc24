// The loop of groups.h on a GPU, which reads memory once where it can.
//
// A slab is a few whole groups of one sample. A block holds it in shared memory between the two
// passes. On Hopper a cluster of up to eight blocks may share it, each with a run of its pixels.
#pragma once

#include <cooperative_groups.h>
#include <cuda_pipeline_primitives.h>

#include <numeric>
#include <optional>

namespace kf {
inline namespace on_cuda {

constexpr int kSlabWarps = kThreads / 32;

// A warp takes `down` pixels at once, each of `across` vectors. A thread goes through at most
// `rounds` of those, and holds the first `held`.
struct Slabs {
  int width, across, down, blocks, rounds, held;
};

template <class Stage>
struct SlabBlock {
  using T = typename Stage::Element;
  using Sums = Lanes<double, Stage::kSums>;
  static constexpr int V = kLanes<T>, kSums = Stage::kSums, kTerms = Stage::kTerms;
  // What shared memory has for each channel, before the held vectors.
  static constexpr int kChannelBytes =
      2 * sizeof(Sums) + (kSlabWarps * kSums + kTerms) * sizeof(float);

  KF_INLINE SlabBlock(const Stage& stage, const Slabs& slabs, char* memory)
      : stage(stage),
        slabs(slabs),
        rank(blockIdx.x % slabs.blocks),
        first(blockIdx.x / slabs.blocks * slabs.width),
        column(threadIdx.x % 32 % slabs.across * V),
        of_block(reinterpret_cast<Sums*>(memory)),
        settled(of_block + slabs.width),
        of_warps(reinterpret_cast<float*>(settled + slabs.width)),
        terms(of_warps + kSlabWarps * kSums * slabs.width),
        held(reinterpret_cast<Packed<T, V>*>(terms + kTerms * slabs.width) + threadIdx.x) {
    const int height = kSlabWarps * slabs.down, row = threadIdx.x % 32 / slabs.across;
    const int pixel = rank * slabs.rounds * height + threadIdx.x / 32 * slabs.down + row;
    const int left = row < slabs.down ? max(int(stage.samples.pixels) - pixel, 0) : 0;
    rounds = min(slabs.rounds, (left + height - 1) / height);
    start = stage.offset(pixel, first + column);
    pitch = int64_t{height} * stage.samples.channels.divisor;
  }

  KF_INLINE void run() const {
    for (int round = 0, slot = 0; round < min(rounds, slabs.held); ++round) {
      KF_LANES (i, Stage::kSources) {
        if (!stage.has(i)) continue;
        __pipeline_memcpy_async(held + slot, stage.sources[i] + start + round * pitch, 16);
        slot += kThreads;
      }
    }
    __pipeline_commit();
    const auto constants = stage.template prepare<V>(first + column);
    Lanes<float, V> sums[kSums] = {};
    each([&](int64_t, const auto& operands) { stage.template add<V>(constants, operands, sums); });
    add_up_block(sums);
    find_terms();
    Lanes<Lanes<float, V>, kTerms> own;
    KF_LANES (i, kTerms) own[i] = load<V>(terms + i * slabs.width + column);
    each([&](int64_t at, const auto& operands) {
      stage.template write<V>(at, constants, own, operands);
    });
#if __CUDA_ARCH__ >= 900
    cooperative_groups::this_cluster().barrier_wait();  // until no block reads this one's sums
#endif
  }

  // What is not held comes first, while the copies are under way. L2 has it the second time.
  template <class Body>
  KF_INLINE void each(const Body& body) const {
    KF_UNROLL_BY(1)
    for (int round = slabs.held; round < rounds; round += 2) {
      const int64_t at = start + round * pitch, next = round + 1 < rounds ? at + pitch : at;
      const auto one = stage.template read<V>(at), other = stage.template read<V>(next);
      body(at, one);
      if (next != at) body(next, other);
    }
    __pipeline_wait_prior(0);
    KF_UNROLL_BY(1)
    for (int round = 0, slot = 0; round < min(rounds, slabs.held); ++round) {
      typename Stage::template Operands<V> operands = {};
      KF_LANES (i, Stage::kSources) {
        if (stage.has(i)) operands[i] = held[slot], slot += kThreads;
      }
      body(start + round * pitch, operands);
    }
  }

  KF_INLINE void add_up_block(Lanes<float, V> (&sums)[kSums]) const {
    const int lane = threadIdx.x % 32;
    for (int distance = slabs.across; distance < 32; distance *= 2) {
      KF_LANES (i, kSums * V) {
        const float other = __shfl_down_sync(~0u, sums[i / V][i % V], distance);
        if (lane + distance < 32) sums[i / V][i % V] += other;
      }
    }
    KF_LANES (s, kSums) {
      float* to = of_warps + (threadIdx.x / 32 * kSums + s) * slabs.width + column;
      if (lane < slabs.across) store(to, sums[s]);
    }
    __syncthreads();
    if (threadIdx.x >= slabs.width) return;
    Sums total = {};
    KF_LANES (i, kSlabWarps * kSums) total[i % kSums] += of_warps[i * slabs.width + threadIdx.x];
    of_block[threadIdx.x] = total;
  }

  // A thread takes one channel. Every block of a cluster finds the same terms.
  KF_INLINE void find_terms() const {
    const int channel = threadIdx.x;
    Sums total = {};
#if __CUDA_ARCH__ >= 900
    const auto cluster = cooperative_groups::this_cluster();
    cluster.sync();
    KF_LANES (other, 8) {
      if (other >= slabs.blocks || channel >= slabs.width) continue;
      const Sums theirs = cluster.map_shared_rank(of_block, other)[channel];
      KF_LANES (s, kSums) total[s] += theirs[s];
    }
    cluster.barrier_arrive();
#else
    if (channel < slabs.width) total = of_block[channel];
#endif
    if (channel < slabs.width) settled[channel] = stage.settle(first + channel, total);
    __syncthreads();
    if (channel < slabs.width) {
      const auto totals = stage.merge(settled + channel / stage.size * stage.size);
      const auto found = stage.terms(first + channel, settled[channel], totals, rank == 0);
      KF_LANES (i, kTerms) terms[i * slabs.width + channel] = found[i];
    }
    __syncthreads();
  }

  const Stage& stage;
  const Slabs& slabs;
  const int rank, first, column;
  Sums *const of_block, *const settled;
  float *const of_warps, *const terms;
  Packed<T, V>* const held;
  int rounds;
  int64_t start, pitch;
};

template <class Stage>
__global__ void __launch_bounds__(kThreads, Stage::kSources > 2 ? 2 : 3)
    slabs_kernel(const __grid_constant__ Stage stage, const __grid_constant__ Slabs slabs) {
  extern __shared__ uint4 slab_memory[];
  await_previous_kernel();
  SlabBlock<Stage>(stage, slabs, reinterpret_cast<char*>(slab_memory)).run();
}

inline int knob(const char* name, int otherwise) {  // TUNING
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

// Two blocks share a multiprocessor, so that one copies while the other computes.
template <class Block>
std::optional<Slabs> cut_into_slabs(const Samples& samples, int group, int round_bytes) {
  constexpr int V = Block::V;
  const int kFewestVectors = knob("KF_NARROW", 4), kWideEnough = knob("KF_WIDE", 8);
  const int kRounds = knob("KF_ROUNDS", 8), kOver = knob("KF_OVER", 2);
  const int channels = samples.channels.divisor, unit = std::lcm(group, V);
  const int most_blocks = current_gpu().code_architecture == 90 ? knob("KF_BLOCKS", 8) : 1;
  const Limits limits = current_limits();
  std::optional<Slabs> best;
  for (int width = unit; width <= std::min(channels, 32 * V); width += unit) {
    const int across = width / V, down = 32 / across;
    const bool has_whole_sectors = across >= kFewestVectors && across % 2 == 0;
    if (channels % width || !(has_whole_sectors || width == channels)) continue;
    auto rounds = [&](int blocks) { return ceil_div(samples.pixels, blocks * kSlabWarps * down); };
    auto fills = [&](int blocks) {
      return samples.count / width * blocks >= limits.multiprocessors;
    };
    const int room =
        limits.shared_bytes / knob("KF_SHARE", 2) - 1024 - width * Block::kChannelBytes;
    const int fitting = std::max(room, 0) / round_bytes, wanted = std::min(fitting, kRounds);
    int blocks = 1;
    while (blocks < most_blocks && rounds(blocks) > (fills(blocks) ? wanted : 2)) blocks *= 2;
    // A wider slab must be held whole. Beyond a cache line it only serves to keep a block busy.
    const bool widens =
        rounds(blocks) <= wanted && fills(blocks) && (across <= kWideEnough || blocks == 1);
    if (best ? !widens : rounds(blocks) > kOver * fitting) break;
    const int count = rounds(blocks);
    best = {width, across, down, blocks, count, std::min(count, fitting)};
  }
  return best;
}

template <class Stage>
void for_groups(const Call& call, Device& device, const Stage& stage) {
  if constexpr (sizeof(typename Stage::Element) <= 4) {
    using Block = SlabBlock<Stage>;
    if (!device.planning() && call.aligned() && stage.samples.pixels > 0 && !knob("KF_TWO", 0)) {
      const bool lacks_last = !stage.sources.lane[Stage::kSources - 1];
      const int round_bytes = (Stage::kSources - lacks_last) * kThreads * 16;
      if (const auto slabs = cut_into_slabs<Block>(stage.samples, stage.size, round_bytes)) {
        const int bytes = slabs->width * Block::kChannelBytes + slabs->held * round_bytes;
        return device.launch_in_clusters(slabs->blocks, slabs_kernel<Stage>,
                                         stage.samples.count / slabs->width * slabs->blocks,
                                         kThreads, bytes, stage, *slabs);
      }
    }
  }
  in_two_passes(call, device, stage);
}

}  // namespace on_cuda
}  // namespace kf
