// The tensor cores of the GPUs before Hopper. Those of wgmma.cuh have the same interface.
//
// An operand in shared memory is a tile of shared.cuh. Its rows are the result's rows or columns,
// or with kByDepth the depth. Then each 64 rows or columns of the result have a tile of their own.
//
// multiply() adds the k-th 32 bytes of depth, for blocks of 16 rows that a warp has in registers.
// multiply_tiles() adds all the depth, for 128 rows. Then acc[m][4 * n + 2 * h + e] is row
// 64 * m + 16 * warp + 8 * h + lane / 4, column 8 * n + 2 * (lane % 4) + e.
//
// Products may still run until a later await<kRunning>() leaves no more than that many batches.
// multiply_tiles() is one batch, and start() and commit() enclose any other.
#pragma once

#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "kernels/matrix/shared.cuh"

namespace kf {
inline namespace on_cuda {

// Makes the tensor core's truncation to TF32 a rounding to nearest.
KF_INLINE uint32_t round_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// What that truncation drops. Adding half of the last place rounds it in turn.
KF_INLINE uint32_t low_part(uint32_t bits) {
  return __float_as_uint(dropped_part(__uint_as_float(bits))) + 0x1000;
}

// Loads the k-th 32 bytes of depth of this warp's two blocks, out of 128 rows.
template <bool kByDepth>
KF_INLINE void load_blocks(Fragment (&to)[2], const char* tiles, int k) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int at = kByDepth ? swizzled(16 * k + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2)
                          : swizzled(16 * warp + lane % 16, 2 * k + lane / 16);
  KF_LANES (m, 2) load_fragment<kByDepth>(to[m], tiles + m * 64 * 128 + at);
}

// The same for the n-th 16 columns of a right operand.
template <bool kByDepth>
KF_INLINE void load_columns(Fragment& to, const char* tiles, int n, int k) {
  const int lane = threadIdx.x % 32, far = lane / 16, near = lane / 8 % 2;
  const int at = kByDepth ? swizzled(8 * near + lane % 8, n % 4 * 2 + far)
                          : swizzled(8 * far + lane % 8, 2 * k + near);
  load_fragment<kByDepth>(to, tiles + (kByDepth ? n / 4 * 64 + 16 * k : 16 * n) * 128 + at);
}

template <int kFirst>
struct WarpCores {
  static constexpr int kFirstArchitecture = kFirst, kLastArchitecture = 1 << 20;
  static constexpr bool kAsynchronous = false;

  // The T4 multiplies only float16, and half as deep.
  template <class T>
  KF_INLINE static void mma(float* c, const Fragment& a, uint32_t b0, uint32_t b1) {
    if constexpr (kFirst < 800) {
      static_assert(std::is_same_v<T, Half>);
      using Atom = cute::SM75_16x8x8_F32F16F16F32_TN;
      Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], b0, c[0], c[1], c[2], c[3]);
      Atom::fma(c[0], c[1], c[2], c[3], a[2], a[3], b1, c[0], c[1], c[2], c[3]);
    } else {
      using Atom = std::conditional_t<
          std::is_same_v<T, float>, cute::SM80_16x8x8_F32TF32TF32F32_TN,
          std::conditional_t<std::is_same_v<T, Half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                             cute::SM80_16x8x16_F32BF16BF16F32_TN>>;
      Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]);
    }
  }
  template <class T>
  KF_INLINE static void mma(float* c, const Fragment& a, const Fragment& b) {
    mma<T>(c, a, b[0], b[1]), mma<T>(c + 4, a, b[2], b[3]);
  }

  template <class T, bool kByDepth, int kCount>
  KF_INLINE static void multiply(int blocks, float (*acc)[kCount], const Fragment* left,
                                 const char* right, int k) {
    KF_LANES (n, kCount / 8) {
      Fragment b;
      load_columns<kByDepth>(b, right, n, k);
      KF_LANES (m, blocks) mma<T>(&acc[m][8 * n], left[m], b);
    }
  }

  // It rounds a left operand in float32 to TF32. On a Hopper, TMA does that.
  template <class T, bool kByDepth, int kCount>
  KF_INLINE static void multiply_tiles(float (&acc)[2][kCount], char* left, char* right) {
    KF_LANES (k, 4) {
      Fragment a[2];
      load_blocks<kByDepth>(a, left, k);
      KF_LANES (i, sizeof(T) == 4 ? 8 : 0) a[i / 4][i % 4] = round_tf32(a[i / 4][i % 4]);
      multiply<T, kByDepth>(2, acc, a, right, k);
    }
  }

  // mma.sync has nothing to wait for.
  KF_INLINE static void start() {}
  KF_INLINE static void commit() {}
  template <int kRunning>
  KF_INLINE static void await() {}
  template <class Registers>
  KF_INLINE static void settle(Registers&) {}
  KF_INLINE static void see_writes() {}
  template <int kRegisters, bool kGrows>
  KF_INLINE static void set_registers() {}
};

struct Turing : WarpCores<750> {};
struct Ampere : WarpCores<800> {};  // which serves every later GPU too

// multiply() for k and k + 1, of float32 with its low parts. Those share one product in bfloat16.
template <int kCount>
KF_INLINE void multiply_split(float (&acc)[2][kCount], const Fragment (*a)[2], const char* right,
                              int k) {
  auto pair = [](float x, float y) { return bit_cast<uint32_t>(__floats2bfloat162_rn(x, y)); };
  auto dropped = [&](int h, int i) { return dropped_part(__uint_as_float(a[h][i / 4][i % 4])); };
  Fragment low[2], b[3];
  KF_LANES (i, 8) low[i / 4][i % 4] = pair(dropped(0, i), dropped(1, i));
  KF_LANES (n, kCount / 8) {
    KF_LANES (h, 2) load_columns<false>(b[h], right, n, k + h);
    KF_LANES (i, 4) b[2][i] = pair(__uint_as_float(b[0][i]), __uint_as_float(b[1][i]));
    KF_LANES (i, 4) Ampere::mma<float>(&acc[i % 2][8 * n], a[i / 2][i % 2], b[i / 2]);
    KF_LANES (m, 2) Ampere::mma<BFloat16>(&acc[m][8 * n], low[m], b[2]);
  }
}

}  // namespace on_cuda
}  // namespace kf
