// Short vectors: V neighbouring elements, loaded, computed on and stored together.
#pragma once

#include "kernels/core/numbers.h"

// A loop over the lanes of a vector: unrolled on a GPU, turned into SIMD instructions on a CPU. GCC
// gives up on one whose body declares an object of class type.
#ifdef __CUDACC__
#define KF_LANES(i, count) \
  KF_UNROLL                \
  for (int i = 0; i < (count); ++i)
#else
#define KF_LANES(i, count) _Pragma("omp simd") for (int i = 0; i < (count); ++i)
#endif

namespace kf {
inline namespace KF_PLATFORM {

// How many T make 16 bytes, a GPU thread's widest access.
template <class T>
constexpr int kLanes = 16 / sizeof(T);

template <class T, int V>
struct Lanes {
  T lane[V];
  KF_INLINE T& operator[](int i) { return lane[i]; }
  KF_INLINE const T& operator[](int i) const { return lane[i]; }
};

#ifdef __CUDACC__

template <int kBytes>
using Word = std::conditional_t<
    kBytes >= 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

// Elements as they lie in memory. Whole words keep two 16-bit elements in one register.
template <class T, int V>
struct Packed {
  using Unit = Word<sizeof(T) * V>;
  static constexpr int kUnits = sizeof(T) * V / sizeof(Unit);
  Unit unit[kUnits];
};

template <int V, class T>
KF_INLINE Packed<T, V> fetch(const T* from) {
  using P = Packed<T, V>;
  P packed;
  KF_LANES (i, P::kUnits) packed.unit[i] = reinterpret_cast<const typename P::Unit*>(from)[i];
  return packed;
}

template <class T, int V>
KF_INLINE void put(T* to, const Packed<T, V>& packed) {
  using P = Packed<T, V>;
  // nvcc splits some stores of a struct into one for each member.
  using Whole = std::conditional_t<sizeof(P) >= 16, __uint128_t,
                                   std::conditional_t<sizeof(P) == 8, uint64_t, typename P::Unit>>;
  KF_LANES (i, P::kUnits) reinterpret_cast<Whole*>(to)[i] = bit_cast<Whole>(packed.unit[i]);
}

template <class T, int V>
KF_INLINE Lanes<Wide<T>, V> unpack(const Packed<T, V>& packed) {
  Lanes<Wide<T>, V> wide;
  if constexpr (std::is_same_v<T, BFloat16> && V > 1) {
    const auto pairs = bit_cast<Lanes<uint32_t, V / 2>>(packed);
    KF_LANES (i, V)
      wide[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  } else {
    const auto elements = bit_cast<Lanes<T, V>>(packed);
    KF_LANES (i, V) wide[i] = widen(elements[i]);
  }
  return wide;
}

template <class T, int V>
KF_INLINE Packed<T, V> pack(const Lanes<Wide<T>, V>& wide) {
  if constexpr (sizeof(T) == 2 && V > 1) {
    Lanes<uint32_t, V / 2> pairs;
    KF_LANES (i, V / 2) {
      pairs[i] = std::is_same_v<T, Half>
                     ? bit_cast<uint32_t>(__floats2half2_rn(wide[2 * i], wide[2 * i + 1]))
                     : bit_cast<uint32_t>(__floats2bfloat162_rn(wide[2 * i], wide[2 * i + 1]));
    }
    return bit_cast<Packed<T, V>>(pairs);
  } else {
    Lanes<T, V> elements;
    KF_LANES (i, V) elements[i] = narrow<T>(wide[i]);
    return bit_cast<Packed<T, V>>(elements);
  }
}

KF_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

#else

template <class T, int V>
using Packed = Lanes<T, V>;

template <int V, class T>
KF_INLINE Packed<T, V> fetch(const T* from) {
  Packed<T, V> packed;
  KF_LANES (i, V) packed[i] = from[i];
  return packed;
}

template <class T, int V>
KF_INLINE void put(T* to, const Packed<T, V>& packed) {
  KF_LANES (i, V) to[i] = packed[i];
}

template <class T, int V>
KF_INLINE Lanes<Wide<T>, V> unpack(const Packed<T, V>& packed) {
  Lanes<Wide<T>, V> wide;
  KF_LANES (i, V) wide[i] = widen(packed[i]);
  return wide;
}

template <class T, int V>
KF_INLINE Packed<T, V> pack(const Lanes<Wide<T>, V>& wide) {
  Packed<T, V> packed;
  KF_LANES (i, V) packed[i] = narrow<T>(wide[i]);
  return packed;
}

KF_INLINE void prefetch(const void*) {}

#endif

template <int V, class T>
KF_INLINE Lanes<Wide<T>, V> load(const T* from) {
  return unpack(fetch<V>(from));
}

template <class T, int V>
KF_INLINE void store(T* to, const Lanes<Wide<T>, V>& wide) {
  put(to, pack<T>(wide));
}

// Tells a generic lambda how many lanes to work on.
template <int V>
struct Width {
  static constexpr int value = V;
};

}  // namespace KF_PLATFORM
}  // namespace kf
