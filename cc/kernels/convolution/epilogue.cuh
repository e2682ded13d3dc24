// Runs an epilogue of from_tensor.h on one warp's 32 rows of a tile.
//
// The rows pass through shared memory. After that a thread keeps to a few columns, and so to their
// constants and sums, and the warp reads and writes whole rows.
#pragma once

#include "kernels/convolution/loader.cuh"
#include "kernels/convolution/storing.h"

namespace kf {
inline namespace on_cuda {

// The rows that exist, without gaps. They are rounded to T, as a stock convolution's output is.
template <class T, int kWidth>
struct alignas(128) WarpRows {
  static constexpr int kSwizzle = kWidth * sizeof(T) >= 128 ? 4 * kLanes<T> : 0;

  // Odd rows swap their halves of 128 bytes, so that two rows of four vectors use every bank.
  KF_INLINE T* at(int index, int column) { return &values[index][column ^ index % 2 * kSwizzle]; }

  // `row` is the result's row for this lane's row of the tile, or -1. A thread holds four rows of
  // one vector in each group of four vectors. Returns how many rows there are.
  KF_INLINE int fill(const float (&acc)[2][kWidth / 2], int row) {
    constexpr int V = kLanes<T>;
    const unsigned lane = threadIdx.x % 32, real = __ballot_sync(~0u, row >= 0);
    auto index_of = [&](int own) { return __popc(real & ((1u << own) - 1)); };
    __syncwarp();
    if (row >= 0) rows[index_of(lane)] = row;
    KF_LANES (r, 4) {
      const int own = 8 * r + lane / 4;
      KF_LANES (group, kWidth / (4 * V)) {
        Lanes<float, V> exact;
        KF_LANES (i, V) exact[i] = acc[r / 2][group * 2 * V + i / 2 * 4 + r % 2 * 2 + i % 2];
        if (real >> own & 1) store(at(index_of(own), (4 * group + lane % 4) * V), exact);
      }
    }
    __syncwarp();
    return __popc(real);
  }

  T values[32][kWidth];
  uint32_t rows[32];
};

template <class T, int kWidth, class Epilogue>
class WarpEpilogue {
  static constexpr int kSums = Epilogue::kSums;
  // The sums stay in registers beside the accumulators, so where those are many they take half.
  static constexpr int V = kSums > 2 || (kSums > 0 && kWidth > 64) ? 4 : kLanes<T>;
  static constexpr int kAcross = kWidth / V, kDown = 32 / kAcross;
  using Operands = decltype(std::declval<Epilogue>().template read<V>(0, 0));
  static constexpr int kBatch =
      std::min(32 / kDown, sizeof(Operands) <= (kWidth > 64 ? 20 : 8) ? 8 : 4);
  // Statistics are shifted by the first row that the warp meets.
  static constexpr bool kShifts = kStores<Epilogue> && kSums > 0;

 public:
  KF_INLINE WarpEpilogue(const Epilogue& epilogue, int columns, WarpRows<T, kWidth>& shared)
      : epilogue_(epilogue), columns_(columns), shared_(shared) {}

  // Asks L2 for the epilogue's operands.
  KF_INLINE void hint(int row) const {
    KF_LANES (i, kWidth * sizeof(T) / 64) {
      const int column = blockIdx.x * kWidth + i * 4 * kLanes<T>;
      if (row >= 0 && column < columns_) epilogue_.hint(row, column);
    }
  }

  // Takes so many rows from shared memory.
  KF_INLINE void finish(int count) {
    const int own = threadIdx.x % kAcross * V, column = blockIdx.x * kWidth + own;
    if (count == 0 || column >= columns_) return;
    const auto constants = epilogue_.template prepare<V>(column);
    if constexpr (kShifts) {
      if (rows_ == 0) {
        const Operands operands = epilogue_.template read<V>(shared_.rows[0], column);
        shift_ = epilogue_.result(constants, operands, fetch<V>(shared_.at(0, own)));
      }
    }
    rows_ += count;
    [[maybe_unused]] const auto shift = unpack(shift_);
    int index = threadIdx.x % 32 / kAcross;
    auto run = [&](const Epilogue& epilogue, auto batch) {
      constexpr int kCount = decltype(batch)::value;
      KF_UNROLL_BY(1)
      for (; index + (kCount - 1) * kDown < count; index += kCount * kDown) {
        uint32_t rows[kCount];
        Operands operands[kCount];
        KF_LANES (b, kCount) {
          rows[b] = shared_.rows[index + b * kDown];
          operands[b] = epilogue.template read<V>(rows[b], column);
        }
        KF_LANES (b, kCount) {
          const auto values = fetch<V>(shared_.at(index + b * kDown, own));
          if constexpr (kStores<Epilogue>) {
            const auto result = epilogue.result(constants, operands[b], values);
            put(epilogue.first + int64_t{rows[b]} * epilogue.pitch + column, result);
            if constexpr (kShifts) Measure<T>::add(shift, unpack(result), sums_);
          } else {
            epilogue.template apply<V>(rows[b], column, constants, operands[b], unpack(values),
                                       sums_);
          }
        }
      }
    };
    with_known_activation(epilogue_, [&](const Epilogue& known) { run(known, Width<kBatch>{}); });
    run(epilogue_, Width<1>{});
  }

  // Writes the warp's part of [kSums][columns] totals. In float64, statistics need no shift.
  KF_INLINE void write_totals(double* totals) const {
    const int lane = threadIdx.x % 32, column = blockIdx.x * kWidth + lane * V;
    Lanes<double, V> sums[kSums + 1];
    KF_LANES (i, V) {
      KF_LANES (s, kSums) {
        sums[s][i] = sums_[s][i];
        for (int other = kAcross; other < 32; other *= 2) {
          sums[s][i] += __shfl_xor_sync(~0u, sums[s][i], other);
        }
      }
      if constexpr (kShifts) {
        const double shift = unpack(shift_)[i], all = shift * rows_;
        sums[1][i] += shift * (2 * sums[0][i] + all), sums[0][i] += all;
      }
    }
    if (lane >= kAcross || column >= columns_) return;
    KF_LANES (s, kSums) store(totals + s * columns_ + column, sums[s]);
  }

 private:
  const Epilogue& epilogue_;
  const int columns_;
  WarpRows<T, kWidth>& shared_;
  Lanes<float, V> sums_[kSums + 1] = {};
  Packed<T, V> shift_ = {};
  int rows_ = 0;
};

}  // namespace on_cuda
}  // namespace kf
