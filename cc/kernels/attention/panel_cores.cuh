// The two GEMMs of attention on a panel: 64 swizzled rows of 128 bytes in shared memory.
//
//   scores(acc, left, right, adds)   acc = left @ right.T, added to acc if `adds`
//   weigh(acc, weights, right)       acc += weights @ right, where the weights come from scores
//
// A warp has 16 rows of each result, in the layout of tile_mask.h. The calls lie between start()
// and await(), and only settle() makes their results readable.
#pragma once

#include "kernels/attention/tile_mask.h"
#include "kernels/matrix/generation.cuh"

namespace kf {
inline namespace on_cuda {

constexpr int kPanelBytes = kTile * 128;
template <class T>
constexpr int kPanelColumns = 128 / sizeof(T);
template <class T>
constexpr int kPanelSums = kPanelColumns<T> / 2;  // of each thread

using Scores = float[kThreadScores];

// A thread's scores as the left operand of a GEMM.
template <class T>
struct Weights {
  template <bool kTf32>
  KF_INLINE void set_pair(int i, float first, float second) {
    if constexpr (sizeof(T) == 2) {
      words[i / 8][i / 2 % 4] = pack<T>(Lanes<float, 2>{first, second}).unit[0];
    } else {
      // mma.sync wants columns c and c + 4, and gets 2c and 2c + 1. weigh() reads the rows to
      // match.
      auto bits = [](float x) {
        return kTf32 ? round_tf32(__float_as_uint(x)) : __float_as_uint(x);
      };
      words[i / 4][i / 2 % 2] = bits(first), words[i / 4][i / 2 % 2 + 2] = bits(second);
    }
  }

  Fragment words[2 * sizeof(T)];
};

struct SynchronousCores {
  KF_INLINE static void start() {}
  KF_INLINE static void await() {}
  template <int kCount>
  KF_INLINE static void settle(float (&)[kCount]) {}
};

template <class T>
struct MmaCores : SynchronousCores {
  using Generation = std::conditional_t < kArchitecture<800, Turing, Ampere>;

  KF_INLINE static void scores(Scores& acc, const char* left, const char* right, bool adds) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
    KF_LANES (i, kThreadScores) acc[i] = adds ? acc[i] : 0;
    KF_LANES (k, 4) {
      Fragment a;
      load_fragment(a, left + swizzled(row, 2 * k + lane / 16));
      const char* at = right + swizzled(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
      KF_LANES (n, 4) multiply<false>(acc + 8 * n, a, at + n * 16 * 128);
    }
  }

  KF_INLINE static void weigh(float* acc, const Weights<T>& weights, const char* right) {
    const int lane = threadIdx.x % 32;
    KF_LANES (k, 2 * sizeof(T)) {
      KF_LANES (n, 4) {
        if constexpr (sizeof(T) == 2) {
          const char* at = right + k * 16 * 128 + swizzled(lane % 16, 2 * n + lane / 16);
          multiply<true>(acc + 8 * n, weights.words[k], at);
        } else {
          auto read = [&](int row) {
            const int at = k * 8 * 128 + swizzled(row, 2 * n + lane / 16) + lane / 4 % 4 * 4;
            return *reinterpret_cast<const uint32_t*>(right + at);
          };
          Ampere::mma<T>(acc + 4 * n, weights.words[k], read(lane % 4 * 2), read(lane % 4 * 2 + 1));
        }
      }
    }
  }

 private:
  template <bool kByDepth>
  KF_INLINE static void multiply(float* acc, const Fragment& left, const char* right) {
    Fragment b;
    load_fragment<kByDepth>(b, right);
    Generation::template mma<T>(acc, left, b);
  }
};

// The held operand is read from shared memory each time. Registers are no faster, and ptxas 13.0
// overwrites the left operand of a wgmma although the next turn of the loop reads it.
template <class T>
struct WgmmaCores {
  using Major = cute::SM90::GMMA::Major;
  using Size = cute::Shape<cute::_64, cute::_64, cute::_16>;

  KF_INLINE static void scores(Scores& acc, const char* left, const char* right, bool adds) {
    using Atom = decltype(cute::SM90::GMMA::ss_op_selector<Element<T>, Element<T>, float, Size>());
    KF_LANES (k, 4)
      issue<Atom>(acc, adds || k, Indices(), describe(left, 32 * k), describe(right, 32 * k));
  }

  KF_INLINE static void weigh(float* acc, const Weights<T>& weights, const char* right) {
    using Atom = decltype(cute::SM90::GMMA::rs_op_selector<Element<T>, Element<T>, float, Size,
                                                           Major::K, Major::MN>());
    KF_LANES (k, 4) {
      const Fragment& a = weights.words[k];
      issue<Atom>(acc, true, Indices(), a[0], a[1], a[2], a[3], describe(right, k * 16 * 128));
    }
  }

  KF_INLINE static void start() { cute::warpgroup_arrive(); }
  KF_INLINE static void await() {
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
  }
  template <int kCount>
  KF_INLINE static void settle(float (&acc)[kCount]) {
    KF_LANES (i, kCount) cute::warpgroup_fence_operand(acc[i]);
  }

 private:
  using Indices = std::make_index_sequence<kThreadScores>;

  // The start in units of 16 bytes, 1024 bytes from eight rows to the next, and the swizzle.
  KF_INLINE static uint64_t describe(const char* panel, int offset) {
    return uint64_t{64 | 1 << 30} << 32 | (cute::cast_smem_ptr_to_uint(panel) / 16 + offset / 16);
  }

  template <class Atom, size_t... kIndices, class... Operands>
  KF_INLINE static void issue(float* acc, bool adds, std::index_sequence<kIndices...>,
                              Operands... operands) {
    Atom::fma(operands..., acc[kIndices]..., cute::SM90::GMMA::ScaleOut(adds));
  }
};

// For float32 that may not be rounded to TF32, or on a GPU that has no TF32.
struct FmaCores : SynchronousCores {
  KF_INLINE static void scores(Scores& acc, const char* left, const char* right, bool adds) {
    auto read = [](const char* panel, int row, int piece) {
      return load<4>(reinterpret_cast<const float*>(panel + swizzled(row, piece)));
    };
    const int thread = threadIdx.x % kTileThreads;
    KF_LANES (i, kThreadScores) acc[i] = adds ? acc[i] : 0;
    KF_UNROLL_BY(1)
    for (int piece = 0; piece < 8; ++piece) {
      KF_LANES (i, kThreadScores) {
        const auto a = read(left, row_of(thread, i), piece);
        const auto b = read(right, column_of(thread, i), piece);
        KF_LANES (k, 4) acc[i] = fmaf(a[k], b[k], acc[i]);
      }
    }
  }

  // A row's weights lie in four threads, which take turns to hand them round.
  KF_INLINE static void weigh(float* acc, const Weights<float>& weights, const char* right) {
    KF_UNROLL_BY(1)
    for (int owner = 0; owner < 4; ++owner) {
      KF_LANES (k, 16) {
        float own[2];
        KF_LANES (half, 2) {
          own[half] =
              __uint_as_float(__shfl_sync(~0u, weights.words[k / 2][k % 2 * 2 + half], owner, 4));
        }
        KF_LANES (n, 4) {
          const int at =
              swizzled(2 * owner + k % 2, 2 * n + threadIdx.x / 2 % 2) + threadIdx.x % 2 * 8;
          const auto b = load<2>(reinterpret_cast<const float*>(right + k / 2 * 8 * 128 + at));
          KF_LANES (i, 4) acc[4 * n + i] = fmaf(own[i / 2], b[i % 2], acc[4 * n + i]);
        }
      }
    }
  }
};

}  // namespace on_cuda
}  // namespace kf
