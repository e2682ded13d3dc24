// The loop of groups.h on a GPU, which reads memory once where it can.
//
// A slab is a few whole groups of one sample. A block holds it in shared memory between the two
// passes. On Hopper a cluster of up to eight blocks may share it, each with a run of its pixels.
#pragma once

#include <cuda_pipeline_primitives.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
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

template <class Functor>
struct SlabBlock {
  using T = typename Functor::Element;
  using Settled = typename Functor::Settled;
  using Mailbox = cutlass::arch::ClusterTransactionBarrier;
  static constexpr int V = kLanes<T>, kSums = Functor::kSums, kTerms = Functor::kTerms;
  using Operands = typename Functor::template Operands<V>;
  static constexpr int kLast = Functor::kSources - 1, kSlotBytes = kThreads * 16;
  static constexpr int kAhead = 4;  // rounds whose copies are under way

  // Shared memory has each channel's sums and terms, and then slots of one vector for each thread.
  // A last source that is not kept goes round kAhead slots.
  static int bytes(const Functor& functor, int width, int blocks, int held) {
    const int floats = (kSlabWarps + blocks) * kSums + kTerms;
    const int of_last = functor.keeps_last ? held : std::min(held, kAhead);
    const int slots = kLast * held + (functor.sources.lane[kLast] ? of_last : 0);
    return width * (sizeof(Settled) + floats * sizeof(float)) + slots * kSlotBytes;
  }

  KF_INLINE SlabBlock(const Functor& functor, const Slabs& slabs, char* memory, uint64_t* mailbox)
      : functor(functor),
        slabs(slabs),
        rank(blockIdx.x & (slabs.blocks - 1)),
        first(blockIdx.x / slabs.blocks * slabs.width),
        column(threadIdx.x % 32 % slabs.across * V),
        mailbox(mailbox),
        settled(reinterpret_cast<Settled*>(memory)),
        of_warps(reinterpret_cast<float*>(settled + slabs.width)),
        of_blocks(of_warps + kSlabWarps * kSums * slabs.width),
        terms(of_blocks + slabs.blocks * kSums * slabs.width),
        vectors(reinterpret_cast<Packed<T, V>*>(terms + kTerms * slabs.width) + threadIdx.x) {
    const int height = kSlabWarps * slabs.down, row = threadIdx.x % 32 / slabs.across;
    const int pixel = rank * slabs.rounds * height + threadIdx.x / 32 * slabs.down + row;
    const int left = row < slabs.down ? max(int(functor.samples.pixels) - pixel, 0) : 0;
    rounds = min(slabs.rounds, (left + height - 1) / height);
    held = min(rounds, slabs.held);
    start = functor.offset(pixel, first + column);
    pitch = int64_t{height} * functor.samples.channels.divisor;
  }

  KF_INLINE void run() const {
    open_mailbox();
    await_previous_kernel();
    KF_LANES (round, kAhead) copy(round);
    const auto constants = functor.template prepare<V>(first + column);
    Lanes<float, V> sums[kSums] = {};
    KF_UNROLL_BY(1)
    for (int round = 0; round < held; ++round) {
      __pipeline_wait_prior(kAhead - 1);
      Operands operands = from_slots(round, functor.has(kLast));
      functor.template digest<V>(start + round * pitch, constants, operands, sums, true);
      stage(round, kLast - 1) = operands[kLast - 1];
      copy(round + kAhead);
    }
    each_unheld([&](int64_t at, Operands operands) {
      functor.template digest<V>(at, constants, operands, sums, false);
    });
    const auto own = find_terms(sums);
    each_unheld([&](int64_t at, Operands operands) {
      Lanes<float, V> unused[kSums] = {};
      functor.template digest<V>(at, constants, operands, unused, true);
      functor.template write<V>(at, constants, own, operands);
    });
    KF_UNROLL_BY(1)
    for (int round = 0; round < held; ++round) {
      const Operands operands = from_slots(round, functor.keeps_last);
      functor.template write<V>(start + round * pitch, constants, own, operands);
    }
  }

  KF_INLINE Packed<T, V>& stage(int round, int source) const {
    if (source == kLast && !functor.keeps_last) round &= kAhead - 1;
    return vectors[(source * slabs.held + round) * kThreads];
  }

  KF_INLINE void copy(int round) const {
    KF_LANES (i, kLast + 1) {
      if (round >= held || !functor.has(i)) continue;
      __pipeline_memcpy_async(&stage(round, i), functor.sources[i] + start + round * pitch, 16);
    }
    __pipeline_commit();
  }

  KF_INLINE Operands from_slots(int round, bool with_last) const {
    Operands operands = {};
    KF_LANES (i, kLast) operands[i] = stage(round, i);
    if (with_last) operands[kLast] = stage(round, kLast);
    return operands;
  }

  // The second pass finds these in L2.
  template <class Body>
  KF_INLINE void each_unheld(const Body& body) const {
    KF_UNROLL_BY(1)
    for (int round = held; round < rounds; round += 2) {
      const int64_t at = start + round * pitch, next = round + 1 < rounds ? at + pitch : at;
      const auto one = functor.template read<V>(at), other = functor.template read<V>(next);
      body(at, one);
      if (next != at) body(next, other);
    }
  }

