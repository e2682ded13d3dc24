// The order in which a block goes through the depth of its products, and the weights in that order.
//
// For each phase and each chunk of the channels, the pieces of all the taps are cut into steps of
// eight. A step's weights are one tile for the tensor cores.
#pragma once

#include "kernels/convolution/loader.cuh"
#include "kernels/matrix/weights.h"

namespace kf {
inline namespace on_cuda {

struct Steps {
  Steps(const Walk& walk, int vectors, int log_planes)
      : phases(walk.phases()), chunks(ceil_div(vectors, 1 << log_planes)), log_planes(log_planes) {
    for (int phase = 0; phase < phases; ++phase) {
      first_tap[phase + 1] = walk.first_tap[phase + 1];
      first_step[phase + 1] = first_step[phase] + ceil_div(walk.taps_of(phase) << log_planes, 8);
    }
  }

  KF_ANYWHERE int of_chunk() const { return first_step[phases]; }  // in all phases
  KF_ANYWHERE int of_tile() const { return of_chunk() * chunks; }

  // Whether some phase's pieces do not fill its last step.
  bool has_fillers() const { return 8 * of_chunk() > first_tap[phases] << log_planes; }

  // Starting on a chunk takes about as long as two steps.
  int cost() const { return of_tile() + 2 * phases * chunks; }

  struct Piece {
    int tap;    // in Walk::taps
    bool real;  // otherwise it only fills the last step, and has zero weights
  };

  // The phase that one of a chunk's steps belongs to.
  KF_ANYWHERE int phase_of(int step) const {
    int phase = 0;
    while (step >= first_step[phase + 1]) ++phase;
    return phase;
  }
  KF_ANYWHERE Piece piece(int phase, int index) const {
    const int tap = first_tap[phase] + (index >> log_planes), last = first_tap[phase + 1] - 1;
    return {std::min(tap, last), tap <= last};
  }

  int phases, chunks, log_planes;
  int first_tap[kMostPhases + 1] = {}, first_step[kMostPhases + 1] = {};
};

// Writes one vector of [tile of columns][step][packed_position(column)][swizzled piece].
template <class T>
struct PackPiece {
  static constexpr int V = kLanes<T>;

  PackPiece(const Walk& walk, const Steps& steps, int width, const float* weight, T* packed)
      : widths(walk.widths), steps(steps), width(width), weight(weight), packed(packed) {
    for (size_t i = 0; i < walk.taps.size(); ++i) indices[i] = walk.taps[i].index;
  }

  int64_t count() const { return ceil_div(widths.columns, width) * steps.of_tile() * width * 8; }

  // Neighbouring threads read neighbouring weights.
  KF_INLINE void operator()(int64_t index) const {
    start_next_kernel();
    const int block = index / 8 / width, within = index - int64_t{block} * 8 * width;
    const int own = widths.transposed ? within / 8 : within % width;
    const int side = widths.transposed ? within % 8 : within / width;
    const int left = block / steps.of_tile() * width, step = block % steps.of_tile();
    const int phase = steps.phase_of(step / steps.chunks), first = steps.first_step[phase];
    const Division at = divide(step - first * steps.chunks, steps.first_step[phase + 1] - first);
    const Steps::Piece piece = steps.piece(phase, 8 * at.remainder + side);
    const int plane = side & ((1 << steps.log_planes) - 1);
    const int vector = widths.first_vector<T>(left) + (at.quotient << steps.log_planes) + plane;
    const int column = left + own, start = widths.first_channel(column);
    const int count = piece.real && column < widths.columns ? widths.group_channels : 0;
    const float* from = weight + widths.weight_index(indices[piece.tap], start, column);
    Lanes<float, V> values;
    KF_LANES (i, V) {
      const unsigned at = vector * V + i - start;
      values[i] = at < count ? from[at * (widths.transposed ? 1 : widths.columns)] : 0;
    }
    KF_LANES (i, sizeof(T) == 4 ? V : 0) values[i] = round_operand<T>(values[i]);
    store(packed + int64_t{block} * width * 8 * V +
              swizzled(packed_position<T>(own), side) / sizeof(T),
          values);
  }

  Widths widths;
  Steps steps;
  int width;
  const float* weight;
  T* packed;
  uint8_t indices[kMostTaps];
};

}  // namespace on_cuda
}  // namespace kf
