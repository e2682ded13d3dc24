// A convolution and its data gradient as one thing: a walk, which adds up taps of a source at each
// of its positions.
//
// The data gradient walks over the output's gradient with the weights transposed. With a stride of
// 2, a position stands for two results along that axis. Each of them is a phase, with its own taps.
// A transposed convolution has the same two walks, the other way round.
#pragma once

#include "kernels/convolution/convolution.h"

namespace kf {
inline namespace KF_PLATFORM {

constexpr int kMostPhases = 1 << kAxes;

// One axis. Position p reads the source at origin + (p * step + tap's offset) * pitch, and gives
// the result at p * phases + phase. No result depends on the source from `covered` on.
struct Course {
  int source, covered, result, positions;
  int origin = 0, step = 1, pitch = 1, span = 1, phases = 1;
};

struct Tap {
  int index;  // in the weights
  int offset[kAxes];
};

// The channels of the source and the columns of the result, and which weight joins two of them.
struct Widths {
  // The channels that some columns read.
  KF_ANYWHERE int first_channel(int column) const {
    return column / group_columns * group_channels;
  }
  KF_ANYWHERE int end_channel(int column) const { return first_channel(column) + group_channels; }
  // The same from the start of a vector.
  template <class T>
  KF_ANYWHERE int first_vector(int column) const {
    return first_channel(column) / kLanes<T>;
  }

  // The most vectors that any tile of this many columns reads.
  template <class T>
  int vectors(int tile) const {
    int most = 0;
    for (int left = 0; left < columns; left += tile) {
      const int end = ceil_div(end_channel(std::min(left + tile, columns) - 1), kLanes<T>);
      most = std::max(most, end - first_vector<T>(left));
    }
    return most;
  }

  KF_ANYWHERE int weight_index(int tap, int channel, int column) const {
    if (transposed) return (tap * group_columns + column % group_columns) * channels + channel;
    return (tap * group_channels + channel - first_channel(column)) * columns + column;
  }

  int channels, columns, group_channels, group_columns;
  bool transposed;
};

struct Walk {
  static Walk of(const Convolution& c, bool is_gradient = false) {
    return is_gradient == c.transposed ? over_inputs(c) : over_outputs(c);
  }

  int phases() const { return axes[0].phases * axes[1].phases * axes[2].phases; }
  int taps_of(int phase) const { return first_tap[phase + 1] - first_tap[phase]; }
  int64_t positions() const {
    return int64_t{convolution.batch} * axes[0].positions * axes[1].positions * axes[2].positions;
  }

  Convolution convolution;
  Widths widths;
  Course axes[kAxes];
  std::vector<Tap> taps;  // sorted by phase, and then by offset
  int first_tap[kMostPhases + 1];

 private:
  static Walk over_inputs(const Convolution& c) {
    Walk walk = {c, {c.channels, c.filters, c.channels / c.groups, c.filters / c.groups}};
    for (int i = 0; i < kAxes; ++i) {
      const Slide& s = c.axes[i];
      walk.axes[i] = {s.input, s.covered(), s.output, s.output, -s.before, s.stride, 1, s.span()};
      // A window of one pixel leaves out those between.
      if (s.size == 1) std::swap(walk.axes[i].step, walk.axes[i].pitch);
    }
    walk.list_taps(c, [&](int i, int tap, int) { return tap * c.axes[i].dilation; });
    return walk;
  }

  static Walk over_outputs(const Convolution& c) {
    Walk walk = {c, {c.filters, c.channels, c.filters / c.groups, c.channels / c.groups, true}};
    for (int i = 0; i < kAxes; ++i) {
      const Slide& s = c.axes[i];
      Course& axis = walk.axes[i] = {s.output, s.output, s.input, int(ceil_div(s.input, s.stride))};
      axis.origin = -((s.span() - 1 - s.before) / s.stride);
      axis.span = (s.stride - 1 + s.before) / s.stride - axis.origin + 1;
      axis.phases = s.stride;
    }
    walk.list_taps(c, [&](int i, int tap, int phase) {
      const Slide& s = c.axes[i];
      const int distance = phase + s.before - tap * s.dilation;
      return distance % s.stride ? -1 : distance / s.stride - walk.axes[i].origin;
    });
    return walk;
  }

  // offset(axis, tap, phase) is negative where a tap has no part in a phase.
  template <class Offset>
  void list_taps(const Convolution& c, const Offset& offset) {
    const int count = c.axes[0].size * c.axes[1].size * c.axes[2].size;
    for (int phase = 0; phase < phases(); ++phase) {
      for (int index = 0; index < count; ++index) {
        Tap tap = {index};
        for (int i = kAxes - 1, t = index, p = phase; i >= 0; --i) {
          tap.offset[i] = offset(i, t % c.axes[i].size, p % axes[i].phases);
          t /= c.axes[i].size, p /= axes[i].phases;
        }
        if (*std::min_element(tap.offset, tap.offset + kAxes) >= 0) taps.push_back(tap);
      }
      if (widths.transposed) std::reverse(taps.begin() + first_tap[phase], taps.end());
      first_tap[phase + 1] = taps.size();
    }
  }
};

}  // namespace KF_PLATFORM
}  // namespace kf