  // A thread takes one channel. Every block of a cluster finds the same terms.
  KF_INLINE Lanes<Lanes<float, V>, kTerms> find_terms(Lanes<float, V> (&sums)[kSums]) const {
    const int own = threadIdx.x;
    const auto channel = functor.channel(first + min(own, slabs.width - 1));
    add_up_warp(sums);
    __syncthreads();
    share_with_cluster();
    if (own < slabs.width) {
      Lanes<float, kSums> total = {};
      for (int block = 0; block < slabs.blocks; ++block) {
        KF_LANES (s, kSums) total[s] += of_blocks[(block * kSums + s) * slabs.width + own];
      }
      settled[own] = functor.settle(channel, total);
    }
    __syncthreads();
    if (own < slabs.width) {
      const auto totals = functor.merge(settled + own / functor.size * functor.size);
      const auto found = functor.terms(channel, settled[own], totals, rank == 0);
      KF_LANES (i, kTerms) terms[i * slabs.width + own] = found[i];
    }
    __syncthreads();
    Lanes<Lanes<float, V>, kTerms> found;
    KF_LANES (i, kTerms) found[i] = load<V>(terms + i * slabs.width + column);
    return found;
  }

  KF_INLINE void add_up_warp(Lanes<float, V> (&sums)[kSums]) const {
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
  }

  KF_INLINE void open_mailbox() const {
#if __CUDA_ARCH__ == 900
    if (slabs.blocks == 1) return;
    if (threadIdx.x == 0) {
      Mailbox::init(mailbox, 1);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();
#endif
  }

  // Each block sends its sums to all. A barrier of the cluster would wait for its stores too.
  KF_INLINE void share_with_cluster() const {
    const int count = kSums * slabs.width;
#if __CUDA_ARCH__ == 900
    if (slabs.blocks > 1) {
      cute::cluster_wait();
      const int bytes = slabs.blocks * count * sizeof(float);
      if (threadIdx.x == 0) Mailbox::arrive_and_expect_tx(mailbox, bytes);
    }
#endif
    for (int i = threadIdx.x; i < count; i += kThreads) {
      float total = 0, *to = of_blocks + rank * count + i;
      KF_LANES (warp, kSlabWarps) total += of_warps[warp * count + i];
      if (slabs.blocks == 1) *to = total;
#if __CUDA_ARCH__ == 900
      for (int block = 0; block < slabs.blocks && slabs.blocks > 1; ++block) {
        cute::store_shared_remote(__float_as_uint(total), cute::cast_smem_ptr_to_uint(to),
                                  cute::cast_smem_ptr_to_uint(mailbox), block);
      }
#endif
    }
#if __CUDA_ARCH__ == 900
    if (slabs.blocks > 1) Mailbox::wait(mailbox, 0);
#endif
    __syncthreads();
  }

  const Functor& functor;
  const Slabs& slabs;
  const int rank, first, column;
  uint64_t* const mailbox;
  Settled* const settled;
  float *const of_warps, *const of_blocks, *const terms;
  Packed<T, V>* const vectors;
  int rounds, held;
  int64_t start, pitch;
};

template <class Functor>
__global__ void __launch_bounds__(kThreads, Functor::kSources > 2 ? 2 : 3)
    slabs_kernel(const __grid_constant__ Functor functor, const __grid_constant__ Slabs slabs) {
  extern __shared__ uint4 slab_memory[];
  __shared__ uint64_t mailbox;
  SlabBlock<Functor>(functor, slabs, reinterpret_cast<char*>(slab_memory), &mailbox).run();
}

// Blocks share a multiprocessor, so that one copies while another computes.
template <class Functor>
std::optional<Slabs> cut_into_slabs(const Functor& functor) {
  using Block = SlabBlock<Functor>;
  constexpr int V = Block::V, kFewestVectors = 4, kWideEnough = 8, kRounds = 16;
  const Samples& samples = functor.samples;
  const int channels = samples.channels.divisor, unit = std::lcm(functor.size, V);
  const int most_blocks = current_gpu().code_architecture == 90 ? 8 : 1;
  const Limits limits = current_limits();
  const int room = limits.shared_bytes / 2 - 1024;
  std::optional<Slabs> best;
  for (int width = unit; width <= std::min(channels, 32 * V); width += unit) {
    const int across = width / V, down = 32 / across;
    const bool has_whole_sectors = across >= kFewestVectors && across % 2 == 0;
    if (channels % width || !(has_whole_sectors || width == channels)) continue;
    auto rounds = [&](int blocks) { return ceil_div(samples.pixels, blocks * kSlabWarps * down); };
    auto fills = [&](int blocks) {
      return samples.count / width * blocks >= limits.multiprocessors;
    };
    int fitting = 0;
    while (Block::bytes(functor, width, most_blocks, fitting + 1) < room) ++fitting;
    const int wanted = std::min(fitting, kRounds);
    int blocks = 1;
    while (blocks < most_blocks && rounds(blocks) > (fills(blocks) ? wanted : 2)) blocks *= 2;
    // A wider slab must be held whole. Beyond a cache line it only serves to keep a block busy.
    const bool widens =
        rounds(blocks) <= wanted && fills(blocks) && (across <= kWideEnough || blocks == 1);
    if (best ? !widens : rounds(blocks) > 2 * fitting) break;
    const int count = rounds(blocks);
    best = {width, across, down, blocks, count, std::min(count, fitting)};
  }
  return best;
}

template <class Functor>
void for_groups(const Call& call, Device& device, const Functor& functor) {
  if constexpr (sizeof(typename Functor::Element) <= 4) {
    using Block = SlabBlock<Functor>;
    const bool serves = !device.planning() && call.aligned() && functor.samples.pixels > 0;
    if (const auto slabs = serves ? cut_into_slabs(functor) : std::nullopt) {
      const int bytes = Block::bytes(functor, slabs->width, slabs->blocks, slabs->held);
      const int blocks = functor.samples.count / slabs->width * slabs->blocks;
      return device.launch_in_clusters(slabs->blocks, slabs_kernel<Functor>, blocks, kThreads,
                                       bytes, functor, *slabs);
    }
  }
  in_two_passes(call, device, functor);
}

}  // namespace on_cuda
}  // namespace kf
