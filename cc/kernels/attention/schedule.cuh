// Which tiles a block holds, and which it visits.
//
// The forward pass and the queries' gradient hold queries and visit keys. The keys' and values'
// gradients, which are `kByKey`, hold keys and visit queries.
#pragma once

#include "kernels/attention/problem.h"

namespace kf {
inline namespace on_cuda {

// `head` counts a pass's own output, and `slice` its runs of columns.
struct BlockPlace {
  int batch, head, block, slice;
};

// Under a causal mask the blocks differ in length, so the longest start first. That holds within
// sections of as many heads as stay in L2.
struct Grid {
  static constexpr int64_t kCachedBytes = 16 << 20;

  Grid(int first_batch, int batches, int heads, int blocks, int slices, int64_t head_bytes)
      : first_batch(first_batch),
        heads(heads),
        matrices(batches * heads),
        blocks(blocks),
        slices(slices) {
    const int64_t sections = ceil_div(matrices * head_bytes + 1, kCachedBytes);
    section = std::max<int64_t>(ceil_div(matrices, sections), 1);
  }

  unsigned size() const { return matrices * blocks * slices; }

  template <bool kByKey>
  KF_INLINE BlockPlace place() const {
    const unsigned index = blockIdx.x / slices, first = index / (section * blocks) * section;
    const unsigned within = index - first * blocks, count = min(section, matrices - first);
    const int matrix = first + within % count, block = within / count;
    return {first_batch + matrix / heads, matrix % heads, kByKey ? block : blocks - 1 - block,
            int(blockIdx.x % slices)};
  }

  int first_batch, heads, matrices, blocks, slices, section;
};

// A tile that some warpgroup of the block sees. `head` is the queries', and `state` this
// warpgroup's.
struct Visit {
  KF_INLINE explicit operator bool() const { return tile >= 0; }
  int head, tile;
  TileState state;
};

// Lists the visits for some heads of queries. A warp looks up 32 tiles at once.
template <bool kByKey, int kGroups>
class Visits {
 public:
  KF_INLINE Visits(const TileMask& mask, const BlockPlace& place, int first_head, int heads)
      : mask_(mask), place_(place), head_(first_head), end_(first_head + heads) {}

  KF_INLINE Visit next() {
    while (!pending_) {
      if ((first_ += 32) >= (kByKey ? mask_.query_tiles : mask_.key_tiles)) {
        if (++head_ >= end_) return {0, -1};
        first_ = 0;
      }
      look_up();
    }
    const int bit = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    const TileState state = whole_ >> bit & 1 ? kWhole : seen_ >> bit & 1 ? kPartial : kHidden;
    return {head_, first_ + bit, kGroups == 1 && state == kHidden ? kPartial : state};
  }

 private:
  KF_INLINE void look_up() {
    const int other = first_ + threadIdx.x % 32;
    TileState own = kHidden;
    bool is_seen = false;
    KF_LANES (group, kGroups) {
      const int held = place_.block * kGroups + group;
      const TileState state =
          mask_.state(place_.batch, head_, kByKey ? other : held, kByKey ? held : other);
      is_seen |= state != kHidden;
      if (group == threadIdx.x / kTileThreads) own = state;
    }
    pending_ = __ballot_sync(~0u, is_seen);
    seen_ = __ballot_sync(~0u, own != kHidden), whole_ = __ballot_sync(~0u, own == kWhole);
  }

  const TileMask& mask_;
  const BlockPlace& place_;
  int head_, end_, first_ = -32;
  uint32_t pending_ = 0, seen_ = 0, whole_ = 0;
};

}  // namespace on_cuda
}  // namespace kf
