// A loop over the rows of `logits`, which are too wide for registers and are read more than once.
//
// for_wide_rows<T>(call, device, body) calls body(team, row). A team has:
//
//   read(row, body)          body(vector, column) for this thread's vectors, in order
//   read_again(row, body)    the same, from a cache as far as that goes
//   write(to, lanes)         stores a vector
//   reduce(x, combine)       combines the threads' numbers, in a fixed order
#pragma once

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

#ifdef __CUDACC__

KF_INLINE float fast_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}
KF_INLINE double fast_exp(double x) { return exp(x); }
template <class A>
KF_INLINE A larger(A a, A b) {
  return fmax(a, b);
}

// A block. Each thread leaves its first vectors in shared memory, and finds the others in L2.
// To keep those there, every other load and store is marked as streaming.
template <class T>
struct RowTeam {
  static constexpr int kVector = kLanes<T>, kInFlight = 4, kMostThreads = 512;
  using Vector = Packed<T, kVector>;

  template <class Body>
  KF_INLINE void read(const T* row, const Body& body) const {
    each(row, 0, [&](const Vector& vector, int column) {
      if (column < cached) put(cache() + column, vector);
      body(vector, column);
    });
  }

  template <class Body>
  KF_INLINE void read_again(const T* row, const Body& body) const {
    each(row, cached, body);
    for (int column = threadIdx.x * kVector; column < cached; column += blockDim.x * kVector) {
      body(fetch<kVector>(cache() + column), column);
    }
  }

  template <class A, class Combine>
  KF_INLINE A reduce(A x, const Combine& combine) const {
    __shared__ A warps[kMostThreads / 32];
    KF_LANES (i, 5) x = combine(x, __shfl_xor_sync(~0u, x, 1 << i));
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[0];
    for (int i = 1; i < blockDim.x / 32; ++i) x = combine(x, warps[i]);
    return x;
  }

  KF_INLINE void write(T* to, const Lanes<Wide<T>, kVector>& lanes) const {
    __stcs(reinterpret_cast<uint4*>(to), pack<T>(lanes).unit[0]);
  }

  KF_INLINE bool is_first() const { return threadIdx.x == 0; }

  int width, cached;

 private:
  KF_INLINE static T* cache() {
    extern __shared__ uint4 cached_row[];
    return reinterpret_cast<T*>(cached_row);
  }

  template <class Body>
  KF_INLINE void each(const T* row, int start, const Body& body) const {
    const int step = blockDim.x * kVector;
    for (int first = start + threadIdx.x * kVector; first < width; first += kInFlight * step) {
      Vector vectors[kInFlight];
      KF_LANES (i, kInFlight) {
        const int column = first + i * step;
        if (column >= width) continue;
        const auto* from = reinterpret_cast<const uint4*>(row + column);
        vectors[i] = {start > 0 || column < cached ? __ldcs(from) : *from};
      }
      KF_LANES (i, kInFlight) {
        if (first + i * step < width) body(vectors[i], first + i * step);
      }
    }
  }
};

template <class T, class Body>
__global__ void __launch_bounds__(RowTeam<T>::kMostThreads, sizeof(T) == 8 ? 1 : 2)
    wide_rows_kernel(RowTeam<T> team, Body body) {
  await_previous_kernel();
  body(team, blockIdx.x);
}

// Two blocks share a multiprocessor, so that one reads while the other writes.
template <class T, class Body>
void for_wide_rows(const Call& call, Device& device, const Body& body) {
  if (device.planning()) return;
  require(call.aligned(), "`logits` must start on a 16-byte boundary");
  constexpr int kReserved = 2048;
  const int width = call.shape("logits")[1];
  const int threads = width < 8192 ? 128 : RowTeam<T>::kMostThreads, step = threads * kLanes<T>;
  const int room = (current_limits().shared_bytes / 2 - kReserved) / sizeof(T);
  const RowTeam<T> team = {width, width <= room ? width : room / step * step};
  device.launch(wide_rows_kernel<T, Body>, call.shape("logits")[0], threads,
                team.cached * sizeof(T), team, body);
}

#else

template <class A>
KF_INLINE A fast_exp(A x) {
  return exp_of_negative(x);
}
template <class A>
KF_INLINE A larger(A a, A b) {
  return b > a ? b : a;
}

template <class T>
struct RowTeam {
  static constexpr int kVector = 8;

  template <class Body>
  void read(const T* row, const Body& body) const {
    for (int column = 0; column < width; column += kVector)
      body(fetch<kVector>(row + column), column);
  }
  template <class Body>
  void read_again(const T* row, const Body& body) const {
    read(row, body);
  }
  template <class A, class Combine>
  A reduce(A x, const Combine&) const {
    return x;
  }
  void write(T* to, const Lanes<Wide<T>, kVector>& lanes) const { store(to, lanes); }
  bool is_first() const { return true; }

  int width;
};

template <class T, class Body>
void for_wide_rows(const Call& call, Device& device, const Body& shared_body) {
  const Shape& shape = call.shape("logits");
  device.for_ranges(shape[0], ceil_div(Device::kGrain, shape[1]), [&](int64_t first, int64_t last) {
    const Body body = shared_body;  // a private copy, which no store can alias
    RowTeam<T> team = {int(shape[1])};
    for (int64_t row = first; row < last; ++row) body(team, row);
  });
}

#endif

}  // namespace KF_PLATFORM
}  // namespace kf
