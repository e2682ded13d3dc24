// The loops of device.h on a CPU: threads outside, SIMD lanes inside.
#pragma once

#include "kernels/core/lanes.h"
#include "kernels/core/threads.h"
#include "kernels/core/workspace.h"

namespace kf {
inline namespace on_cpu {

// Inlines all of `body` twice, for AVX2 and for the baseline, and runs the one this CPU can.
template <class Body>
__attribute__((flatten, noinline)) void run_baseline(const Body& body) {
  body();
}
#ifdef __x86_64__
template <class Body>
__attribute__((flatten, target("avx2,fma"))) void run_avx2(const Body& body) {
  body();
}
#endif
template <class Body>
void run_vectorised(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_avx2(body);
#endif
  run_baseline(body);
}

struct Team {
  static constexpr int rank = 0, size = 1;
  float sum(float x) const { return x; }
  float max(float x) const { return x; }
};

class Device : public Workspace {
 public:
  static constexpr Platform kPlatform = Platform::kCpu;
  using Workspace::Workspace;

  // body(first, last) over [0, count), in pieces of at most `grain`.
  template <class Body>
  void for_ranges(int64_t count, int64_t grain, const Body& body) {
    if (planning()) return;
    run_tasks(context_, ceil_div(count, grain), [&](int64_t task) {
      run_vectorised([&] { body(task * grain, std::min(count, (task + 1) * grain)); });
    });
  }

  // body(i) for each i as a task of its own, compiled only for the baseline.
  void for_tasks(int64_t count, const std::function<void(int64_t)>& body) {
    if (!planning()) run_tasks(context_, count, body);
  }

  template <class Body>
  void for_each(int64_t count, const Body& body) {
    for_ranges(count, 1024, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) body(i);
    });
  }

  template <class Body>
  void for_columns(int count, const Body& body) {
    for_each(count, [&](int64_t i) { body(Team{}, i); });
  }

  template <class T, class Body>
  void for_vectors(int64_t rows, int64_t width, bool /*aligned*/, const Body& shared_body) {
    for_ranges(rows * width, kGrain, [&](int64_t first, int64_t last) {
      const Body body = shared_body;  // a private copy, which no store can alias
      for (int64_t row = first / width; row * width < last; ++row) {
        int64_t column = std::max<int64_t>(first - row * width, 0);
        const int64_t end = std::min(last - row * width, width);
        for (; column + kWidth <= end; column += kWidth) body(Width<kWidth>{}, row, column);
        for (; column < end; ++column) body(Width<1>{}, row, column);
      }
    });
  }

  template <class T, class Functor>
  Partials<double> for_channels(int64_t rows, int channels, bool /*aligned*/,
                                const Functor& functor) {
    return channels >= kWidth ? for_channels_by<T, kWidth>(rows, channels, functor)
                              : for_channels_by<T, 1>(rows, channels, functor);
  }

  // The split into parts depends on the shape alone, so sums do not change with the thread count.
  template <class T, int V, class Functor>
  Partials<double> for_channels_by(int64_t rows, int channels, const Functor& functor,
                                   int pixels = 1) {
    auto partials = take_partials<double>(rows * pixels, channels, Functor::kSums);
    const int64_t wanted =
        std::min({rows * pixels * channels / kGrain + 1, int64_t{partials.parts}, kParts});
    const int64_t grain = ceil_div(std::max<int64_t>(rows, 1), wanted);
    partials.parts = ceil_div(rows, grain);
    for_ranges(rows, grain, [&](int64_t first, int64_t last) {
      double* totals = partials.data + first / grain * Functor::kSums * channels;
      std::fill_n(totals, Functor::kSums * channels, 0.0);
      // Equal spans, so that the last two vectors, which may overlap, are in the same one.
      const int64_t vectors = ceil_div(channels, V), spans = ceil_div(vectors, kSpan);
      for (int64_t i = 0; i < spans; ++i) {
        const int begin = vectors * i / spans, end = vectors * (i + 1) / spans;
        run_span<T, V>(functor, first, last, begin * V, end - begin, channels,
                       ceil_div(kBlockRows, pixels), totals);
      }
    });
    return partials;
  }

  template <int S, class Body>
  void finish(const Partials<double>& partials, const Body& body) {
    for_each(partials.channels, [&](int64_t channel) {
      Lanes<double, S> totals = {};
      for (int64_t i = 0; i < partials.parts * S; ++i) {
        totals[i % S] += partials.data[i * partials.channels + channel];
      }
      body(channel, totals);
    });
  }

  static constexpr int64_t kGrain = 1 << 15;  // elements that are worth a task

 private:
  static constexpr int kWidth = 16;
  static constexpr int64_t kParts = 128;
  static constexpr int kBlockRows = 16;  // few enough to sum in float32 without loss
  static constexpr int kSpan = 64;       // vectors whose constants and sums stay in cache

  // Walks some vectors of each row in memory's order, which the prefetcher follows.
  template <class T, int V, class Functor>
  static void run_span(const Functor functor, int64_t first, int64_t last, int start, int vectors,
                       int channels, int block_rows, double* totals) {
    // The last vector overlaps the one before it rather than run past the row.
    auto channel_of = [=](int vector) { return std::min(start + vector * V, channels - V); };
    decltype(functor.template prepare<V>(0)) constants[kSpan];
    Lanes<Wide<T>, V> sums[kSpan][Functor::kSums + 1];
    for (int v = 0; v < vectors; ++v) constants[v] = functor.template prepare<V>(channel_of(v));
    for (int64_t block = first; block < last; block += block_rows) {
      for (int v = 0; v < vectors; ++v) std::fill_n(sums[v], Functor::kSums, Lanes<Wide<T>, V>{});
      for (int64_t row = block; row < std::min(last, block + block_rows); ++row) {
        // Read early, in case the functor works in place.
        const auto tail = functor.template read<V>(row, channel_of(vectors - 1));
        for (int v = 0; v < vectors; ++v) {
          const auto operands =
              v < vectors - 1 ? functor.template read<V>(row, channel_of(v)) : tail;
          functor.template apply<V>(row, channel_of(v), constants[v], operands, sums[v]);
        }
      }
      for (int s = 0; s < Functor::kSums; ++s) {
        for (int v = 0; v < vectors; ++v) {
          double* total = totals + int64_t{s} * channels + channel_of(v);
          for (int i = start + v * V - channel_of(v); i < V; ++i) total[i] += sums[v][s][i];
        }
      }
    }
  }
};

}  // namespace on_cpu
}  // namespace kf
