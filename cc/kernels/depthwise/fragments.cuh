// A depthwise convolution as products with diagonal matrices, one for each tap of eight channels.
//
// Seven eighths of such a product are zeros, but it takes one instruction where FMAs take eight,
// and none to unpack. A fragment is eight pixels of eight channels: a thread has channels
// 2 * (lane % 4) and the next, of pixel lane / 4. Operands and sums are laid out alike.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/matrix/mma_sync.cuh"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace on_cuda {

constexpr int kPieceBytes = 16;

template <class T, int N>
using Fragments = Lanes<Packed<T, 2>, N>;

// Lane l gives the address of pixel l % 8 of fragment l / 8.
template <class T, int N, bool kTransposes = false>
KF_INLINE Fragments<T, N> load_matrices(const char* from) {
  Lanes<uint32_t, N> to;
  if constexpr (N == 2) {
    using Atom = std::conditional_t<kTransposes, cute::SM75_U16x4_LDSM_T, cute::SM75_U32x2_LDSM_N>;
    Atom::copy(*reinterpret_cast<const cute::uint128_t*>(from), to[0], to[1]);
  } else {
    load_fragment<kTransposes>(to.lane, from);
  }
  return bit_cast<Fragments<T, N>>(to);
}

// The column of a row that a lane addresses. With kStride 2, the even ones come first.
template <int kStride>
KF_INLINE int column_of(int lane) {
  return kStride == 1 ? lane : lane % 16 * 2 + lane / 16;
}

// The inverse of load_matrices.
template <class T, int N>
KF_INLINE void store_matrices(char* to, const Fragments<T, N>& fragments) {
  const auto from = bit_cast<Lanes<uint32_t, N>>(fragments);
#if __CUDA_ARCH__ >= 900
  auto& pixel = *reinterpret_cast<cute::uint128_t*>(to);
  if constexpr (N == 2) {
    cute::SM90_U32x2_STSM_N::copy(from[0], from[1], pixel);
  } else {
    cute::SM90_U32x4_STSM_N::copy(from[0], from[1], from[2], from[3], pixel);
  }
#else
  __syncwarp();  // as stmatrix does, since other lanes may just have loaded these bytes
  const int lane = threadIdx.x % 32, own = to - dynamic_shared_memory();
  KF_LANES (j, N) {
    char* pixel = dynamic_shared_memory() + __shfl_sync(~0u, own, 8 * j + lane / 4);
    reinterpret_cast<uint32_t*>(pixel)[lane % 4] = from[j];
  }
#endif
}

// Element 2 * j + i belongs to fragment j.
template <class T, int kCount>
KF_INLINE Fragments<T, kCount / 2> rounded(const Lanes<float, kCount>& values) {
  return bit_cast<Fragments<T, kCount / 2>>(pack<T>(values));
}

// Tells in which rows a thread's pixel of each of N fragments exists.
template <int N>
class Presence {
 public:
  // `column` is the offset of the column that this lane addresses.
  KF_INLINE Presence(int column, int size) {
    KF_LANES (j, N) ends_[j] = __shfl_sync(~0u, size - column, 8 * j + threadIdx.x % 32 / 4);
  }

  KF_INLINE bool has(int row, int j) const { return row < ends_[j]; }

  template <class T>
  KF_INLINE Fragments<T, N> or_zeros(int row, Fragments<T, N> fragments) const {
    KF_LANES (j, N) fragments[j].unit[0] = has(row, j) ? fragments[j].unit[0] : 0;
    return fragments;
  }

 private:
  Lanes<int, N> ends_;
};

// Tells whether any value that a warp has seen is a NaN or an infinity.
template <class T>
class NonFinite {
 public:
  template <int N>
  KF_INLINE void see(const Fragments<T, N>& fragments) {
    KF_LANES (j, N)
      zeros_ = __hfma2(bit_cast<Pair<T>>(fragments[j]), bit_cast<Pair<T>>(0u), zeros_);
  }
  KF_INLINE bool any() const { return __any_sync(~0u, bit_cast<uint32_t>(zeros_) & 0x7fff7fff); }

