// Runs an epilogue on a warpgroup's accumulators, straight from the registers.
#pragma once

#include "kernels/matrix/mainloop.cuh"

namespace kf {
inline namespace on_cuda {

// Adds up V sums over the eight lanes that hold the same columns. Each exchange halves what a lane
// keeps, and it ends with the total of column lane / 4 * V / 8.
template <int V>
KF_INLINE float sum_over_rows(Lanes<float, V> sums) {
  KF_LANES (round, 3) {
    const int partner = 16 >> round, half = V >> (round + 1);
    const bool upper = threadIdx.x & partner;
    if (half == 0) sums[0] += __shfl_xor_sync(~0u, sums[0], partner);
    KF_LANES (i, half) {
      const float keep = upper ? sums[i + half] : sums[i], give = upper ? sums[i] : sums[i + half];
      sums[i] = keep + __shfl_xor_sync(~0u, give, partner);
    }
  }
  return sums[0];
}

// A thread's share of a tile: four rows of one vector, in each group of four vectors.
//
// Few warps are resident, so the epilogue's operands must be on their way during the products. As
// far as kRegisters allow they are read a whole tile ahead, or during their own tile's products.
// Otherwise they are only asked into L2.
template <class T, class Mainloop, class Epilogue, int kRegisters>
class TileEpilogue {
  static constexpr int kWidth = Mainloop::kWidth;
  static constexpr int V = kLanes<T>, kGroups = kWidth / (4 * V), kSums = Epilogue::kSums;
  static constexpr bool kSharesConstants = Mainloop::Gpu::kAsynchronous;
  using Operands = decltype(std::declval<Epilogue>().template read<V>(0, 0));
  static constexpr int kSpare = kRegisters - kWidth - Mainloop::Pipeline::kHeldRegisters - 40 -
                                16 * kSums - 36 * kHasPrologue<Epilogue> -
                                16 * kHasLowPart<Epilogue>;
  static constexpr int kTilesAhead =
      std::clamp<int>(kSpare / int(kGroups * sizeof(Operands)), 0, Mainloop::kWarpgroups);

  struct alignas(16) Constants {
    Lanes<float, V> scale, bias;
    decltype(std::declval<Epilogue>().template prepare<V>(0)) own;
  };

 public:
  KF_INLINE TileEpilogue(const GemmProblem<T>& problem, const Epilogue& epilogue, int left)
      : problem_(problem), epilogue_(epilogue), left_(left) {
    epilogue_.channels = problem.factors.columns;
    // L1 answers in order, so even a hit would wait for the operands that are on their way.
    if constexpr (kSharesConstants) {
      if (thread() < 4 * kGroups) columns()[thread()] = constants(column(thread() / 4));
      Mainloop::sync();
    }
    if constexpr (kTilesAhead == 2) read(blockIdx.y * kTileRows, ahead_);
  }

  KF_INLINE void start(int top) {
    if constexpr (kTilesAhead == 1) read(top, ahead_);
    KF_LANES (i, kTilesAhead ? 0 : (kGroups + 3) / 4) {
      const int group = 4 * i + threadIdx.x % 4, first = left_ + group * 4 * V;
      if (group >= kGroups || first >= problem_.factors.columns) continue;
      KF_LANES (r, 4) epilogue_.hint(existing_row(top, r), first);
    }
  }

  KF_INLINE void finish(const float (&acc)[2][kWidth / 2], int top) {
    auto operands = ahead_;
    if constexpr (kTilesAhead == 2) {
      const int stride = gridDim.y * kTileRows;
      if (top < problem_.factors.rows - stride) read(top + stride, ahead_);
    }
    KF_LANES (group, kGroups) {
      Lanes<float, V> sums[kSums + 1] = {};
      if constexpr (kTilesAhead == 0) operands[group] = read(top, group);
      if (const int at = column(group); at < problem_.factors.columns) {
        const Constants c =
            kSharesConstants ? columns()[4 * group + threadIdx.x % 4] : constants(at);
        Lanes<float, V> values[4];
        KF_LANES (n, 4 * V) {
          const int r = n / V, i = n % V;
          const float problem = acc[r / 2][group * 2 * V + i / 2 * 4 + r % 2 * 2 + i % 2];
          values[r][i] = fmaf(problem, c.scale[i], c.bias[i]);
        }
        KF_LANES (r, 4) {
          if (row(top, r) >= problem_.factors.rows) continue;
          epilogue_.template apply<V>(row(top, r), at, c.own, operands[group][r], values[r], sums);
        }
      }
      KF_LANES (s, kSums) totals_[s][group] += sum_over_rows(sums[s]);
    }
  }

  // Adds the four warps' totals in the mainloop's memory, which is free by now.
  KF_INLINE void write_sums(float* partials) const {
    using Totals = float[4][kSums][kWidth];
    auto& shared =
        reinterpret_cast<Totals*>(dynamic_shared_memory())[threadIdx.x / kWarpgroupThreads];
    const int lane = threadIdx.x % 32, i = thread();
    Mainloop::sync();
    KF_LANES (n, kSums * kGroups) {
      const int s = n / kGroups, group = n % kGroups;
      const int column = (4 * group + lane % 4) * V + lane / 4 * V / 8;
      if (lane / 4 * V % 8 == 0) shared[i / 32][s][column] = totals_[s][group];
    }
    Mainloop::sync();
    if (i >= kWidth || left_ + i >= problem_.factors.columns) return;
    const auto [offset, channel] = problem_.place(left_ + i);
    const int part = blockIdx.y * problem_.factors.together + offset;
    KF_LANES (s, kSums) {
      partials[(part * kSums + s) * problem_.channels.divisor + channel] =
          shared[0][s][i] + shared[1][s][i] + shared[2][s][i] + shared[3][s][i];
    }
  }

 private:
  KF_INLINE static int thread() { return threadIdx.x % kWarpgroupThreads; }
  KF_INLINE static int row(int top, int r) {
    return top + r / 2 * 64 + thread() / 32 * 16 + r % 2 * 8 + threadIdx.x % 32 / 4;
  }
  KF_INLINE int existing_row(int top, int r) const {
    return min(row(top, r), int(problem_.factors.rows) - 1);
  }
  KF_INLINE int column(int group) const { return left_ + (4 * group + threadIdx.x % 4) * V; }

  KF_INLINE static Constants* columns() {
    __shared__ Constants shared[Mainloop::kWarpgroups][4 * kGroups];
    return shared[threadIdx.x / kWarpgroupThreads];
  }

  KF_INLINE Constants constants(int at) const {
    at = min(at, problem_.factors.columns - V);
    Epilogue narrow = epilogue_;  // whose coefficients are as wide as one row
    narrow.channels = problem_.channels.divisor;
    return {load<V>(problem_.scale + at), load<V>(problem_.bias + at),
            narrow.template prepare<V>(problem_.place(at).channel)};
  }

  KF_INLINE Lanes<Operands, 4> read(int top, int group) const {
    const int at = min(column(group), problem_.factors.columns - V);
    Lanes<Operands, 4> found;
    KF_LANES (r, 4) found[r] = epilogue_.template read<V>(existing_row(top, r), at);
    return found;
  }
  KF_INLINE void read(int top, Lanes<Lanes<Operands, 4>, kGroups>& to) const {
    KF_LANES (group, kGroups) to[group] = read(top, group);
  }

  const GemmProblem<T> problem_;
  Epilogue epilogue_;
  const int left_;
  Lanes<Lanes<Operands, 4>, kGroups> ahead_ = {};
  float totals_[kSums + 1][kGroups] = {};
};

}  // namespace on_cuda
}  // namespace kf
