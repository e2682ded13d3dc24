// out = a @ b.T in true float32, for matrices of weights' size. Every size is a multiple of four.
#pragma once

#include <numeric>

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

#ifdef __CUDACC__

// The output is small, so a block takes only 32 x 32 of it and its eight warps share the depth. A
// thread has 8 x 4 sums, on rows 4 apart and columns 8 apart, which keeps its loads off each
// other's banks.
static __global__ void __launch_bounds__(kThreads)
    small_product_kernel(const float* a, const float* b, float* out, int rows, int columns,
                         int depth) {
  constexpr int kSide = 32, kDepth = 128, kWarps = kThreads / 32;
  __shared__ float4 tiles[2][kSide][kDepth / 4 + 1];
  await_previous_kernel();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int top = blockIdx.y * kSide, left = blockIdx.x * kSide;
  float4 next[2][kSide / kWarps];
  auto read = [&](int first) {
    const int k = first + 4 * lane;
    KF_LANES (i, 2 * kSide / kWarps) {
      const int side = i % 2, row = (side ? left : top) + i / 2 * kWarps + warp;
      const bool exists = k < depth && row < (side ? columns : rows);
      next[side][i / 2] =
          exists ? *reinterpret_cast<const float4*>((side ? b : a) + row * depth + k) : float4{};
    }
  };
  float sums[8][4] = {};
  read(0);
  for (int first = 0; first < depth; first += kDepth) {
    KF_LANES (i, 2 * kSide / kWarps) tiles[i % 2][i / 2 * kWarps + warp][lane] = next[i % 2][i / 2];
    __syncthreads();
    read(first + kDepth);
    KF_LANES (step, kDepth / 4 / kWarps) {
      const int k = step * kWarps + warp;
      KF_LANES (i, 32) {
        const float4 x = tiles[0][i / 4 * 4 + lane / 8][k], y = tiles[1][i % 4 * 8 + lane % 8][k];
        float& sum = sums[i / 4][i % 4];
        sum = fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sum))));
      }
    }
    __syncthreads();
  }
  auto& shares = reinterpret_cast<float (&)[kWarps][kSide][kSide + 1]>(tiles);
  KF_LANES (i, 32) shares[warp][i / 4 * 4 + lane / 8][i % 4 * 8 + lane % 8] = sums[i / 4][i % 4];
  __syncthreads();
  for (int row = warp; row < kSide && top + row < rows && left + lane < columns; row += kWarps) {
    float total = 0;
    KF_LANES (w, kWarps) total += shares[w][row][lane];
    out[(top + row) * columns + left + lane] = total;
  }
}

#endif

static void multiply_rows(Device& device, const float* a, const float* b, float* out, int rows,
                          int columns, int depth) {
#ifdef __CUDACC__
  const dim3 grid(ceil_div(columns, 32), ceil_div(rows, 32));
  device.launch(small_product_kernel, grid, kThreads, 0, a, b, out, rows, columns, depth);
#else
  device.for_each(int64_t{rows} * columns, [=](int64_t at) {
    const float* row = a + at / columns * depth;
    out[at] = std::inner_product(row, row + depth, b + at % columns * depth, 0.f);
  });
#endif
}

}  // namespace KF_PLATFORM
}  // namespace kf
