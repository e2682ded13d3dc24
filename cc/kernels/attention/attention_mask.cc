// Packs a mask and a band into the tiles of tile_mask.h. Layers that share a mask share this call.
#include "kernels/attention/dropout.h"
#include "kernels/attention/tile_mask.h"

namespace kf {
namespace {

// `like` is empty, and has the shape (queries, keys, 0).
struct AttentionMask {
  static Kernel declare() {
    return {"AttentionMask",
            {{"like"}, {"mask", Role::kByte}},
            {{"states", Role::kByte}, {"bits", Role::kByte}},
            {"left", "right", "empty_row"}};
  }

  static void infer(Call& call) {
    call.expect("like", {kUnknown, kUnknown, 0});
    const Shape &like = call.shape("like"), &mask = call.shape("mask");
    require(like[0] < Band::kLongest && like[1] < Band::kLongest,
            "The lengths must be below 2^28. Received: ", like);
    expect_broadcast(call, "mask", {kUnknown, kUnknown, like[0], like[1]});
    Shape tiles = {mask[0], mask[1], tiles_in(like[0]), tiles_in(like[1])};
    call.produce("states", tiles);
    tiles.push_back(4 * TileMask::kTileWords);
    call.produce("bits", tiles);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    pack(call, device);
  }

  static void pack(const Call& call, Device& device) {
    constexpr int kWords = TileMask::kTileWords;
    const Shape& tiles = call.shape("states");
    const int64_t heads = tiles[1], query_tiles = tiles[2], key_tiles = tiles[3];
    const Band band(call, call.shape("like")[0], call.shape("like")[1]);
    const ScoreStrides strides(call.shape("mask"));
    const uint8_t* mask = call.data<uint8_t>("mask");
    uint32_t* words = call.data<uint32_t>("bits");
    TileState* states = call.data<TileState>("states");
    require(uintptr_t(words) % 4 == 0, "`bits` must start on a 4-byte boundary");

    device.for_each(
        tiles.count() * kWords, KF_LAMBDA(int64_t at) {
          const Division row = divide(at / kWords, key_tiles),
                         matrix = divide(row.quotient, query_tiles);
          const Division sample = divide(matrix.quotient, heads);
          const bool by_key = at / kTileThreads % 2;
          uint32_t word = 0;
          KF_UNROLL
          for (int bit = 0; bit < kThreadScores; ++bit) {
            const int i = bit / 16 * 2 + bit % 16 / 2 * 4 + bit % 2, thread = at % kTileThreads;
            const int down = row_of(thread, i), across = column_of(thread, i);
            const int query = matrix.remainder * kTile + (by_key ? across : down);
            const int key = row.remainder * kTile + (by_key ? down : across);
            const int64_t place = strides.at(sample.quotient, sample.remainder, query, key);
            word |= uint32_t(band.sees(query, key) && mask[place]) << bit;
          }
          words[at] = word;
        });

    // A query that takes the mean of all values must visit every tile.
    const bool averages = EmptyRow(call.integer("empty_row")) == EmptyRow::kMean;
    const int64_t rows = averages ? tiles.count(0, 3) * kTile : 0;
    uint8_t* is_empty = device.take<uint8_t>(rows);
    device.for_each(
        rows, KF_LAMBDA(int64_t at) {
          const int row = at % kTile, quad = row / 16 * 32 + row % 8 * 4;
          const uint32_t* own = words + at / kTile * key_tiles * kWords + quad;
          uint32_t any = 0;
          for (int64_t i = 0; i < 4 * key_tiles; ++i) any |= own[i / 4 * kWords + i % 4];
          const bool exists = at / kTile % query_tiles * kTile + row < band.queries;
          is_empty[at] = exists && !(any >> (row & 8) * 2 & 0xffff);
        });

    device.for_each(
        tiles.count(), KF_LAMBDA(int64_t tile) {
          uint32_t any = 0, all = ~0u;
          KF_UNROLL_BY(32)
          for (int i = 0; i < kTileThreads; ++i) {
            any |= words[tile * kWords + i], all &= words[tile * kWords + i];
          }
          const uint8_t* own = is_empty + tile / key_tiles * kTile;
          for (int i = 0; i < (averages ? kTile : 0); ++i) any |= own[i];
          states[tile] = all == ~0u ? kWhole : any ? kPartial : kHidden;
        });
  }
};

// Writes what attention's dropout keeps, for the reference that gives higher derivatives.
// `like` is empty, and has the shape (batch, heads, queries, keys, 0).
struct AttentionDropoutMask {
  static Kernel declare() {
    return {"AttentionDropoutMask",
            {{"like"}, {"seed", Role::kInt64}},
            {{"kept", Role::kByte}},
            {"rate"}};
  }

  static void infer(Call& call) {
    call.expect("like", {kUnknown, kUnknown, kUnknown, kUnknown, 0});
    expect_dropout(call);
    call.produce("kept", Shape(call.shape("like").begin(), call.shape("like").end() - 1));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    draw(call, device);
  }

  static void draw(const Call& call, Device& device) {
    const Shape& shape = call.shape("kept");
    const int64_t heads = shape[1], queries = shape[2], keys = shape[3];
    const AttentionDropout<float> dropout(call);
    uint8_t* kept = call.data<uint8_t>("kept");
    device.for_each(
        shape.count(), KF_LAMBDA(int64_t at) {
          const Division row = divide(at, keys), matrix = divide(row.quotient, queries);
          const Division sample = divide(matrix.quotient, heads);
          kept[at] = dropout.draws(sample.quotient, sample.remainder)
                         .keeps(matrix.remainder, row.remainder);
        });
  }
};

const Register<AttentionMask> attention_mask;
const Register<AttentionDropoutMask> attention_dropout_mask;

}  // namespace
}  // namespace kf
