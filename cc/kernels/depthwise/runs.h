// A depthwise convolution with any window, over one to three axes, as runs of taps.
//
// A thread takes a few channels of a strip of evenly spaced pixels on the last axis. Strides and
// dilation then leave runs of taps for which neighbours in the strip read the same pixels, one tap
// apart. So a run of M taps on a strip of N pixels needs only N + M - 1 loads.
#pragma once

#include "kernels/convolution/convolution.h"
#include "kernels/depthwise/depthwise.h"

namespace kf {
inline namespace KF_PLATFORM {

constexpr int kStrip = 8, kRunTaps = 9;  // the pixels and the taps that a thread holds at a time

// For pixel i of a strip, tap `tap + m * tap_step` reads pixel `start + (i + m) * step`.
struct Run {
  KF_INLINE Run from(int m) const {
    return {start + m * step, step, tap + m * tap_step, tap_step, count - m};
  }

  int start, step, tap, tap_step, count;
};

// One axis of a pass that reads `sources` pixels and gives `targets`.
struct Sweep {
  Sweep() = default;
  Sweep(const Slide& slide, bool backward)
      : size(slide.size),
        stride(slide.stride),
        dilation(slide.dilation),
        before(slide.before),
        sources(backward ? slide.output : slide.input),
        targets(backward ? slide.input : slide.output),
        phases(backward ? 1 : std::min(stride, size)),
        spacing(backward ? stride * dilation : dilation),
        backward(backward) {}

  // All the taps of one pixel.
  KF_INLINE Run taps(int target) const {
    if (!backward) return {target * stride - before, dilation, 0, 1, size};
    const int halves = stride - 1, at = target + before, first = at & halves;
    const int count = (size - first + halves) >> halves, last = first + (count - 1) * stride;
    return {(at - last * dilation) >> halves, dilation, last, -stride, count};
  }

  // Those of one phase of the stride, for the strip that starts at this pixel.
  KF_INLINE Run run(int target, int phase) const {
    if (backward) return taps(target);
    const int halves = stride - 1;
    return {target * stride - before + phase, stride * dilation, phase, stride,
            (size - phase + halves) >> halves};
  }

  int size = 1, stride = 1, dilation = 1, before = 0, sources = 1, targets = 1;
  int phases = 1, spacing = 1;  // the latter between the pixels of a strip
  bool backward = false;
};

struct StripStart {
  int64_t image;
  int z, y, x;
};

// The axes that a tensor lacks come first here, with length one.
struct Sweeps {
  static std::vector<const char*> attributes() {
    std::vector<const char*> names = {"same"};
    for (const auto& axis : kSlideAttributes) names.insert(names.end(), axis, axis + 4);
    return names;
  }

  Sweeps(const Call& call, bool backward) {
    const Shape &input = call.shape("x"), &weight = call.shape("weight");
    const int rank = input.rank() - 2;
    require(rank >= 1 && rank <= kAxes && weight.rank() == rank + 2 && weight.back() == 1 &&
                weight[rank] == input.back() && weight.count() > 0,
            "`weight` must have a window for each channel of `x`, which has rank 3, 4 or 5. ",
            "Received: shapes ", weight, " and ", input);
    require(weight.count(0, rank) <= 1 << 12 && weight[rank] <= 1 << 15,
            "`weight` is too large. Received: shape ", weight);
    Sweep* const axes[] = {&z, &y, &x};
    for (int i = 0; i < rank; ++i) {
      const Slide slide(call, i, input[1 + i], weight[i]);
      require(slide.stride == 1 || slide.dilation == 1, "An axis has both a stride and dilation");
      *axes[kAxes - rank + i] = Sweep(slide, backward);
    }
    channels = input.back();
    across = ceil_div(x.targets, x.spacing * kStrip) * x.spacing;
    count = input[0] * z.targets * y.targets * across;
  }

  // Neighbouring strips lie above each other, and so share most of their rows.
  KF_INLINE StripStart operator[](int64_t index) const {
    const Division row = divide(index, y.targets), strip = divide(row.quotient, across);
    const Division plane = divide(strip.quotient, z.targets);
    const int phase = int(strip.remainder) % x.spacing;
    return {plane.quotient, int(plane.remainder), int(row.remainder),
            (int(strip.remainder) - phase) * kStrip + phase};
  }

  // The index of the first element of a row.
  KF_INLINE int64_t source_row(int64_t image, int plane, int row) const {
    return ((image * z.sources + plane) * y.sources + row) * x.sources * channels;
  }
  KF_INLINE int64_t target_row(const StripStart& at) const {
    return ((at.image * z.targets + at.z) * y.targets + at.y) * x.targets * channels;
  }

  Sweep z, y, x;
  int channels, across;
  int64_t count;
};

inline Shape convolved_shape(const Call& call) {
  const Sweeps sweeps(call, false);
  Shape shape = call.shape("x");
  const int lengths[] = {sweeps.z.targets, sweeps.y.targets, sweeps.x.targets};
  std::copy(lengths + kAxes + 2 - shape.rank(), lengths + kAxes, shape.begin() + 1);
  return shape;
}

// N evenly spaced pixels of a row, with zeros for those outside it or after the first `count`.
template <int N, int V, class T>
KF_INLINE Lanes<Lanes<Wide<T>, V>, N> load_pixels(const T* row, int length, int channels, int start,
                                                  int step, int count) {
  Line<N, V> line = {int64_t{start} * channels, step * channels, 0};
  KF_UNROLL
  for (int j = 0; j < N; ++j) line.present |= unsigned{inside(start + j * step, length)} << j;
  line.present &= (1u << (count < 0 ? 0 : count < N ? count : N)) - 1;
  Lanes<Packed<T, V>, N> packed = {};
  line.read(row, packed);
  Lanes<Lanes<Wide<T>, V>, N> pixels;
  KF_UNROLL
  for (int j = 0; j < N; ++j) pixels[j] = unpack(packed[j]);
  return pixels;
}

// Runs a functor over the strips, for `width` columns whose vectors hold channels of one pixel.
template <class T, class Functor>
auto for_runs(const Call& call, Device& device, int width, const Functor& functor) {
  constexpr int V = Device::kPlatform == Platform::kCpu ? 8 : 8 / sizeof(T);
  const Sweeps& sweeps = functor.sweeps;
  const bool is_aligned = Device::kPlatform == Platform::kCpu || call.aligned();
  if (sweeps.channels % V == 0 && is_aligned) {
    return device.for_channels_by<T, V>(sweeps.count, width, functor, kStrip);
  }
  return device.for_channels_by<T, 1>(sweeps.count, width, functor, kStrip);
}

}  // namespace KF_PLATFORM
}  // namespace kf
