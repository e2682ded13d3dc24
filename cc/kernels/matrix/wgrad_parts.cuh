// What the kernels of wgrad.h share. A block computes one 128 x kWidth tile over its share of the
// rows, and writes it as a partial sum, so that the total is added in a fixed order.
#pragma once

#include "kernels/matrix/sm90.cuh"

namespace kf {
inline namespace on_cuda {

struct WgradTile {
  KF_INLINE WgradTile(int left_width, int width, int height = 128) {
    const int across = ceil_div(left_width, height);
    left = blockIdx.x % across * height, right = blockIdx.x / across * width;
  }
  int left, right;
};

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
  KF_INLINE void store_sum(int i, float value) const {
    const int row = left.quotient(i);
    if (row < together) part(row)[int64_t{right.divisor - row} * left.divisor + i] = value;
  }

  // Stores one 16 x 8 accumulator whose first element belongs to columns i of left and j of right.
  KF_INLINE void store_fragment(int i, int j, const float* acc) const {
    KF_LANES (n, 4) {
      store(i + n / 2 * 8 + threadIdx.x % 32 / 4, j + threadIdx.x % 4 * 2 + n % 2, acc[n]);
    }
  }

  float* data;
  Divisor left, right;  // the widths of one row
  int together;
};

template <class T>
KF_INLINE uint32_t subtract_pair(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hsub2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

}  // namespace on_cuda
}  // namespace kf
