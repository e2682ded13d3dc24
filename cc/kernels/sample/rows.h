// A loop over the rows of a matrix, for a functor that adds up along each.
//
// for_rows<T>(call, device, functor) calls functor(walk, row), and returns the partial sums of the
// functor's kSums sums down the columns. A walk has:
//
//   hold(read)          returns a function that gives read(lanes, column) again, from registers
//                       where the row fits in them
//   keep(body)          the same for body(lanes, place), which computes from what is held
//   each(body)          body(lanes, place) for each of this thread's vectors
//   mean(body)          the means over the whole row of the vectors that body(lanes, place) returns
//   add(place, sums)    adds vectors to the sums down the columns
#pragma once

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

// A vector's first column, and its number among the thread's own.
struct Place {
  int64_t column;
  int index;
};

// A row that is read again for each pass over it, and whose sums go straight to memory.
template <class Sum>
struct Unheld {
  template <class Read>
  KF_INLINE static auto hold(const Read& read) {
    return [=](auto lanes, const Place& at) { return read(lanes, at.column); };
  }

  template <class Body>
  KF_INLINE static Body keep(const Body& body) {
    return body;
  }

  template <class Vector, int S>
  KF_INLINE void add(const Place& at, const Lanes<Vector, S>& sums) const {
    constexpr int V = sizeof(Vector) / sizeof(sums[0][0]);
    for (int s = 0; s < S; ++s) {
      KF_LANES (i, V) totals[s * width + at.column + i] += sums[s][i];
    }
  }

  Sum* totals;
  int64_t width;
};

}  // namespace KF_PLATFORM
}  // namespace kf

#ifdef __CUDACC__
#include "kernels/sample/rows.cuh"
#else

namespace kf {
inline namespace on_cpu {

template <class A>
struct RowWalk : Unheld<double> {
  static constexpr int V = 16, kRun = 16;  // a run of vectors is short enough to sum in float32

  template <class Body>
  void each(const Body& body) const {
    int64_t column = 0;
    for (; column + V <= width; column += V) body(Width<V>{}, Place{column, 0});
    for (; column < width; ++column) body(Width<1>{}, Place{column, 0});
  }

  template <int S, class Body>
  Lanes<A, S> mean(const Body& body) const {
    Lanes<double, S> all = {};
    int64_t column = 0;
    while (column + V <= width) {
      Lanes<Lanes<A, V>, S> run = {};
      for (int n = 0; n < kRun && column + V <= width; ++n, column += V) {
        const auto terms = body(Width<V>{}, Place{column, 0});
        for (int s = 0; s < S; ++s) {
          KF_LANES (i, V) run[s][i] += terms[s][i];
        }
      }
      for (int i = 0; i < S * V; ++i) all[i / V] += run[i / V][i % V];
    }
    for (; column < width; ++column) {
      const auto terms = body(Width<1>{}, Place{column, 0});
      for (int s = 0; s < S; ++s) all[s] += terms[s][0];
    }
    Lanes<A, S> means;
    for (int s = 0; s < S; ++s) means[s] = all[s] / width;
    return means;
  }
};

template <class T, class Functor>
Partials<double> for_rows(const Call& call, Device& device, const Functor& shared_functor) {
  const int64_t rows = call.shape("x").rows(), width = call.shape("x").back();
  const int64_t wanted = std::min<int64_t>(rows * width / Device::kGrain, 63) + 1;
  const int64_t grain = ceil_div(std::max<int64_t>(rows, 1), wanted), size = Functor::kSums * width;
  const int parts = width ? ceil_div(rows, grain) : 0;
  double* partials = device.take<double>(parts * size);
  device.for_ranges(parts ? rows : 0, grain, [&](int64_t first, int64_t last) {
    const Functor functor = shared_functor;  // a private copy, which no store can alias
    RowWalk<Wide<T> > walk = {{partials + first / grain * size, width}};
    std::fill_n(walk.totals, size, 0.0);
    for (int64_t row = first; row < last; ++row) functor(walk, row);
  });
  return {partials, parts, width};
}

}  // namespace on_cpu
}  // namespace kf

#endif
