// The epilogue that takes batch norm's statistics, and the step that turns its sums into
// coefficients.
#pragma once

#include "kernels/norm/from_tensor.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

// Sums x - shift and its square. The shift is the mean of a few rows, so the variance survives a
// mean that dwarfs the spread.
template <class T>
struct Measure : BareEpilogue {
  using A = Wide<T>;
  static constexpr int kSums = 2, kRows = 8, kSamples = 8;

  template <int V>
  KF_INLINE Lanes<A, V> prepare(int channel) const {
    Lanes<A, V> shift = load<V>(samples + channel), drift = {};
    if (spacing == 0) return shift;
    KF_UNROLL
    for (int n = 1; n < kSamples; ++n) {
      const auto sample = load<V>(samples + n * spacing + channel);
      KF_LANES (i, V) drift[i] += sample[i] - shift[i];
    }
    KF_LANES (i, V) shift[i] += drift[i] / kSamples;
    return shift;
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int channel, const Lanes<A, V>& shift, bool, Lanes<A, V> value,
                       Lanes<A, V>* sums) const {
    out ? store_and_add(out + row * channels + channel, shift, value, sums)
        : add(shift, value, sums);
  }

  // The statistics are those of the values as stored.
  template <int V>
  KF_INLINE static void store_and_add(T* to, const Lanes<A, V>& shift, const Lanes<A, V>& value,
                                      Lanes<A, V>* sums) {
    const auto rounded = pack<T>(value);
    put(to, rounded);
    add(shift, unpack(rounded), sums);
  }

  template <int V>
  KF_INLINE static void add(const Lanes<A, V>& shift, const Lanes<A, V>& value, Lanes<A, V>* sums) {
    KF_LANES (i, V) {
      const A deviation = value[i] - shift[i];
      sums[0][i] += deviation;
      sums[1][i] = std::fma(deviation, deviation, sums[1][i]);
    }
  }

  const T* samples;
  int64_t spacing;
  T* out;
  int channels;
};

template <class T>
struct FinishStatistics {
  KF_INLINE void operator()(int channel, const Lanes<double, 2>& totals) const {
    if (rows == 0) return write(channel, 0, 0);
    const double drift = totals[0] / rows, shift = measure.template prepare<1>(channel)[0];
    write(channel, shift + drift, totals[1] / rows - drift * drift);
  }

  Measure<T> measure;
  NormWriter<Wide<T>> write;
  int64_t rows;
};

// Writes the output `moments`, from sums that were shifted by the row `sample`.
template <class T, class A>
void finish_moments(const Call& call, Device& device, const Partials<A>& partials, const T* sample,
                    int64_t rows) {
  const NormWriter<Wide<T>> write(call.data<Wide<T>>("moments"), partials.channels);
  device.finish<2>(partials, FinishStatistics<T>{{{}, sample, 0, nullptr, 0}, write, rows});
}

}  // namespace KF_PLATFORM
}  // namespace kf
