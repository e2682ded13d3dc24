// What the CPU emulations of the convolution kernels share. They go through the GPU's tiles and
// round as it does, with no claim to speed: they serve a graph that was traced for a GPU, and the
// tests.
#pragma once

#include "kernels/convolution/tiling.h"

namespace kf {
inline namespace on_cpu {

// As on a GPU, tiles are cut short where their pixels would not fit.
inline Tiling emulated_tiling(const Walk& walk) {
  for (int rows = kTilePositions;; rows /= 2) {
    if (const auto tiling = Tiling::best(walk, rows, 2 * kLargestSpan, true)) return *tiling;
    require(rows > 1, "The image is too large");
  }
}

// Returns a tile's pixels as [pixel][channel], after the prologue.
template <class T, class Prologue>
__attribute__((noinline)) std::vector<float> stage_tile(const Tiling& tiling,
                                                        const Tiling::Tile& tile, int channels,
                                                        const Prologue& prologue) {
  std::vector<float> staged(size_t(tiling.most_pixels) * channels);
  for (int channel = 0; channel < channels; channel += kLanes<T>) {
    const auto constants = prologue.prepare(channel);
    for (int pixel = 0; pixel < tile.pixels; ++pixel) {
      const Origin origin = tiling.origin(tile, pixel);
      if (!origin.exists()) continue;
      const int64_t at = int64_t{origin.row()} * prologue.pitch + channel;
      const auto vector = prologue.apply(constants, prologue.read(at));
      if (prologue.written && origin.owned()) put(prologue.written + at, vector);
      for (int i = 0; i < kLanes<T>; ++i) {
        staged[size_t(pixel) * channels + channel + i] = round_operand<T>(widen(vector[i]));
      }
    }
  }
  return staged;
}

}  // namespace on_cpu
}  // namespace kf
