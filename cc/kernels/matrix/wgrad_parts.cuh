// What a block of wgrad.h reads and writes. It computes one tile over its share of the rows, and
// writes that as a partial sum, so that the total is added in a fixed order.
#pragma once

#include "kernels/matrix/pipelines.cuh"

namespace kf {
inline namespace on_cuda {

// A stage holds left's square boxes, then right's. Two warpgroups can share the right ones, and so
// read less from L2.
template <class T, class Generation, int kTileWidth, bool kShifts, int kGroups = 1>
struct WgradSource {
  static constexpr int kWidth = kTileWidth, kWarpgroups = kGroups,
                       kHeight = 128 * kGroups;  // which is also the number of threads
  static constexpr int kSide = kStep<T>, kBoxBytes = kSide * 128;
  static constexpr int kLeftBytes = kHeight * 128, kStageBytes = kLeftBytes + kWidth * 128;
  static constexpr bool kShifted = kShifts;
  using Gpu = Generation;

  struct Operands {
    explicit Operands(const Wgrad<T>& wgrad)
        : left(wgrad.left, wgrad.rows, wgrad.left_width, wgrad.left_width, false),
          right(wgrad.right, wgrad.rows, wgrad.right_width, wgrad.right_pitch, false) {}

    Matrix<Gpu, T, kSide> left, right;
  };

  KF_INLINE WgradSource(const Wgrad<T>& wgrad, const Operands& operands)
      : operands(operands), rows(wgrad.rows) {
    const int across = ceil_div(wgrad.left_width, kHeight);
    left = blockIdx.x % across * kHeight, right = blockIdx.x / across * kWidth;
    left_boxes = ceil_div(wgrad.left_width - left, kSide);
    right_boxes = is_diagonal() ? 0 : ceil_div(wgrad.right_width - right, kSide);
  }

  // Such a tile of a Gram matrix reads one operand twice.
  KF_INLINE bool is_diagonal() const { return kShifted && sizeof(T) == 2 && left == right; }
  KF_INLINE bool more() const { return top < rows; }
  KF_INLINE void advance() { top += gridDim.y * kSide; }

  // A box past the last column is not copied: what lies in its place reaches only results that
  // are never stored.
  template <class Copy>
  KF_INLINE void boxes(const Copy& copy) const {
    KF_LANES (i, kHeight / kSide) {
      if (i == 0 || i < left_boxes) copy(i * kBoxBytes, operands.left, top, left + i * kSide);
    }
    KF_LANES (i, kWidth / kSide) {
      if (i < right_boxes) copy(kLeftBytes + i * kBoxBytes, operands.right, top, right + i * kSide);
    }
  }

  const Operands& operands;
  int64_t rows, top = blockIdx.y * kSide;
  int left, right, left_boxes,
      right_boxes;  // the tile's first columns, and the boxes from there on
};

template <class Source>
using WgradPipeline = BoxPipeline<typename Source::Gpu, Source,
                                  Source::kWidth == 128 && Source::kWarpgroups == 1 ? 3 : 4>;

// Where a block's sums go. Narrow rows fill little of a tile, so several may have been made one.
// Then each block on the diagonal is a part of its own, and the rest is dropped.
struct WgradParts {
  KF_INLINE float* part(int row) const {
    const int64_t size = int64_t{right.divisor + 1} * left.divisor;
    return data + (blockIdx.y * together + row) * size;
  }
  // Stores a float, or a float4 for four columns of left.
  template <class Value>
  KF_INLINE void store(int i, int j, Value value) const {
    const int row = left.quotient(i), own = j - row * right.divisor;
    if (row >= together || !inside(own, right.divisor)) return;
    float* to = part(row) + int64_t{own} * left.divisor + (i - row * left.divisor);
    *reinterpret_cast<Value*>(to) = value;
  }
  // Adds up the sums that V neighbouring lanes have of the V columns from i on, and stores them.
  template <int V>
  KF_INLINE void store_sums(int i, Lanes<float, V> sums) const {
    const int row = left.quotient(i);
    KF_LANES (c, V) {
      for (int other = 1; other < V; other *= 2) sums[c] += __shfl_xor_sync(~0u, sums[c], other);
      if (row >= together || threadIdx.x % V != c) continue;
      part(row)[int64_t{right.divisor - row} * left.divisor + i + c] = sums[c];
    }
  }

  float* data;
  Divisor left, right;  // the widths of one row
  int together;
};

}  // namespace on_cuda
}  // namespace kf
