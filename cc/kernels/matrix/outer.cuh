// The kernels of outer.h. A block computes one 128 x kWidth tile over its share of the rows, and
// writes it as a partial sum, so that the total is added in a fixed order.
#pragma once

#include "kernels/matrix/sm90.cuh"

namespace kf {
inline namespace on_cuda {

struct OuterTile {
  KF_INLINE OuterTile(int left_width, int width) {
    const int across = ceil_div(left_width, 128);
    left = blockIdx.x % across * 128, right = blockIdx.x / across * width;
  }
  int left, right;
};

// Where a block's sums go. Narrow rows fill little of a tile, so several may have been made one.
// Then each block on the diagonal is a part of its own, and the rest is dropped.
struct OuterParts {
  KF_INLINE float* part(int row) const {
    const int64_t size = int64_t{right.divisor + 1} * left.divisor;
    return data + (blockIdx.y * together + row) * size;
  }
  KF_INLINE void store(int i, int j, float value) const {
    const int row = left.quotient(i), own = j - row * right.divisor;
    if (row >= together || !inside(own, right.divisor)) return;
    part(row)[int64_t{own} * left.divisor + (i - row * left.divisor)] = value;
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

// Four warps in a square, each with 64 x kWidth / 2 of the tile. `Gpu` is Ampere or Turing.
template <class T, int kTileWidth, bool kShifted, class Gpu>
struct MmaOuter {
  static constexpr int kFirstArchitecture = Gpu::kFirstArchitecture, kLastArchitecture = 1 << 20;
  static constexpr int kWidth = kTileWidth, kFewestSlots = 1, kMostSlots = Gpu::kMostSlots;
  static constexpr bool kOneBlockSaturates = false;
  static constexpr int kDepth = 4 * kLanes<T>;  // rows in a slot: two mma's worth
  // Eight spare elements a row spread the fragment loads over the banks.
  static constexpr int kLeftPitch = 128 + 8, kRightPitch = kWidth + 8;
  static constexpr int kSlotBytes = kDepth * (kLeftPitch + kRightPitch) * sizeof(T);
  static constexpr int kSpareBytes = 0;

  struct Maps {
    explicit Maps(const Outer<T>&) {}
  };

  KF_INLINE static T* left_tile(int slot) {
    return reinterpret_cast<T*>(dynamic_shared_memory() + slot * kSlotBytes);
  }
  KF_INLINE static T* right_tile(int slot) { return left_tile(slot) + kDepth * kLeftPitch; }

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
    KF_INLINE static void each(const Outer<T>& outer, const T* matrix, int width, int pitch,
                               int64_t top, int first_column, int first_piece, const Copy& copy) {
      const int row = threadIdx.x / kAcross, rows_left = outer.rows - top - row;
      const bool exists = first_column + offset() < width;
      const int column = exists ? first_column + offset() : 0;
      const T* from = matrix + (top + row) * pitch + column;
      const T* beyond = kShifted ? outer.shift + column : matrix;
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

    KF_INLINE static void* place(int slot, int i) {
      return i < Left::kCount
                 ? Left::first(left_tile(slot)) + i * Left::kStride
                 : Right::first(right_tile(slot)) + (i - Left::kCount) * Right::kStride;
    }

    template <class Copy>
    KF_INLINE void next(const Copy& copy) {
      if (top >= outer.rows) return;
      Left::each(outer, outer.left, outer.left_width, outer.left_width, top, tile.left, 0, copy);
      Right::each(outer, outer.right, outer.right_width, outer.right_pitch, top, tile.right,
                  Left::kCount, copy);
      top += gridDim.y * kDepth;
    }

    const Outer<T> outer;
    const OuterTile tile;
    int64_t top = blockIdx.y * kDepth;
  };

  // A fragment's register holds one column: one row of it for TF32, otherwise two.
  KF_INLINE static uint32_t spread(T value) {
    if constexpr (sizeof(T) == 4)
      return bit_cast<uint32_t>(value);
    else
      return bit_cast<uint16_t>(value) * 0x10001u;
  }
  KF_INLINE static uint32_t shift_of(const Outer<T>& outer, int column) {
    return kShifted && column < outer.left_width ? spread(outer.shift[column]) : 0;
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
  KF_INLINE static void run(const Maps&, const Problem& outer, const OuterParts& parts, int slots) {
    constexpr int kBlocks = kWidth / 32;
    const OuterTile tile(outer.left_width, kWidth);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int left = warp % 2 * 64, right = warp / 2 * (kWidth / 2);
    const bool idle = tile.left + left >= outer.left_width, sums_columns = tile.right + right == 0;
    uint32_t left_shifts[8], right_shifts[2 * kBlocks];
    KF_LANES (i, 8) left_shifts[i] = shift_of(outer, tile.left + left + 8 * i + lane / 4);
    KF_LANES (i, 2 * kBlocks)
      right_shifts[i] = shift_of(outer, tile.right + right + 8 * i + lane / 4);

    float acc[4][2 * kBlocks][4] = {}, sums[4][4] = {};
    int64_t top = blockIdx.y * kDepth;
    auto rewrite = [&](int slot) {
      if constexpr (kHasPrologue<Problem>) {
        outer.prologue.template rewrite<Right::kCount, Right::kRowsAtOnce>(
            Right::first(right_tile(slot)), Right::kStride * sizeof(T),
            outer.prologue.prepare(tile.right + Right::offset()),
            top + threadIdx.x / Right::kAcross);
      }
    };
    auto multiply = [&](int slot) {
      if (idle) return;
      const uint32_t ones = spread(narrow<T>(1));
      // The low parts need few bits. So one product in bfloat16, twice as deep, takes those of both
      // halves of the slot.
      constexpr bool kSplit = kHasLowPart<Problem>;
      [[maybe_unused]] uint32_t low[4][4], earlier[kBlocks][4];
      KF_LANES (k, 2) {
        const T* a_rows = left_tile(slot) + k * kDepth / 2 * kLeftPitch + left;
        const T* b_rows = right_tile(slot) + k * kDepth / 2 * kRightPitch + right;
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
    typename Gpu::template Ring<Source> ring(Source{outer, tile}, slots);
    for (; top < outer.rows; top += gridDim.y * kDepth) ring.step(rewrite, multiply);

    KF_LANES (m, 4) {
      const int i = tile.left + left + 16 * m;
      KF_LANES (n, 2 * kBlocks) parts.store_fragment(i, tile.right + right + 8 * n, acc[m][n]);
      KF_LANES (h, 2) {
        if (sums_columns && lane % 4 == 0) parts.store_sum(i + 8 * h + lane / 4, sums[m][2 * h]);
      }
    }
  }
};

// For 16-bit operands, which wgmma can read transposed. The threads have nothing else to do while
// it runs, so they add up the columns.
template <class T, int kTileWidth, bool kShifted>
struct HopperOuter {
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900;
  static constexpr int kWidth = kTileWidth, kSlots = kWidth == 128 ? 3 : 4, kDepth = 64;
  static constexpr bool kOneBlockSaturates = !kShifted;
  static constexpr int kBoxBytes = kDepth * 128, kSlotBytes = (2 + kWidth / 64) * kBoxBytes;
  static constexpr int kFewestSlots = kSlots, kMostSlots = kSlots, kSpareBytes = kSharedSlack;

  struct Maps {
    explicit Maps(const Outer<T>& outer)
        : left(tensor_map(outer.left, outer.rows, outer.left_width, kDepth)),
          right(tensor_map(outer.right, outer.rows, outer.right_width, kDepth, outer.right_pitch)) {
    }
    CUtensorMap left, right;
  };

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
  KF_INLINE static void run(const Maps& maps, const Problem& outer, const OuterParts& parts, int) {
    __shared__ uint64_t arrived[kSlots];
    init_barriers<kSlots>(arrived);
    char* const memory = shared_memory();
    const OuterTile tile(outer.left_width, kWidth);
    const int stride = gridDim.y * kDepth;
    // A Gram matrix's diagonal tiles read one operand twice. A box past the last column is not
    // copied: what lies in its place reaches only results that are never stored.
    const bool diagonal = kShifted && tile.left == tile.right;
    const int left_boxes = outer.left_width - tile.left > 64 ? 2 : 1;
    const int right_boxes = diagonal                                             ? 0
                            : kWidth > 64 && outer.right_width - tile.right > 64 ? 2
                                                                                 : 1;
    auto fill_slot = [&](int slot, int64_t top) {
      if (top >= outer.rows || !is_producer()) return;
      char* to = memory + slot * kSlotBytes;
      Barrier::arrive_and_expect_tx(arrived + slot, (left_boxes + right_boxes) * kBoxBytes);
      KF_LANES (box, 2) {
        if (box < left_boxes)
          copy_box(to + box * kBoxBytes, maps.left, top, tile.left + 64 * box, arrived + slot);
        if (box < right_boxes)
          copy_box(to + (2 + box) * kBoxBytes, maps.right, top, tile.right + 64 * box,
                   arrived + slot);
      }
    };
    KF_LANES (slot, kSlots) fill_slot(slot, blockIdx.y * kDepth + slot * stride);

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, piece = threadIdx.x / 8;
    const int own = piece / 8 * kBoxBytes + lane % 8 * 128 + (piece % 8 ^ lane % 8) * 16;
    // This thread's columns in the left tile and, if it is wide enough, the right.
    Packed<T, 8> shifts[2] = {};
    bool shifts_any = false;
    KF_LANES (side, kShifted ? 2 : 0) {
      const int column = (side ? tile.right : tile.left) + 8 * piece;
      if (column < outer.left_width) shifts[side] = fetch<8>(outer.shift + column);
      const uint4 bits = shifts[side].unit[0];
      shifts_any |= __syncthreads_or(bits.x | bits.y | bits.z | bits.w);
    }
    [[maybe_unused]] constexpr int kPieces = kWidth / 8;
    [[maybe_unused]] typename Prologue<T>::Constants constants;
    if constexpr (kHasPrologue<Problem>)
      constants = outer.prologue.prepare(tile.right + threadIdx.x % kPieces * 8);
    float acc[2][kWidth / 2] = {};
    Lanes<float, 8> sums = {};
    int slot = 0, phase = 0;
    for (int64_t top = blockIdx.y * kDepth; top < outer.rows; top += stride) {
      char* from = memory + slot * kSlotBytes;
      Barrier::wait(arrived + slot, phase);
      if (shifts_any) {
        subtract(from + own, shifts[0], outer.rows - top - lane % 8);
        if (piece / 8 < right_boxes)
          subtract(from + 2 * kBoxBytes + own, shifts[1], outer.rows - top - lane % 8);
        publish_to_wgmma();
      }
      if constexpr (kHasPrologue<Problem>) {
        constexpr int kRowsAtOnce = kMatrixThreads / kPieces;
        const int row = threadIdx.x / kPieces, side = threadIdx.x % kPieces;
        char* first = from + (2 + side / 8) * kBoxBytes + row * 128 + (side % 8 ^ row % 8) * 16;
        if (side / 8 < right_boxes) {
          outer.prologue.template rewrite<kDepth / kRowsAtOnce, kRowsAtOnce>(
              first, kRowsAtOnce * 128, constants, top + row);
        }
        publish_to_wgmma();
      }
      start_wgmma<T, cute::GMMA::Major::MN, kWidth, kDepth>(acc, from,
                                                            diagonal ? from : from + 2 * kBoxBytes);
      if (tile.right == 0) {
        KF_LANES (i, kDepth / 8) {
          const auto row =
              unpack(Packed<T, 8>{*reinterpret_cast<uint4*>(from + own + i * 8 * 128)});
          KF_LANES (c, 8) sums[c] += row[c];
        }
      }
      await_wgmma(acc);
      __syncthreads();
      fill_slot(slot, top + kSlots * stride);
      if (++slot == kSlots) slot = 0, phase ^= 1;
    }

    KF_LANES (m, 2) {
      KF_LANES (n, kWidth / 8) {
        parts.store_fragment(tile.left + 64 * m + 16 * warp, tile.right + 8 * n, &acc[m][4 * n]);
      }
    }
    KF_LANES (c, 8) {
      KF_LANES (round, 3) sums[c] += __shfl_xor_sync(~0u, sums[c], 1 << round);
      if (tile.right == 0 && lane % 8 == c) parts.store_sum(tile.left + 8 * piece + c, sums[c]);
    }
  }
};

template <class Problem, class Method>
__global__ void __launch_bounds__(kMatrixThreads, 2)
    outer_kernel(const __grid_constant__ typename Method::Maps maps, Problem outer,
                 OuterParts parts, int slots) {
  if constexpr (kCompiles<Method>) {
    await_previous_kernel();
    Method::run(maps, outer, parts, slots);
  } else {
    __trap();
  }
}

template <class Method, class Problem>
void launch_outer(Device& device, const Problem& outer, const OuterParts& parts,
                  Partials<float>& partials) {
  const int tiles = ceil_div(outer.left_width, 128) * ceil_div(outer.right_width, Method::kWidth);
  const auto kernel = outer_kernel<Problem, Method>;
  // Where memory is the limit, a further block on each multiprocessor only adds partial tiles.
  const bool saturates = Method::kOneBlockSaturates && !kHasPrologue<Problem>;
  const Fit fit = fit_ring<Method>(kernel, saturates && tiles > 1 && tiles < 8 ? 1 : 2);
  const int filling = std::max(1, fit.resident * current_limits().multiprocessors / tiles);
  const int down = std::min(partials.parts, filling);
  partials.parts = down * parts.together;
  if (outer.rows == 0) return;
  device.launch(kernel, dim3(tiles, down), kMatrixThreads, fit.shared_bytes,
                typename Method::Maps(outer), outer, parts, fit.slots);
}

// Returns how many neighbouring rows fit in one tile, within a sample.
template <class T>
int rows_together(const Call& call, const Outer<T>& outer) {
  const int64_t pixels = pixels_of(call.shape("x"));
  const int widest = std::max(outer.left_width, outer.right_width);
  int count = outer.right_pitch == outer.right_width && widest <= 32 ? kMostTogether : 1;
  while (count > 1 && (count * widest > 128 || pixels % count)) count /= 2;
  return count;
}

template <bool kShifted, class Problem>
Partials<float> sum_outer(const Call& call, Device& device, const Problem& narrow) {
  using T = typename Problem::Element;
  const int together = rows_together(call, narrow);
  Problem outer = narrow;
  if constexpr (kHasPrologue<Problem>) outer.prologue.widen(together);
  outer.rows /= together;
  outer.left_width *= together, outer.right_width *= together, outer.right_pitch *= together;
  // A part is worth its partial tile from 256 rows on. All the parts together stay near 20 MB.
  const int most =
      std::min({ceil_div(outer.rows, 256), (5 << 20) / outer.size() + 1, int64_t{512}});
  Partials<float> partials = {device.take<float>(most * together * narrow.size()), most,
                              narrow.size()};
  if (device.planning()) return partials;
  const OuterParts parts = {partials.data, Divisor(narrow.left_width), Divisor(narrow.right_width),
                            together};
  const bool wide = call.integer("tile")
                        ? call.integer("tile") > 64
                        : outer.right_width > (kShifted && together == 1 ? 128 : 64);
  const Generation generation = generation_for(call);
  if constexpr (sizeof(T) == 2) {
    if (generation == Generation::kHopper) {
      wide ? launch_outer<HopperOuter<T, 128, kShifted>>(device, outer, parts, partials)
           : launch_outer<HopperOuter<T, 64, kShifted>>(device, outer, parts, partials);
      return partials;
    }
  }
  if (generation != Generation::kTuring) {
    wide ? launch_outer<MmaOuter<T, 128, kShifted, Ampere>>(device, outer, parts, partials)
         : launch_outer<MmaOuter<T, 64, kShifted, Ampere>>(device, outer, parts, partials);
  } else if constexpr (std::is_same_v<T, Half>) {
    wide ? launch_outer<MmaOuter<T, 128, kShifted, Turing>>(device, outer, parts, partials)
         : launch_outer<MmaOuter<T, 64, kShifted, Turing>>(device, outer, parts, partials);
  }
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
