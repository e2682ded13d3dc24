// Element types and scalar arithmetic, for CPU and GPU alike.
//
// Every kernel source is compiled twice, by the C++ compiler and by nvcc. KF_PLATFORM keeps the two
// results in separate namespaces.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define KF_PLATFORM on_cuda
#define KF_INLINE __device__ __forceinline__
#define KF_OUTLINED __device__ __noinline__
#define KF_ANYWHERE __host__ __device__ __forceinline__
#define KF_LAMBDA [=] __device__
#define KF_UNROLL _Pragma("unroll")
#define KF_PRAGMA(text) _Pragma(#text)
#define KF_UNROLL_BY(count) KF_PRAGMA(unroll count)
#else
#define KF_PLATFORM on_cpu
#define KF_INLINE inline __attribute__((always_inline))
#define KF_OUTLINED __attribute__((noinline))
#define KF_ANYWHERE inline
#define KF_LAMBDA [=]
#define KF_UNROLL
#define KF_UNROLL_BY(count)
#endif

namespace kf {
inline namespace KF_PLATFORM {

template <class To, class From>
KF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

#ifdef __CUDACC__

using Half = __half;
using BFloat16 = __nv_bfloat16;
// Two of either in one register.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;

template <class T>
KF_INLINE Wide<T> widen(T x) {
  return static_cast<Wide<T>>(x);
}
template <class T>
KF_INLINE T narrow(Wide<T> x) {
  return static_cast<T>(x);
}
KF_INLINE float exp_of_negative(float x) { return expf(x); }
KF_INLINE float reciprocal(float x) { return __fdividef(1, x); }

#else

// The conversions and the exponential have no branches or calls, so that loops over them vectorise.
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

KF_INLINE float widen(float x) { return x; }
KF_INLINE double widen(double x) { return x; }
KF_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t(x) << 16); }
KF_INLINE float widen(Half x) {
  const uint32_t size = uint32_t(x) & 0x7fff, sign = (uint32_t(x) & 0x8000) << 16;
  const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
  return bit_cast<float>(sign | (size < 0x400 ? subnormal : normal));
}

template <class T>
KF_INLINE T narrow(Wide<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return T(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    const uint32_t bits = bit_cast<uint32_t>(x), size = bits & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Adding a half lets the hardware round to a multiple of 2^-24.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - (126u << 23);
    const uint32_t finite = size < 113u << 23 ? subnormal : normal;
    const uint32_t beyond = x != x ? 0x7e00 : 0x7c00;
    return T((bits >> 16 & 0x8000) | (size >= 143u << 23 ? beyond : finite));
  } else {
    return x;
  }
}

// exp(x) for x <= 0, as 2^n exp(r) with |r| <= ln(2) / 2.
KF_INLINE float exp_of_negative(float x) {
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  const float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)));
  return x < -87.f ? 0.f : series * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
}
KF_INLINE float reciprocal(float x) { return 1 / x; }

#endif

// Both keep NaN.
template <class A>
KF_INLINE A at_least(A x, A low) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<A, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
    return x;
  }
#endif
  return x < low ? low : x;
}
template <class A>
KF_INLINE A clamp(A x, A low, A high) {
  x = at_least(x, low);
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<A, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
    return x;
  }
#endif
  return x > high ? high : x;
}

KF_INLINE double exp_of_negative(double x) { return exp(x); }
KF_INLINE double reciprocal(double x) { return 1 / x; }

template <class A>
KF_INLINE A sigmoid(A x) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<A, float>) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + x));
    return x;
  }
#endif
  const A small = exp_of_negative(-std::abs(x));
  return (x < 0 ? small : 1) * reciprocal(1 + small);
}

// silu(x) = x * sigmoid(x). A tiny sigmoid is held as two factors, so that its product with a huge
// number is accurate although the sigmoid alone would underflow.
template <class A>
class Silu {
 public:
  KF_INLINE explicit Silu(A x) : x_(x) {
    const A root = exp_of_negative(A(-0.5) * std::abs(x)), inverse = reciprocal(1 + root * root);
    first_ = x < 0 ? root : 1;
    second_ = first_ * inverse;
    complement_ = x < 0 ? inverse : root * root * inverse;
  }
  KF_INLINE A times(A y) const { return (x_ * second_) * (y * first_); }
  KF_INLINE A slope_times(A a, A b) const {
    return (a * second_ * (1 + x_ * complement_)) * (b * first_);
  }

 private:
  A x_, first_, second_, complement_;
};

KF_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

KF_INLINE bool inside(int i, int length) { return unsigned(i) < unsigned(length); }

// Divides numbers below 2^31 by one that is known at launch, with a multiplication and a shift.
struct Divisor {
  explicit Divisor(int by = 0) : divisor(by) {
    while (int64_t{1} << (shift - 31) < by) ++shift;
    if (by > 0) multiplier = ((uint64_t{1} << shift) + by - 1) / by;
  }
  KF_INLINE int quotient(uint32_t x) const { return uint64_t{x} * multiplier >> shift; }

  int divisor, shift = 31;
  uint32_t multiplier = 0;
};

struct Division {
  int64_t quotient, remainder;
};

// Divides non-negative numbers. A GPU emulates 64-bit division, at several times the cost.
KF_INLINE Division divide(int64_t a, int64_t b) {
  if ((a | b) >> 32) return {a / b, a % b};
  const uint32_t quotient = uint32_t(a) / uint32_t(b);
  return {quotient, uint32_t(a) - quotient * uint32_t(b)};
}

}  // namespace KF_PLATFORM
}  // namespace kf
