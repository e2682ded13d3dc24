// Which pixels a tile of a walk reads, and where they lie in shared memory.
//
// The second and third axes are cut into strips, and the positions are numbered strip by strip, and
// image by image. A tile is a run of those numbers, so it is full whatever the image's size.
// Each strip is staged with its halo, padding included, and the staged pixels are numbered in the
// same order. A tile then needs one run of them, and a tap is the same distance from every
// position.
#pragma once

#include <array>
#include <numeric>
#include <optional>

#include "kernels/convolution/walk.h"

namespace kf {
inline namespace KF_PLATFORM {

constexpr int kTilePositions = 256;

// A staged pixel's row in the source. A tile writes a prologue's output for those it owns.
struct Origin {
  static constexpr uint32_t kPadding = ~0u, kOwned = 1u << 31;

  KF_INLINE bool exists() const { return bits != kPadding; }
  KF_INLINE bool owned() const { return bits & kOwned; }
  KF_INLINE uint32_t row() const { return bits & ~kOwned; }

  uint32_t bits = kPadding;
};

class Tiling {
 public:
  // A position or a staged pixel: its strip, and its coordinates in that.
  struct Place {
    int strip, at[kAxes];
  };
  struct Tile {
    int first, positions;
    int strip, start, pixels;  // the staged run
  };

  // Strips of so many positions along each axis, and tiles of `rows`.
  Tiling(const Walk& walk, const std::array<int, kAxes>& widths, int rows) : rows(rows) {
    int64_t count = walk.convolution.batch, volume = 1, anchor = 0, last = 0;
    for (int i = 0; i < kAxes; ++i) {
      const Course& axis = axes_[i] = walk.axes[i];
      const int width = widths[i];
      strips_[i] = Divisor(ceil_div(axis.positions, width));
      const int staged = (width - 1) * axis.step + std::max(axis.span, axis.step);
      widths_[i] = Divisor(width), staged_[i] = Divisor(staged);
      shares_ |= axis.step * axis.pitch > 1 || axis.source > axis.positions;
      count *= int64_t{width} * strips_[i].divisor, volume *= staged;
      anchor = anchor * staged - axis.origin, last = last * staged + axis.span - 1;
    }
    const bool is_numbered = count < INT32_MAX - 1024 && volume < INT32_MAX - (1 << 16);
    positions = count, volume_ = volume, anchor_ = anchor, reach_ = last + 1;
    tiles = ceil_div(count, rows);
    most_pixels = is_numbered ? std::min<int64_t>(longest_run(), INT32_MAX) : INT32_MAX;
  }

  // The tiling that wastes least, of those whose tiles stage at most `room` pixels. It is a regular
  // one only `with_regular`.
  static std::optional<Tiling> best(const Walk& walk, int rows, int room, bool with_regular) {
    std::optional<Tiling> found;
    double least = INFINITY;
    auto consider = [&](const Tiling& tiling, double share) {
      if (tiling.most_pixels > room || tiling.cost(share) >= least) return;
      found = tiling, least = tiling.cost(share);
    };
    for (int width1 : strip_widths(walk.axes[1].positions)) {
      for (int width2 : strip_widths(walk.axes[2].positions)) {
        consider(Tiling(walk, {walk.axes[0].positions, width1, width2}, rows), 1);
      }
    }
    // Its products take less of the time.
    if (const auto tiling = regular(walk, rows); tiling && with_regular) consider(*tiling, 0.7);
    return found;
  }

  KF_INLINE Place locate(int position) const { return split(position, widths_); }

  KF_INLINE Tile tile(int index) const {
    Tile tile = {index * rows};
    tile.positions = positions - tile.first < rows ? positions - tile.first : rows;
    const Place first = locate(tile.first);
    tile.strip = first.strip;
    tile.start = corner(tile, first);
    tile.pixels = corner(tile, locate(tile.first + tile.positions - 1)) + reach_;
    return tile;
  }

  // Where in the tile's run a position's window starts.
  KF_INLINE int corner(const Tile& tile, const Place& place) const {
    int index = 0;
    KF_UNROLL
    for (int i = 0; i < kAxes; ++i)
      index = index * staged_[i].divisor + place.at[i] * axes_[i].step;
    return (place.strip - tile.strip) * volume_ + (index - tile.start);
  }

  // How far a tap is from that.
  int distance(const Tap& tap) const {
    return (tap.offset[0] * staged_[1].divisor + tap.offset[1]) * staged_[2].divisor +
           tap.offset[2];
  }

  // The row of the result that a position gives in a phase, or -1 if that is past an edge.
  KF_INLINE int result_row(const Place& place, int phase) const {
    const Place strip = first_position(place.strip);
    int row = strip.strip, bit = axes_[0].phases + axes_[1].phases + axes_[2].phases - kAxes;
    bool exists = true;
    KF_UNROLL
    for (int i = 0; i < kAxes; ++i) {
      const int odd = phase >> (bit -= axes_[i].phases - 1) & (axes_[i].phases - 1);
      const int at = (strip.at[i] + place.at[i]) * axes_[i].phases + odd;
      exists &= at < axes_[i].result;
      row = unsigned(row) * axes_[i].result + at;
    }
    return exists ? row : -1;
  }

  // Where each pixel lies under a position of its own, that one's tile owns it. Otherwise all do.
  KF_INLINE Origin origin(const Tile& tile, int pixel) const {
    const Place place = split(tile.start + pixel, staged_);
    const Place strip = first_position(tile.strip + place.strip);
    uint32_t row = strip.strip;
    bool exists = true, owned = unsigned(pixel - anchor_) <= unsigned(tile.pixels - reach_);
    KF_UNROLL
    for (int i = 0; i < kAxes; ++i) {
      const Course& axis = axes_[i];
      const unsigned at = (strip.at[i] * axis.step + place.at[i]) * axis.pitch + axis.origin;
      exists &= at < unsigned(axis.covered);
      owned &= unsigned(place.at[i] + axis.origin) < unsigned(widths_[i].divisor);
      row = row * axis.source + at;
    }
    return {exists ? row | (owned | shares_ ? Origin::kOwned : 0) : Origin::kPadding};
  }

  int rows, positions, tiles, most_pixels;
  // In a regular tiling, every 64 positions are eight runs of eight neighbouring pixels, and this
  // is the distance between the runs. Otherwise it is zero.
  int run_pitch = 0;

 private:
  KF_INLINE static Place split(int number, const Divisor (&sizes)[kAxes]) {
    Place place = {number};
    KF_UNROLL
    for (int i = kAxes - 1; i >= 0; --i) {
      const int rest = sizes[i].quotient(place.strip);
      place.at[i] = place.strip - rest * sizes[i].divisor;
      place.strip = rest;
    }
    return place;
  }

  // The image that a strip is in, and its first position there. The first axis is never cut.
  KF_INLINE Place first_position(int strip) const {
    Place place = {strip};
    KF_UNROLL
    for (int i = kAxes - 1; i > 0; --i) {
      const int rest = strips_[i].quotient(place.strip);
      place.at[i] = (place.strip - rest * strips_[i].divisor) * widths_[i].divisor;
      place.strip = rest;
    }
    return place;
  }

  static int innermost(const Course (&axes)[kAxes]) {
    int axis = kAxes - 1;
    while (axis > 0 && axes[axis].positions == 1 && std::max(axes[axis].span, axes[axis].step) == 1)
      --axis;
    return axis;
  }

  // Equal strips, of at most some round widths.
  static std::vector<int> strip_widths(int positions) {
    std::vector<int> widths = {positions};
    for (int most : {64, 32, 16, 8, 4, 1}) {
      if (most < positions) widths.push_back(ceil_div(positions, ceil_div(positions, most)));
    }
    return widths;
  }

  static std::optional<Tiling> regular(const Walk& walk, int rows) {
    const int inner = innermost(walk.axes), whole = inner == 0 ? 64 : inner == 1 ? 8 : 1;
    if (walk.axes[inner].step != 1 || rows % 64 != 0) return std::nullopt;
    const int length = ceil_div(walk.axes[0].positions, whole) * whole;
    Tiling tiling(walk, {length, inner > 0 ? 8 : 1, inner > 1 ? 8 : 1}, rows);
    tiling.run_pitch = inner == 0 ? 8 : tiling.staged_[inner].divisor * walk.axes[inner - 1].step;
    return tiling;
  }

  // Each time that a tile runs over the end of a row, a plane or a strip, it skips a halo.
  int64_t longest_run() const {
    int64_t run = int64_t{rows - 1} * axes_[2].step + reach_, period = 1, pitch = 1;
    for (int i = kAxes - 1; i >= 0; --i) {
      const int64_t covered = pitch * widths_[i].divisor * axes_[i].step;
      period *= widths_[i].divisor, pitch *= staged_[i].divisor;
      const int64_t ends = (rows - 1 + period - std::gcd(period, int64_t{rows})) / period;
      run += ends * (pitch * (i > 0 ? axes_[i - 1].step : 1) - covered);
    }
    return run;
  }

  // Staging a pixel costs about half as much as a position's products. Eight positions that are
  // not in one row meet in a bank of shared memory.
  double cost(double share) const {
    const double strip = double(widths_[0].divisor) * widths_[1].divisor * widths_[2].divisor;
    const int width = widths_[innermost(axes_)].divisor;
    const double conflicts = std::min(1.0, double(8 - std::gcd(8, width)) / width);
    return tiles * (rows * (share + conflicts / 3) + (rows * (volume_ / strip) + reach_) / 2);
  }

  Course axes_[kAxes];
  Divisor widths_[kAxes], staged_[kAxes], strips_[kAxes];
  int volume_;  // of a staged strip
  int reach_;   // from a window's first staged pixel past its last
  int anchor_;  // from the first to the one under the position
  bool shares_ = false;
};

}  // namespace KF_PLATFORM
}  // namespace kf
