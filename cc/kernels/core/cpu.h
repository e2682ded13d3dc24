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

  template <class T, class Stage>
  Partials<double> for_channels(int64_t rows, int channels, bool /*aligned*/, const Stage& stage) {
    return channels >= kWidth ? for_channels_by<T, kWidth>(rows, channels, stage)
                              : for_channels_by<T, 1>(rows, channels, stage);
  }

  // The split into parts depends on the shape alone, so sums do not change with the thread count.
  template <class T, int V, class Stage>
  Partials<double> for_channels_by(int64_t rows, int channels, const Stage& stage) {
    auto partials = take_partials<double>(rows, channels, Stage::kSums);
    const int64_t wanted =
        std::min({rows * channels / kGrain + 1, int64_t{partials.parts}, kParts});
    const int64_t grain = ceil_div(std::max<int64_t>(rows, 1), wanted);
    partials.parts = ceil_div(rows, grain);
    for_ranges(rows, grain, [&](int64_t first, int64_t last) {
      double* totals = partials.data + first / grain * Stage::kSums * channels;
      std::fill_n(totals, Stage::kSums * channels, 0.0);
      for (int64_t row = first; row < last; row += kBlockRows) {
        run_block<T, V>(stage, row, std::min(last, row + kBlockRows), channels, totals);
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
  // Few enough rows to stay in cache, and to sum in float32 without loss.
  static constexpr int kBlockRows = 16;

  template <class T, int V, class Stage>
  static void run_block(const Stage stage, int64_t first, int64_t last, int channels,
                        double* totals) {
    for (int fresh = 0; fresh < channels; fresh += V) {
      // The last vector overlaps the one before it rather than run past the row.
      const int channel = std::min(fresh, channels - V);
      const auto constants = stage.template prepare<V>(channel);
      Lanes<Wide<T>, V> sums[Stage::kSums + 1] = {};
      for (int64_t row = first; row < last; ++row) {
        const auto operands = stage.template read<V>(row, channel);
        stage.template apply<V>(row, channel, constants, operands, sums);
      }
      for (int s = 0; s < Stage::kSums; ++s) {
        for (int i = fresh - channel; i < V; ++i) totals[s * channels + channel + i] += sums[s][i];
      }
    }
  }
};

}  // namespace on_cpu
}  // namespace kf
