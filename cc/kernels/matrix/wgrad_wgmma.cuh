// The main loops of wgrad.h on Hopper's TMA and wgmma.
#pragma once

#include "kernels/matrix/mainloops.cuh"
#include "kernels/matrix/wgrad_parts.cuh"

namespace kf {
inline namespace on_cuda {

// Both operands, in boxes of kDepth rows by 128 bytes. A stage holds left's boxes, then right's.
template <class T, int kDepth, int kHeight = 128>
struct WgradMaps {
  explicit WgradMaps(const Wgrad<T>& wgrad)
      : left(tensor_map(wgrad.left, wgrad.rows, wgrad.left_width, kDepth, 0, false)),
        right(tensor_map(wgrad.right, wgrad.rows, wgrad.right_width, kDepth, wgrad.right_pitch,
                         false)) {}

  // A box past the last column is not copied: what lies in its place reaches only results that
  // are never stored.
  KF_INLINE void copy(char* stage, const WgradTile& tile, int top, int left_boxes, int right_boxes,
                      uint64_t* arrived) const {
    constexpr int kColumns = 128 / sizeof(T), kBytes = kDepth * 128;
    Barrier::arrive_and_expect_tx(arrived, (left_boxes + right_boxes) * kBytes);
    KF_LANES (box, kHeight / kColumns) {
      char* to = stage + box * kBytes;
      if (box < left_boxes) copy_box(to, left, top, tile.left + kColumns * box, arrived);
      to += kHeight / kColumns * kBytes;
      if (box < right_boxes) copy_box(to, right, top, tile.right + kColumns * box, arrived);
    }
  }

  CUtensorMap left, right;
};

// For 16-bit operands, which wgmma can read transposed. The threads have nothing else to do while
// it runs, so they add up the columns. Two warpgroups share the right operand, and so read less of
// it from L2.
template <class T, int kTileWidth, bool kShifted, int kGroups = 1>
struct HopperWgrad {
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900;
  static constexpr int kWidth = kTileWidth, kWarpgroups = kGroups, kDepth = 64;
  static constexpr int kStages = kWidth == 128 && kGroups == 1 ? 3 : 4;
  static constexpr bool kOneBlockSaturates = !kShifted;
  static constexpr int kBoxBytes = kDepth * 128, kLeftBytes = 2 * kGroups * kBoxBytes;
  static constexpr int kStageBytes = kLeftBytes + kWidth / 64 * kBoxBytes;
  static constexpr int kFewestStages = kStages, kMostStages = kStages, kSpareBytes = kSharedSlack;
  using Maps = WgradMaps<T, kDepth, 128 * kGroups>;

  // Shifts one piece of every eighth row, in place.
  KF_INLINE static void subtract(char* first, const Packed<T, 8>& shift, int64_t rows_left) {
    KF_LANES (i, kDepth / 8) {
      auto& piece = *reinterpret_cast<uint4*>(first + i * 8 * 128);
      auto pairs = bit_cast<Lanes<uint32_t, 4>>(piece);
      KF_LANES (c, 4) pairs[c] = subtract_pair<T>(pairs[c], bit_cast<Lanes<uint32_t, 4>>(shift)[c]);
      if (8 * i < rows_left) piece = bit_cast<uint4>(pairs);
    }
  }

  template <class Problem>
  KF_INLINE static void run(const Maps& maps, const Problem& wgrad, const WgradParts& parts, int) {
    __shared__ uint64_t arrived[kStages];
    init_barriers<kStages>(arrived);
    char* const memory = shared_memory();
    const WgradTile tile(wgrad.left_width, kWidth, 128 * kGroups);
    const int stride = gridDim.y * kDepth;
    // A Gram matrix's diagonal tiles read one operand twice.
    const bool diagonal = kShifted && tile.left == tile.right;
    const int left_boxes = min(2 * kGroups, (wgrad.left_width - tile.left + 63) / 64);
    const int right_boxes = diagonal                                             ? 0
                            : kWidth > 64 && wgrad.right_width - tile.right > 64 ? 2
                                                                                 : 1;
    auto fill_stage = [&](int stage, int64_t top) {
      if (top >= wgrad.rows || !is_producer()) return;
      maps.copy(memory + stage * kStageBytes, tile, top, left_boxes, right_boxes, arrived + stage);
    };
    KF_LANES (stage, kStages) fill_stage(stage, blockIdx.y * kDepth + stage * stride);

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, piece = threadIdx.x / 8;
    const int group = kGroups == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / kMatrixThreads, 0);
    const int own = piece / 8 * kBoxBytes + lane % 8 * 128 + (piece % 8 ^ lane % 8) * 16;
    // This thread's columns in the left tile and, if it is wide enough, the right.
    Packed<T, 8> shifts[2] = {};
    bool shifts_any = false;
    KF_LANES (side, kShifted ? 2 : 0) {
      const int column = (side ? tile.right : tile.left) + 8 * piece;
      if (column < wgrad.left_width) shifts[side] = fetch<8>(wgrad.shift + column);
      const uint4 bits = shifts[side].unit[0];
      shifts_any |= __syncthreads_or(bits.x | bits.y | bits.z | bits.w);
    }
    [[maybe_unused]] constexpr int kPieces = kWidth / 8;
    [[maybe_unused]] typename Prologue<T>::Constants constants;
    if constexpr (kHasPrologue<Problem>)
      constants = wgrad.prologue.prepare(tile.right + threadIdx.x % kPieces * 8);
    float acc[2][kWidth / 2] = {};
    Lanes<float, 8> sums = {};
    if constexpr (kGroups > 1) await_wgmma(acc);
    const bool adds_columns = tile.right == 0 && wgrad.has_sums;
    int stage = 0, phase = 0;
    for (int64_t top = blockIdx.y * kDepth; top < wgrad.rows; top += stride) {
      char* from = memory + stage * kStageBytes;
      Barrier::wait(arrived + stage, phase);
      if (shifts_any) {
        subtract(from + own, shifts[0], wgrad.rows - top - lane % 8);
        if (piece / 8 < right_boxes)
          subtract(from + kLeftBytes + own, shifts[1], wgrad.rows - top - lane % 8);
        publish_to_wgmma();
      }
      if constexpr (kHasPrologue<Problem>) {
        constexpr int kRowsAtOnce = kGroups * kMatrixThreads / kPieces;
        const int row = threadIdx.x / kPieces, side = threadIdx.x % kPieces;
        char* first =
            from + kLeftBytes + side / 8 * kBoxBytes + row * 128 + (side % 8 ^ row % 8) * 16;
        if (side / 8 < right_boxes) {
          wgrad.prologue.template rewrite<kDepth / kRowsAtOnce, kRowsAtOnce>(
              first, kRowsAtOnce * 128, constants, top + row);
        }
        publish_to_wgmma();
      }
      start_wgmma<T, cute::GMMA::Major::MN, kWidth, kDepth>(acc, from + 2 * group * kBoxBytes,
                                                            diagonal ? from : from + kLeftBytes);
      if (adds_columns) {
        KF_LANES (i, kDepth / 8) {
          const auto row =
              unpack(Packed<T, 8>{*reinterpret_cast<uint4*>(from + own + i * 8 * 128)});
          KF_LANES (c, 8) sums[c] += row[c];
        }
      }
      // A block that is alone on its multiprocessor refills a stage during the next one's products.
      kGroups == 1 ? await_wgmma(acc) : cute::warpgroup_wait<1>();
      __syncthreads();
      if (kGroups == 1) {
        fill_stage(stage, top + kStages * stride);
      } else if (top >= stride) {
        fill_stage((stage + kStages - 1) % kStages, top + (kStages - 1) * stride);
      }
      if (++stage == kStages) stage = 0, phase ^= 1;
    }
    await_wgmma(acc);

    KF_LANES (m, 2) {
      KF_LANES (n, kWidth / 8) {
        parts.store_fragment(tile.left + 128 * group + 64 * m + 16 * warp, tile.right + 8 * n,
                             &acc[m][4 * n]);
      }
    }
    KF_LANES (c, 8) {
      KF_LANES (round, 3) sums[c] += __shfl_xor_sync(~0u, sums[c], 1 << round);
      if (tile.right == 0 && lane % 8 == c) parts.store_sum(tile.left + 8 * piece + c, sums[c]);
    }
  }
};

// For float32. wgmma cannot read TF32 transposed, so the left operand goes through registers, and
// the threads transpose the right one in place. A box is 32 x 32, and warp w has box w of each.
//
// Any order of the depth is right if both operands share it. Here each 8 rows give their even rows
// first, and a thread has four neighbouring columns of left. So it reads 16 bytes at a time, and
// meets no bank conflict.
template <int kTileWidth, bool kShifted>
struct HopperWgrad<float, kTileWidth, kShifted> {
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900;
  static constexpr int kWidth = kTileWidth, kStages = kWidth == 128 ? 3 : 4, kDepth = 32;
  static constexpr int kWarpgroups = 1;
  static constexpr bool kOneBlockSaturates = false;
  static constexpr int kBoxBytes = kDepth * 128, kStageBytes = (4 + kWidth / 32) * kBoxBytes;
  static constexpr int kFewestStages = kStages, kMostStages = kStages, kSpareBytes = kSharedSlack;
  using Maps = WgradMaps<float, kDepth>;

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
    uint32_t column[kDepth];
    KF_LANES (row, kDepth) {
      const auto* piece = reinterpret_cast<uint32_t*>(piece_at(box, row, lane / 4));
      column[row] = operand(piece[lane % 4], shift, row < rows_left);
    }
    __syncwarp();
    KF_LANES (piece, 8) {
      const uint32_t* first = column + piece / 2 * 8 + piece % 2;
      *reinterpret_cast<uint4*>(piece_at(box, lane, piece)) = {first[0], first[2], first[4],
                                                               first[6]};
    }
  }

