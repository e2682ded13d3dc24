// Which keys each query sees, in tiles of 64 queries by 64 keys.
//
// A tile is hidden, partly visible or whole. Of a partly visible one, each of 128 threads gets a
// word with one bit for each of the 32 scores that the tensor cores leave in its registers.
#pragma once

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

constexpr int kTile = 64, kTileThreads = 128, kThreadScores = 32;

enum TileState : uint8_t { kHidden, kPartial, kWhole };

// What a query that sees no key gives. Spellings of attention differ in this.
enum class EmptyRow { kNan, kZeros, kMean };

// The place in a tile of a thread's score `i`, and its bit in the thread's word.
KF_INLINE int row_of(int thread, int i) { return thread / 32 * 16 + thread % 32 / 4 + (i & 2) * 4; }
KF_INLINE int column_of(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }
KF_INLINE bool is_visible(uint32_t word, int i) {
  return word >> ((i & 2) * 8 + i / 4 * 2 + i % 2) & 1;
}

inline int64_t tiles_in(int64_t length) {
  return length == kUnknown ? kUnknown : ceil_div(length, kTile);
}

// A query sees the keys from `before` places earlier to `after` places later. The attributes `left`
// and `right` count the query's own place too, so that zero can stand for no limit.
struct Band {
  static constexpr int kLongest = 1 << 28;

  Band(const Call& call, int queries, int keys)
      : queries(queries), keys(keys), before(reach(call, "left")), after(reach(call, "right")) {}

  KF_INLINE bool sees(int query, int key) const {
    return query < queries && key < keys && key >= query - before && key <= query + after;
  }

  KF_INLINE TileState state(int query_tile, int key_tile) const {
    const int distance = (key_tile - query_tile) * kTile, span = kTile - 1;
    if (distance - span > after || distance + span < -before) return kHidden;
    const bool is_inside = distance + span <= after && distance - span >= -before;
    return is_inside && (key_tile + 1) * kTile <= keys ? kWhole : kPartial;
  }

  // With kByKey the tile is transposed: its rows are keys.
  template <bool kByKey>
  KF_INLINE uint32_t word(int query_tile, int key_tile, int thread) const {
    auto left_of = [&](int column) {
      column = std::min(std::max(column, 0), +kTile);
      return (1u << (column / 8 * 2 + std::min(std::max(column % 8 - thread % 4 * 2, 0), 2))) - 1;
    };
    const int first = (kByKey ? query_tile : key_tile) * kTile;
    uint32_t bits = 0;
    KF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = (kByKey ? key_tile : query_tile) * kTile + row_of(thread, 2 * half);
      const int start = row - (kByKey ? after : before);
      const int end = kByKey ? row + before + 1 : std::min(row + after + 1, keys);
      bits |= (left_of(end - first) & ~left_of(start - first)) << 16 * half;
    }
    return bits;
  }

  int queries, keys, before, after;

 private:
  static int reach(const Call& call, const char* name) {
    const int64_t count = call.integer(name);
    return count > 0 && count < kLongest ? count - 1 : kLongest;
  }
};

// A band, or in its place the `states` and `bits` that AttentionMask has made.
struct TileMask {
  static constexpr int kTileWords = 2 * kTileThreads;  // by query, and then by key

  TileMask(const Call& call, int queries, int keys)
      : band(call, queries, keys),
        query_tiles(tiles_in(queries)),
        key_tiles(tiles_in(keys)),
        states(call.data<TileState>("states")),
        words(call.data<uint32_t>("bits")) {
    if (!call.has("states")) return;
    const Shape& shape = call.shape("states");
    batch_stride = shape[0] == 1 ? 0 : shape[1];
    head_stride = shape[1] != 1;
  }

  KF_INLINE TileState state(int batch, int head, int query_tile, int key_tile) const {
    if (query_tile >= query_tiles || key_tile >= key_tiles) return kHidden;
    return states ? states[index(batch, head, query_tile, key_tile)]
                  : band.state(query_tile, key_tile);
  }

  template <bool kByKey>
  KF_INLINE uint32_t word(int batch, int head, int query_tile, int key_tile, int thread) const {
    if (!states) return band.word<kByKey>(query_tile, key_tile, thread);
    const int64_t tile = index(batch, head, query_tile, key_tile);
    return words[tile * kTileWords + kByKey * kTileThreads + thread];
  }

  Band band;
  int query_tiles, key_tiles;
  const TileState* states;
  const uint32_t* words;
  int batch_stride = 0, head_stride = 0;

 private:
  KF_INLINE int64_t index(int batch, int head, int query_tile, int key_tile) const {
    const int64_t matrix = batch * batch_stride + head * head_stride;
    return (matrix * query_tiles + query_tile) * key_tiles + key_tile;
  }
};

// The strides of a tensor that is broadcast to (batch, heads, queries, keys).
struct ScoreStrides {
  explicit ScoreStrides(const Shape& shape) {
    for (int i = 0; shape.rank() == 4 && i < 4; ++i)
      of[i] = shape[i] == 1 ? 0 : shape.count(i + 1, 4);
  }
  KF_INLINE int64_t at(int64_t batch, int64_t head, int query, int key) const {
    return batch * of[0] + head * of[1] + query * of[2] + key * of[3];
  }

  int64_t of[4] = {};
};

inline void expect_broadcast(const Call& call, const char* name, const Shape& whole) {
  if (!call.has(name)) return;
  Shape shape = call.shape(name);
  for (int64_t& size : shape) size = size == 1 ? kUnknown : size;
  require(shape.compatible(whole), "`", name, "` must broadcast to ", whole, ". Received: shape ",
          call.shape(name));
}

}  // namespace KF_PLATFORM
}  // namespace kf
