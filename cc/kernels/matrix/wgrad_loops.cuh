// The main loops of wgrad.h, for every generation of GPU. `tile` walks the rows behind the
// pipeline.
#pragma once

#include "kernels/matrix/wgrad_parts.cuh"

namespace kf {
inline namespace on_cuda {

// For 16-bit operands, which the tensor cores can read transposed.
template <class Source, class Problem>
struct NarrowWgradLoop {
  using T = typename Problem::Element;
  using Gpu = typename Source::Gpu;
  static constexpr int kWidth = Source::kWidth, kGroups = Source::kWarpgroups;

  // Shifts one piece of every eighth row, in place.
  KF_INLINE static void subtract(char* first, const Packed<T, 8>& shift, int64_t rows_left) {
    KF_LANES (i, 8) {
      auto& piece = *reinterpret_cast<uint4*>(first + i * 8 * 128);
      auto pairs = bit_cast<Lanes<Pair<T>, 4>>(piece);
      KF_LANES (c, 4) pairs[c] = __hsub2(pairs[c], bit_cast<Lanes<Pair<T>, 4>>(shift)[c]);
      if (8 * i < rows_left) piece = bit_cast<uint4>(pairs);
    }
  }

  KF_INLINE static void run(Source tile, WgradPipeline<Source>& pipeline, const Problem& wgrad,
                            const WgradParts& parts) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, piece = threadIdx.x / 8;
    const int group = kGroups == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / kWarpgroupThreads, 0);
    const int own = piece / 8 * Source::kBoxBytes + swizzled(lane % 8, piece % 8);
    // This thread's columns in the left tile and, if it is wide enough, the right.
    Packed<T, 8> shifts[2] = {};
    bool shifts_any = false;
    KF_LANES (side, Source::kShifted ? 2 : 0) {
      const int column = (side ? tile.right : tile.left) + 8 * piece;
      if (column < wgrad.left_width) shifts[side] = fetch<8>(wgrad.shift + column);
      const uint4 bits = shifts[side].unit[0];
      shifts_any |= __syncthreads_or(bits.x | bits.y | bits.z | bits.w);
    }
    constexpr int kPieces = kWidth / 8;
    [[maybe_unused]] const int row = threadIdx.x / kPieces, side = threadIdx.x % kPieces;
    [[maybe_unused]] typename Prologue<T>::Constants constants;
    if constexpr (kHasPrologue<Problem>) constants = wgrad.prologue.prepare(tile.right + 8 * side);
    float acc[2][kWidth / 2] = {};
    Lanes<float, 8> sums = {};
    if constexpr (kGroups > 1) drain<Gpu>(acc);
    const bool adds_columns = tile.right == 0 && wgrad.has_sums;
    for (; tile.more(); tile.advance()) {
      char *left = pipeline.acquire(), *right = left + Source::kLeftBytes;
      if (shifts_any) {
        const int64_t rows_left = wgrad.rows - tile.top - lane % 8;
        subtract(left + own, shifts[0], rows_left);
        if (piece < kPieces && piece / 8 < tile.right_boxes) {
          subtract(right + own, shifts[1], rows_left);
        }
        publish<Gpu>();
      }
      if constexpr (kHasPrologue<Problem>) {
        constexpr int kRowsAtOnce = kGroups * kWarpgroupThreads / kPieces;
        if (side / 8 < tile.right_boxes) {
          wgrad.prologue.template rewrite<64 / kRowsAtOnce, kRowsAtOnce>(
              right + side / 8 * Source::kBoxBytes + swizzled(row, side % 8), kRowsAtOnce * 128,
              constants, tile.top + row);
        }
        publish<Gpu>();
      }
      Gpu::template multiply_tiles<T, true>(acc, left + 2 * group * Source::kBoxBytes,
                                            tile.is_diagonal() ? left : right);
      if (adds_columns) {
        KF_LANES (i, 8) {
          const auto terms = load<8>(reinterpret_cast<const T*>(left + own + i * 8 * 128));
          KF_LANES (c, 8) sums[c] += terms[c];
        }
      }
      // A block that is alone on its multiprocessor refills a stage during the next one's products.
      kGroups == 1 ? drain<Gpu>(acc) : Gpu::template await<1>();
      if (kGroups == 1 || tile.top >= gridDim.y * Source::kSide) pipeline.release();
    }
    drain<Gpu>(acc);

    const int i = tile.left + 128 * group + 16 * warp + lane / 4, j = tile.right + lane % 4 * 2;
    KF_LANES (n, kWidth) {
      const int m = n / (kWidth / 2), at = n % (kWidth / 2);
      parts.store(i + 64 * m + at / 2 % 2 * 8, j + at / 4 * 8 + at % 2, acc[m][at]);
    }
    if (tile.right == 0) parts.store_sums(tile.left + 8 * piece, sums);
  }
};