  template <class Problem>
  KF_INLINE static void run(const Maps& maps, const Problem& wgrad, const WgradParts& parts, int) {
    constexpr bool kSplit = kHasLowPart<Problem>;
    __shared__ uint64_t arrived[kStages];
    init_barriers<kStages>(arrived);
    char* const memory = shared_memory();
    const WgradTile tile(wgrad.left_width, kWidth);
    const int stride = gridDim.y * kDepth;
    const int left_boxes = min(4, (wgrad.left_width - tile.left + 31) / 32);
    const int right_boxes = min(kWidth / 32, (wgrad.right_width - tile.right + 31) / 32);
    auto fill_stage = [&](int stage, int64_t top) {
      if (top >= wgrad.rows || !is_producer()) return;
      maps.copy(memory + stage * kStageBytes, tile, top, left_boxes, right_boxes, arrived + stage);
    };
    KF_LANES (stage, kStages) fill_stage(stage, blockIdx.y * kDepth + stage * stride);

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first_column = tile.left + 32 * warp + lane / 4 * 4;
    const float right_shift = shift_of(wgrad, tile.right + threadIdx.x);
    float left_shifts[4];
    KF_LANES (c, 4) left_shifts[c] = shift_of(wgrad, first_column + c);
    float acc[2][kWidth / 2] = {}, sums[4] = {};
    WarpgroupCores::settle(acc);
    int stage = 0, phase = 0;
    for (int64_t top = blockIdx.y * kDepth; top < wgrad.rows; top += stride) {
      char *left = memory + stage * kStageBytes, *right = left + 4 * kBoxBytes;
      const int rows_left = wgrad.rows - top;
      Barrier::wait(arrived + stage, phase);
      if (warp < right_boxes) transpose(right + warp * kBoxBytes, right_shift, rows_left);
      Fragment a[1 + kSplit][4][2];
      KF_LANES (i, 8) {
        const int k = i / 2, row = 8 * k + 2 * (lane % 4) + i % 2;
        const auto bits = bit_cast<Lanes<uint32_t, 4>>(
            *reinterpret_cast<uint4*>(piece_at(left + warp * kBoxBytes, row, lane / 4)));
        KF_LANES (c, 4) {
          const int at = i % 2 * 2 + c % 2;
          uint32_t& high = a[0][k][c / 2][at];
          high = kSplit ? bits[c] : operand(bits[c], left_shifts[c], row < rows_left);
          sums[c] += __uint_as_float(high);
          if constexpr (kSplit) a[1][k][c / 2][at] = low_part(high);
        }
      }
      KF_LANES (i, 32 + 32 * kSplit)
        cute::warpgroup_fence_operand(a[i / 32][i / 8 % 4][i / 4 % 2][i % 4]);
      publish_to_wgmma();
      WarpgroupCores::start();
      KF_LANES (i, 4 + 4 * kSplit)
        WarpgroupCores::multiply<float, false>(2, acc, a[i / 4][i % 4], right, i % 4);
      WarpgroupCores::commit();
      await_wgmma(acc);
      __syncthreads();
      fill_stage(stage, top + kStages * stride);
      if (++stage == kStages) stage = 0, phase ^= 1;
    }

    KF_LANES (i, kWidth / 4) {
      const int at = i / 2 * 4 + i % 2;
      parts.store(first_column, tile.right + i / 2 * 8 + lane % 4 * 2 + i % 2,
                  float4{acc[0][at], acc[0][at + 2], acc[1][at], acc[1][at + 2]});
    }
    KF_LANES (c, 4) {
      KF_LANES (round, 2) sums[c] += __shfl_xor_sync(~0u, sums[c], 1 << round);
      if (tile.right == 0 && lane % 4 == c) parts.store_sum(first_column + c, sums[c]);
    }
  }
};

}  // namespace on_cuda
}  // namespace kf
