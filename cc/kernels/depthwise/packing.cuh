// How the tensor cores' depthwise kernels share out a batch.
//
// The images are packed into one, side by side and above each other, with their padding between
// them. A block takes a tile of 32 input columns and walks down a part of its rows, so small images
// fill a tile as well as large ones do. Each warp has eight channels, which are a piece of a pixel.
#pragma once

#include "kernels/depthwise/depthwise.h"

namespace kf {
inline namespace on_cuda {

constexpr int kTileColumns = 32, kPieceChannels = 8;

// Offsets count pieces. A pixel's is the sum of its row's and its column's, and the pixel exists if
// that lies within the tensor. This offset is beyond any.
constexpr int kNowhere = 1 << 29;

// One axis of the packed image.
struct PackedAxis {
  // The offsets from one image of this axis to the next, and from one pixel to the next.
  struct Spacing {
    int image, pixel;
  };

  PackedAxis(const Axis& axis, int images, Spacing inputs, Spacing outputs)
      : axis(axis), images(images), inputs(inputs), outputs(outputs) {
    const int reach = (axis.output - 1) * axis.stride + axis.size - axis.before;
    pitch = Divisor(std::max({axis.output, axis.cells(), int(ceil_div(reach, axis.stride))}));
  }

  int64_t cells(bool of_outputs) const {
    return int64_t{images - 1} * pitch.divisor + (of_outputs ? axis.output : axis.cells());
  }

  template <int S>
  KF_INLINE int input(int place) const {
    const int image = pitch.quotient(place / S);
    const int at = place - image * pitch.divisor * S - axis.before;
    const bool exists = place >= 0 && image < images && inside(at, axis.input);
    return exists ? image * inputs.image + at * inputs.pixel : kNowhere;
  }

  KF_INLINE int output(int cell) const {
    const int image = pitch.quotient(cell), at = cell - image * pitch.divisor;
    const bool exists = cell >= 0 && image < images && at < axis.output;
    return exists ? image * outputs.image + at * outputs.pixel : kNowhere;
  }

  Axis axis;
  int images;
  Spacing inputs, outputs;
  Divisor pitch;  // the cells from one image to the next
};

// A block's indices are its channels, its tile and its part.
struct Packing {
  Packing(const Axis& h, const Axis& w, int batch, int pieces, int across)
      : columns(w, across, {h.input * w.input * pieces, pieces},
                {h.output * w.output * pieces, pieces}),
        rows(h, ceil_div(batch, across), {across * columns.inputs.image, w.input * pieces},
             {across * columns.outputs.image, w.output * pieces}),
        pieces(pieces),
        input_size(batch * columns.inputs.image),
        output_size(batch * columns.outputs.image) {}

  KF_INLINE int top() const { return blockIdx.z * part_rows; }
  KF_INLINE int bottom() const { return min(top() + part_rows, all_rows); }
  int parts() const { return grid.y * grid.z; }

  PackedAxis columns, rows;
  int pieces, input_size, output_size;
  int all_rows = 0, part_rows = 0, warps = 0;
  dim3 grid;
  double cost = INFINITY;  // in rows that a block walks
};

// Returns the packing that `room` blocks of so many warps at a time are done with soonest. Its cost
// is infinite if none has few enough parts. The forward pass shares out the outputs, and the
// backward pass the inputs.
inline Packing best_packing(const Call& call, bool is_forward, int warps, int room,
                            int most_parts) {
  constexpr int kStartingRows = 6, kMostAcross = 32;
  const Shape& x = call.shape("x");
  const Axis h(call, 0), w(call, 1);
  const int halo = ceil_div(w.size, w.stride) - 1, pieces = x[3] / kPieceChannels;
  const int64_t slices = ceil_div(pieces, warps);
  Packing best(h, w, x[0], pieces, 1);
  for (int across = 1; across <= std::min<int64_t>(x[0], kMostAcross); ++across) {
    Packing packing(h, w, x[0], pieces, across);
    const int64_t rows = packing.rows.cells(is_forward);
    const int64_t tiles =
        ceil_div(packing.columns.cells(is_forward), kTileColumns / w.stride - halo);
    if (tiles > most_parts || rows >= kNowhere) continue;
    const int64_t parts = std::clamp<int64_t>(room / (slices * tiles), 1, most_parts / tiles);
    packing.all_rows = rows, packing.part_rows = ceil_div(rows, parts), packing.warps = warps;
    packing.grid = dim3(slices, tiles, ceil_div(rows, packing.part_rows));
    const int64_t waves = ceil_div(slices * packing.parts(), room);
    packing.cost = waves * (packing.part_rows + halo + kStartingRows);
    if (packing.cost < best.cost) best = packing;
  }
  return best;
}

}  // namespace on_cuda
}  // namespace kf