 private:
  Pair<T> zeros_ = bit_cast<Pair<T>>(0u);
};

// A thread's part of each tap's diagonal matrix.
template <class T, int kTaps>
KF_INLINE Lanes<uint32_t, kTaps> diagonals(const float* weight, int channels, int first) {
  const int own = threadIdx.x % 32 / 4;
  const bool is_on_it = own / 2 == threadIdx.x % 4;
  Lanes<uint32_t, kTaps> found;
  KF_LANES (tap, kTaps) {
    const uint32_t bits = bit_cast<uint16_t>(narrow<T>(weight[tap * channels + first + own]));
    found[tap] = is_on_it ? bits << own % 2 * 16 : 0;
  }
  return found;
}

// Sixteen pixels, kStride columns apart, at each of kCount neighbouring offsets.
template <class T, int kCount, int kStride>
class Shifts {
 public:
  KF_INLINE explicit Shifts(const char* first) {
    const int lane = threadIdx.x % 32;
    const char* own = first + (lane % 16 * kStride + lane / 16) * kPieceBytes;
    KF_LANES (pair, kCount / 2) {
      const auto found = load_matrices<T, 4>(own + 2 * pair * kPieceBytes);
      KF_LANES (i, 4) pixels_[4 * pair + i] = found[i].unit[0];
    }
    if constexpr (kCount % 2) {
      const auto found = load_matrices<T, 2>(own + (kCount - 1) * kPieceBytes);
      KF_LANES (i, 2) pixels_[2 * kCount - 2 + i] = found[i].unit[0];
    }
  }

  // Adds the pixels at each offset from `first` on, times diagonal(offset). The zeros of a matrix
  // would spread a NaN or an infinity to the other channels, so such pixels go through FMAs.
  template <bool kAreFinite, class Diagonal>
  KF_INLINE void add_to(Lanes<float, 4>& sums, int first, const Diagonal& diagonal) const {
    KF_LANES (at, kCount) {
      const uint32_t* a = &pixels_[2 * at];
      const bool is_paired = (at | 1) < kCount && (at & ~1) >= first;
      if (at < first) continue;
      if (!kAreFinite) {
        add_by_elements(sums, a, diagonal(at));
      } else if (!is_paired) {
        using Atom = std::conditional_t<std::is_same_v<T, Half>, cute::SM80_16x8x8_F32F16F16F32_TN,
                                        cute::SM80_16x8x8_F32BF16BF16F32_TN>;
        float* c = &sums[0];
        Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], diagonal(at), c[0], c[1], c[2], c[3]);
      } else if (at % 2 == 0) {
        Ampere::mma<T>(&sums[0], {a[0], a[1], a[2], a[3]}, diagonal(at), diagonal(at + 1));
      }
    }
  }

 private:
  KF_INLINE static void add_by_elements(Lanes<float, 4>& sums, const uint32_t* pixels,
                                        uint32_t diagonal) {
    const int holder = threadIdx.x % 4 * 9;
    const auto weights = unpack(
        Packed<T, 2>{__shfl_sync(~0u, diagonal, holder) | __shfl_sync(~0u, diagonal, holder + 4)});
    KF_LANES (i, 4) {
      sums[i] = std::fma(unpack(Packed<T, 2>{pixels[i / 2]})[i % 2], weights[i % 2], sums[i]);
    }
  }

  Lanes<uint32_t, 2 * kCount> pixels_;
};

// Adds up a thread's sums of its two channels over the warp, and stores them.
KF_INLINE void store_totals(float* to, Lanes<float, 2> sums) {
  KF_LANES (i, 6) sums[i % 2] += __shfl_xor_sync(~0u, sums[i % 2], 4 << i / 2);
  if (threadIdx.x % 32 < 4) store(to, sums);
}

}  // namespace on_cuda
}  // namespace kf
