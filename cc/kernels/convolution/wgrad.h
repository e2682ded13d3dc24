// conv_wgrad<T>(call, device, walk, prologue) sums a forward walk's taps against the call's `grad`.
// That is the weight's gradient, whose partial sums it returns. It serves 16 bits.
#pragma once

#include "kernels/convolution/prologues.h"

#ifdef __CUDACC__
#include "kernels/convolution/wgrad.cuh"
#else
#include "kernels/convolution/emulation.h"

namespace kf {
inline namespace on_cpu {

template <class T, class Prologue>
Partials<double> conv_wgrad(const Call& call, Device& device, const Walk& walk,
                            const Prologue& prologue) {
  const Widths& w = walk.widths;
  const int64_t size = call.shape("weight").count();
  const Partials<double> partials = {device.take<double>(size), walk.positions() > 0, size};
  if (device.planning() || walk.positions() == 0) return partials;
  std::fill_n(partials.data, size, 0.0);
  const Tiling tiling = emulated_tiling(walk);
  const T* grads = call.data<T>("grad");
  for (int index = 0; index < tiling.tiles; ++index) {
    const Tiling::Tile tile = tiling.tile(index);
    const std::vector<float> staged = stage_tile<T>(tiling, tile, w.channels, prologue);
    device.for_tasks(walk.taps.size(), [&](int64_t t) {
      std::vector<double> grad(w.columns);
      for (int i = 0; i < tile.positions; ++i) {
        const Tiling::Place place = tiling.locate(tile.first + i);
        const int64_t row = tiling.result_row(place, 0);
        if (row < 0) continue;
        for (int j = 0; j < w.columns; ++j) grad[j] = widen(grads[row * w.columns + j]);
        const int64_t pixel = tiling.corner(tile, place) + tiling.distance(walk.taps[t]);
        for (int channel = 0; channel < w.channels; ++channel) {
          const int first = channel / w.group_channels * w.group_columns;
          double* sums = partials.data + w.weight_index(walk.taps[t].index, channel, first);
          const double x = staged[pixel * w.channels + channel];
          for (int j = 0; j < w.group_columns; ++j) sums[j] += x * grad[first + j];
        }
      }
    });
  }
  return partials;
}

}  // namespace on_cpu
}  // namespace kf

#endif