// For float32, which they cannot. The left operand goes through registers, and the threads
// transpose the right one in place. Warp w has box w of each.
//
// Any order of the depth is right if both operands share it. Here each 8 rows give their even rows
// first, and a thread has four neighbouring columns of left. So it reads 16 bytes at a time, and
// meets no bank conflict.
template <class Source, class Problem>
struct WideWgradLoop {
  using Gpu = typename Source::Gpu;
  static constexpr int kWidth = Source::kWidth, kSide = Source::kSide;
  static constexpr bool kShifted = Source::kShifted, kSplit = kHasLowPart<Problem>;
  static constexpr int kProducts = kSplit && Gpu::kAsynchronous ? 8 : 4;

  // Rows past the end arrive as zeros, and must stay so.
  KF_INLINE static uint32_t operand(uint32_t bits, float shift, bool exists) {
    bits = round_tf32(bits);
    if (!kShifted) return bits;
    return exists ? round_tf32(__float_as_uint(__uint_as_float(bits) - shift)) : 0;
  }
  KF_INLINE static float shift_of(const Wgrad<float>& wgrad, int column) {
    return kShifted && column < wgrad.left_width ? wgrad.shift[column] : 0;
  }

  // Each lane's column becomes its row.
  KF_INLINE static void transpose(char* box, float shift, int rows_left) {
    const int lane = threadIdx.x % 32;
    uint32_t column[kSide];
    KF_LANES (row, kSide) {
      const auto* piece = reinterpret_cast<uint32_t*>(box + swizzled(row, lane / 4));
      column[row] = operand(piece[lane % 4], shift, row < rows_left);
    }
    __syncwarp();
    KF_LANES (piece, 8) {
      const uint32_t* at = column + piece / 2 * 8 + piece % 2;
      *reinterpret_cast<uint4*>(box + swizzled(lane, piece)) = {at[0], at[2], at[4], at[6]};
    }
  }

  KF_INLINE static void run(Source tile, WgradPipeline<Source>& pipeline, const Problem& wgrad,
                            const WgradParts& parts) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, own = warp * Source::kBoxBytes;
    const int first_column = tile.left + 32 * warp + lane / 4 * 4;
    const bool transposes = warp < min(kWidth / kSide, tile.right_boxes);
    const float right_shift = shift_of(wgrad, tile.right + threadIdx.x);
    float left_shifts[4];
    KF_LANES (c, 4) left_shifts[c] = shift_of(wgrad, first_column + c);
    float acc[2][kWidth / 2] = {};
    Lanes<float, 4> sums = {};
    Gpu::settle(acc);
    for (; tile.more(); tile.advance()) {
      char *left = pipeline.acquire(), *right = left + Source::kLeftBytes;
      const int rows_left = wgrad.rows - tile.top;
      if (transposes) transpose(right + own, right_shift, rows_left);
      Fragment a[kProducts][2];
      KF_LANES (i, 8) {
        const int k = i / 2, row = 8 * k + 2 * (lane % 4) + i % 2;
        const auto bits = bit_cast<Lanes<uint32_t, 4>>(
            *reinterpret_cast<uint4*>(left + own + swizzled(row, lane / 4)));
        KF_LANES (c, 4) {
          const int at = i % 2 * 2 + c % 2;
          uint32_t& high = a[k][c / 2][at];
          high = kSplit ? bits[c] : operand(bits[c], left_shifts[c], row < rows_left);
          sums[c] += __uint_as_float(high);
          if constexpr (kProducts > 4) a[4 + k][c / 2][at] = low_part(high);
        }
      }
      KF_LANES (k, kProducts) Gpu::settle(a[k]);
      publish<Gpu>();
      Gpu::start();
      if constexpr (kSplit && !Gpu::kAsynchronous) {
        KF_LANES (k, 2) multiply_split(acc, a + 2 * k, right, 2 * k);
      } else {
        KF_LANES (k, kProducts) Gpu::template multiply<float, false>(2, acc, a[k], right, k % 4);
      }
      Gpu::commit();
      drain<Gpu>(acc);
      pipeline.release();
    }

    KF_LANES (i, kWidth / 4) {
      const int at = i / 2 * 4 + i % 2;
      parts.store(first_column, tile.right + i / 2 * 8 + lane % 4 * 2 + i % 2,
                  float4{acc[0][at], acc[0][at + 2], acc[1][at], acc[1][at + 2]});
    }
    if (tile.right == 0) parts.store_sums(first_column, sums);
  }
};

}  // namespace on_cuda
}  // namespace kf
