// The epilogue of a forward pass. It stores a step's result(), in rows that are `pitch` apart.
#pragma once

#include "kernels/norm/measure.h"

namespace kf {
inline namespace KF_PLATFORM {

// The sums are those of what it stores, and of the squares.
template <class T, class Step, bool kMeasures>
struct Storing : Step {
  static constexpr int kSums = 2 * kMeasures;

  T* first;
  int pitch;
};

template <class Epilogue>
constexpr bool kStores = false;
template <class T, class Step, bool kMeasures>
constexpr bool kStores<Storing<T, Step, kMeasures>> = true;

struct Unchanged : BareEpilogue {
  template <class Values>
  KF_INLINE Values result(bool, bool, const Values& values) const {
    return values;
  }
};

// Turns those sums into coefficients.
template <class Writer>
void write_statistics(const Call& call, Device& device, const Partials<double>& partials,
                      const Writer& write) {
  const double rows = std::max<int64_t>(call.shape("out").rows(), 1);
  auto normalize = KF_LAMBDA(int channel, const Lanes<double, 2>& totals) {
    const double mean = totals[0] / rows;
    write(channel, mean, totals[1] / rows - mean * mean);
  };
  device.finish<2>(partials, normalize);
}

}  // namespace KF_PLATFORM
}  // namespace kf
