// A sum that carries its own rounding error, by Knuth's two-sum.
//
// In float32 it keeps about twice the bits. A loop uses it in place of float64, which a T4, an L4
// or an RTX card runs at a thirty-second of float32's rate or less. In float64 it is a plain sum.
#pragma once

#include "kernels/core/numbers.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class A>
struct CompensatedSum {
  KF_INLINE void operator+=(A x) {
    const A sum = high + x, taken = sum - high;
    if constexpr (sizeof(A) == 4) low += (high - (sum - taken)) + (x - taken);
    high = sum;
  }
  KF_INLINE void operator+=(const CompensatedSum& other) {
    *this += other.high;
    low += other.low;
  }
  KF_INLINE A operator-(const CompensatedSum& other) const {
    return (high - other.high) + (low - other.low);
  }

  // The error of an infinite sum is NaN, and is left out.
  template <class To = A>
  KF_INLINE To value() const {
    return To(high) + To(std::abs(high) < INFINITY ? low : 0);
  }

  A high, low;
};

}  // namespace KF_PLATFORM
}  // namespace kf
