// convolve<T>(call, device, walk, prologue, epilogue) computes a walk with the call's `weight`.
//
// The prologue is one of prologues.h, and the epilogue that of storing.h or one that gemm.h takes.
// It returns the epilogue's partial sums.
#pragma once

#include "kernels/convolution/direct.h"
#include "kernels/convolution/prologues.h"
#include "kernels/convolution/storing.h"

#ifdef __CUDACC__
#include "kernels/convolution/launch.cuh"
#else
#include "kernels/convolution/emulation.h"

namespace kf {
inline namespace on_cpu {

// The weights as [tap of the walk][column][channel of its group], rounded.
template <class T>
std::vector<float> emulated_weights(const Walk& walk, const float* weight) {
  const Widths& w = walk.widths;
  std::vector<float> rounded;
  for (const Tap& tap : walk.taps) {
    for (int column = 0; column < w.columns; ++column) {
      for (int channel = w.first_channel(column); channel < w.end_channel(column); ++channel) {
        const float exact = weight[w.weight_index(tap.index, channel, column)];
        rounded.push_back(round_operand<T>(widen(narrow<T>(exact))));
      }
    }
  }
  return rounded;
}

// One element of the result, for the window that starts at `corner`.
inline __attribute__((noinline)) float emulated_element(const Walk& walk, const Tiling& tiling,
                                                        const float* corner, const float* weights,
                                                        int phase, int column) {
  const Widths& w = walk.widths;
  float sum = 0;
  for (int tap = walk.first_tap[phase]; tap < walk.first_tap[phase + 1]; ++tap) {
    const float* x =
        corner + int64_t{tiling.distance(walk.taps[tap])} * w.channels + w.first_channel(column);
    const float* weight = weights + (int64_t{tap} * w.columns + column) * w.group_channels;
    _Pragma("omp simd reduction(+ : sum)") for (int i = 0; i < w.group_channels; ++i) {
      sum += x[i] * weight[i];
    }
  }
  return sum;
}

template <class T, class Prologue, class Epilogue>
Partials<double> convolve(const Call& call, Device& device, const Walk& walk,
                          const Prologue& prologue, const Epilogue& epilogue) {
  constexpr int V = kLanes<T>, kSums = Epilogue::kSums, kParts = 16;
  const int channels = walk.widths.channels, columns = walk.widths.columns;
  Partials<double> partials = {device.take<double>(kParts * kSums * columns), 0, columns};
  if (device.planning() || walk.positions() == 0) return partials;
  const Tiling tiling = emulated_tiling(walk);
  const std::vector<float> weights = emulated_weights<T>(walk, call.data<float>("weight"));
  const Direct<T> direct(walk, call.data<float>("weight"));

  auto finish = [&](int row, int column, const Lanes<float, V>& values, double* totals) {
    const auto constants = epilogue.template prepare<V>(column);
    const auto operands = epilogue.template read<V>(row, column);
    if constexpr (kStores<Epilogue>) {
      const auto result = epilogue.result(constants, operands, pack<T>(values));
      put(epilogue.first + int64_t{row} * epilogue.pitch + column, result);
      for (int i = 0; i < kSums * V; ++i) {
        totals[i / V * columns + i % V] += std::pow(double{widen(result[i % V])}, 1 + i / V);
      }
    } else {
      Lanes<float, V> sums[kSums + 1] = {};
      epilogue.template apply<V>(row, column, constants, operands, values, sums);
      for (int i = 0; i < kSums * V; ++i) totals[i / V * columns + i % V] += sums[i / V][i % V];
    }
  };
  auto run_tile = [&](const Tiling::Tile& tile, double* totals) {
    const std::vector<float> staged = stage_tile<T>(tiling, tile, channels, prologue);
    for (int i = 0; i < tile.positions * walk.phases(); ++i) {
      const Tiling::Place place = tiling.locate(tile.first + i / walk.phases());
      const int phase = i % walk.phases(), row = tiling.result_row(place, phase);
      const float* corner = &staged[size_t(tiling.corner(tile, place)) * channels];
      for (int column = 0; row >= 0 && column < columns; column += V) {
        Lanes<float, V> values;
        for (int j = 0; j < V; ++j) {
          float exact = emulated_element(walk, tiling, corner, weights.data(), phase, column + j);
          if (!std::isfinite(exact)) exact = direct(prologue, row, column + j).value;
          values[j] = widen(narrow<T>(exact));
        }
        finish(row, column, values, totals + column);
      }
    }
  };
  partials.parts = std::min(kParts, tiling.tiles);
  device.for_tasks(partials.parts, [&](int64_t part) {
    double* totals = partials.data + part * kSums * columns;
    std::fill_n(totals, kSums * columns, 0.0);
    for (int i = part; i < tiling.tiles; i += kParts) run_tile(tiling.tile(i), totals);
  });
  return partials;
}

}  // namespace on_cpu
}  // namespace kf

#endif
