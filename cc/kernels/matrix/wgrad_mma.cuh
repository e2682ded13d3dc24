// The main loop of wgrad.h on mma.sync, for the GPUs before Hopper.
#pragma once

#include "kernels/matrix/wgrad_parts.cuh"

namespace kf {
inline namespace on_cuda {

// Four warps in a square, each with 64 x kWidth / 2 of the tile. `Gpu` is Ampere or Turing.
template <class T, int kTileWidth, bool kShifted, class Gpu>
struct MmaWgrad {
  static constexpr int kFirstArchitecture = Gpu::kFirstArchitecture, kLastArchitecture = 1 << 20;
  static constexpr int kWidth = kTileWidth, kFewestStages = 1, kMostStages = Gpu::kMostStages;
  static constexpr int kWarpgroups = 1;
  static constexpr bool kOneBlockSaturates = false;
  static constexpr int kDepth = 4 * kLanes<T>;  // rows in a stage: two mma's worth
  // Eight spare elements a row spread the fragment loads over the banks.
  static constexpr int kLeftPitch = 128 + 8, kRightPitch = kWidth + 8;
  static constexpr int kStageBytes = kDepth * (kLeftPitch + kRightPitch) * sizeof(T);
  static constexpr int kSpareBytes = 0;

  struct Maps {
    explicit Maps(const Wgrad<T>&) {}
  };

  KF_INLINE static T* left_tile(int stage) {
    return reinterpret_cast<T*>(dynamic_shared_memory() + stage * kStageBytes);
  }
  KF_INLINE static T* right_tile(int stage) { return left_tile(stage) + kDepth * kLeftPitch; }

  // A thread's pieces of one matrix's tile: the same columns of every kRowsAtOnce-th row.
  template <int kColumns>
  struct Pieces {
    static constexpr int kAcross = kColumns / kLanes<T>, kRowsAtOnce = kMatrixThreads / kAcross;
    static constexpr int kCount = kDepth / kRowsAtOnce, kStride = kRowsAtOnce * (kColumns + 8);

    KF_INLINE static int offset() { return threadIdx.x % kAcross * kLanes<T>; }
    KF_INLINE static T* first(T* tile) {
      return tile + threadIdx.x / kAcross * (kColumns + 8) + offset();
    }

    // Rows past the end are zeros, or the shift, which comes to the same.
    template <class Copy>
    KF_INLINE static void each(const Wgrad<T>& wgrad, const T* matrix, int width, int pitch,
                               int64_t top, int first_column, int first_piece, const Copy& copy) {
      const int row = threadIdx.x / kAcross, rows_left = wgrad.rows - top - row;
      const bool exists = first_column + offset() < width;
      const int column = exists ? first_column + offset() : 0;
      const T* from = matrix + (top + row) * pitch + column;
      const T* beyond = kShifted ? wgrad.shift + column : matrix;
      KF_LANES (i, kCount) {
        const bool inside = i * kRowsAtOnce < rows_left;
        copy(first_piece + i, inside ? from + i * kRowsAtOnce * pitch : beyond,
             exists && (inside || kShifted));
      }
    }
  };
  using Left = Pieces<128>;
  using Right = Pieces<kWidth>;

  struct Source {
    static constexpr int kPieces = Left::kCount + Right::kCount;

    KF_INLINE static void* place(int stage, int i) {
      return i < Left::kCount
                 ? Left::first(left_tile(stage)) + i * Left::kStride
                 : Right::first(right_tile(stage)) + (i - Left::kCount) * Right::kStride;
    }

    template <class Copy>
    KF_INLINE void next(const Copy& copy) {
      if (top >= wgrad.rows) return;
      Left::each(wgrad, wgrad.left, wgrad.left_width, wgrad.left_width, top, tile.left, 0, copy);
      Right::each(wgrad, wgrad.right, wgrad.right_width, wgrad.right_pitch, top, tile.right,
                  Left::kCount, copy);
      top += gridDim.y * kDepth;
    }

    const Wgrad<T> wgrad;
    const WgradTile tile;
    int64_t top = blockIdx.y * kDepth;
  };

  // A fragment's register holds one column: one row of it for TF32, otherwise two.
  KF_INLINE static uint32_t spread(T value) {
    if constexpr (sizeof(T) == 4)
      return bit_cast<uint32_t>(value);
    else
      return bit_cast<uint16_t>(value) * 0x10001u;
  }
  KF_INLINE static uint32_t shift_of(const Wgrad<T>& wgrad, int column) {
    return kShifted && column < wgrad.left_width ? spread(wgrad.shift[column]) : 0;
  }
  KF_INLINE static uint32_t operand(uint32_t value, uint32_t shift) {
    if constexpr (sizeof(T) == 4) {
      value = round_tf32(value);
      if (!kShifted) return value;
      return round_tf32(__float_as_uint(__uint_as_float(value) - __uint_as_float(shift)));
    } else {
      return kShifted ? subtract_pair<T>(value, shift) : value;
    }
  }

  // Loads 16 columns by one mma's depth. Register 2 * k + c has half k of the rows, half c of the
  // columns. With kSplit, they are left as they are.
  template <int kPitch, bool kSplit = false>
  KF_INLINE static void load_block(uint32_t (&to)[4], const T* corner, const uint32_t* shifts) {
    const int lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 4) {
      KF_LANES (i, 4)
        to[i] = spread(corner[(i / 2 * 4 + lane % 4) * kPitch + i % 2 * 8 + lane / 4]);
    } else {
      const T* row = corner + (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 8;
      load_fragments<cute::SM75_U16x8_LDSM_T>(to, row);
    }
    KF_LANES (i, kSplit ? 0 : 4) to[i] = operand(to[i], shifts[i % 2]);
  }

  KF_INLINE static uint32_t pair_of(float first, float second) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }

  template <class Problem>
  KF_INLINE static void run(const Maps&, const Problem& wgrad, const WgradParts& parts,
                            int stages) {
    constexpr int kBlocks = kWidth / 32;
    const WgradTile tile(wgrad.left_width, kWidth);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int left = warp % 2 * 64, right = warp / 2 * (kWidth / 2);
    const bool idle = tile.left + left >= wgrad.left_width, sums_columns = tile.right + right == 0;
    uint32_t left_shifts[8], right_shifts[2 * kBlocks];
    KF_LANES (i, 8) left_shifts[i] = shift_of(wgrad, tile.left + left + 8 * i + lane / 4);
    KF_LANES (i, 2 * kBlocks)
      right_shifts[i] = shift_of(wgrad, tile.right + right + 8 * i + lane / 4);

    float acc[4][2 * kBlocks][4] = {}, sums[4][4] = {};
    int64_t top = blockIdx.y * kDepth;
    auto rewrite = [&](int stage) {
      if constexpr (kHasPrologue<Problem>) {
        wgrad.prologue.template rewrite<Right::kCount, Right::kRowsAtOnce>(
            Right::first(right_tile(stage)), Right::kStride * sizeof(T),
            wgrad.prologue.prepare(tile.right + Right::offset()),
            top + threadIdx.x / Right::kAcross);
      }
    };
    auto multiply = [&](int stage) {
      if (idle) return;
      const uint32_t ones = spread(narrow<T>(1));
      // The low parts need few bits. So one GEMM in bfloat16, twice as deep, takes those of both
      // halves of the stage.
      constexpr bool kSplit = kHasLowPart<Problem>;
      [[maybe_unused]] uint32_t low[4][4], earlier[kBlocks][4];
      KF_LANES (k, 2) {
        const T* a_rows = left_tile(stage) + k * kDepth / 2 * kLeftPitch + left;
        const T* b_rows = right_tile(stage) + k * kDepth / 2 * kRightPitch + right;
        uint32_t a[4][4], b[4];
        KF_LANES (m, 4) load_block<kLeftPitch, kSplit>(a[m], a_rows + 16 * m, left_shifts + 2 * m);
        KF_LANES (i, kSplit ? 16 : 0) {
          const float part = dropped_part(__uint_as_float(a[i / 4][i % 4]));
          uint32_t& kept = low[i / 4][i % 4];
          kept = k == 0 ? __float_as_uint(part) : pair_of(__uint_as_float(kept), part);
        }
        KF_LANES (n, kBlocks) {
          load_block<kRightPitch>(b, b_rows + 16 * n, right_shifts + 2 * n);
          KF_LANES (m, 4) {
            Gpu::template mma<T>(acc[m][2 * n], a[m], b[0], b[2]);
            Gpu::template mma<T>(acc[m][2 * n + 1], a[m], b[1], b[3]);
          }
          if constexpr (kSplit) {
            uint32_t (&both)[4] = earlier[n];
            KF_LANES (i, 4) {
              both[i] = k == 0 ? b[i] : pair_of(__uint_as_float(both[i]), __uint_as_float(b[i]));
            }
            KF_LANES (m, 4 * k) {
              Gpu::template mma<BFloat16>(acc[m][2 * n], low[m], both[0], both[2]);
              Gpu::template mma<BFloat16>(acc[m][2 * n + 1], low[m], both[1], both[3]);
            }
          }
        }
        if (sums_columns) {
          KF_LANES (m, 4) Gpu::template mma<T>(sums[m], a[m], ones, ones);
          if constexpr (kSplit) {
            KF_LANES (m, 4 * k)
              Gpu::template mma<BFloat16>(sums[m], low[m], pair_of(1, 1), pair_of(1, 1));
          }
        }
      }
    };
    typename Gpu::template Pipeline<Source> pipeline(Source{wgrad, tile}, stages);
    for (; top < wgrad.rows; top += gridDim.y * kDepth) pipeline.step(rewrite, multiply);

    KF_LANES (m, 4) {
      const int i = tile.left + left + 16 * m;
      KF_LANES (n, 2 * kBlocks) parts.store_fragment(i, tile.right + right + 8 * n, acc[m][n]);
      KF_LANES (h, 2) {
        if (sums_columns && lane % 4 == 0) parts.store_sum(i + 8 * h + lane / 4, sums[m][2 * h]);
      }
    }
  }
};

}  // namespace on_cuda
}  // namespace kf
