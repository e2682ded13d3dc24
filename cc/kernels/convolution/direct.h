// One element of a walk's result, by the definition of a convolution.
//
// The tensor cores also multiply by zero weights that the convolution does not have: between
// groups, after the last tap, and for the spare pixel of a pair. A zero times a NaN or an infinity
// is NaN. So a result that is not finite is computed again here, without those weights.
#pragma once

#include "kernels/convolution/walk.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class T>
class Direct {
  static constexpr int V = kLanes<T>;

 public:
  struct Element {
    float value;
    bool reads_nan;  // which then reaches every column of its group
  };

  Direct(const Walk& walk, const float* weight)
      : widths_(walk.widths), halved_axis_(walk.convolution.halved_axis), weight_(weight) {
    std::copy_n(walk.convolution.axes, kAxes, axes_);
  }

  // Whether a column's first weight is NaN, as all are once training has diverged.
  KF_INLINE bool has_nan_weight(int column) const {
    const float first = weight_[widths_.weight_index(0, widths_.first_channel(column), column)];
    return first != first;
  }

  template <class Prologue>
  KF_INLINE Element operator()(const Prologue& prologue, int row, int column) const {
    const int first = widths_.first_channel(column);
    float sum = 0;
    KF_UNROLL_BY(1)
    for (int tap = 0; tap < axes_[0].size * axes_[1].size * axes_[2].size; ++tap) {
      const Source source = source_of(row, tap);
      KF_UNROLL_BY(1)
      for (int channel = first / V * V; channel < first + source.channels; channel += V) {
        const auto operands = prologue.read(int64_t{source.row} * prologue.pitch + channel);
        const auto x = unpack(prologue.apply(prologue.prepare(channel), operands));
        KF_UNROLL
        for (int i = 0; i < V; ++i) {
          if (!inside(channel + i - first, source.channels)) continue;
          const float exact = weight_[widths_.weight_index(tap, channel + i, column)];
          sum += round_operand<T>(x[i]) * round_operand<T>(widen(narrow<T>(exact)));
          if (sum != sum) return {sum, x[i] != x[i]};
        }
      }
    }
    return {sum, false};
  }

 private:
  // The row that a tap reads, and how many channels of the group. In the padding that is none.
  struct Source {
    int row, channels;
  };

  KF_INLINE Source source_of(int row, int tap) const {
    int channels = widths_.group_channels;
    unsigned source = 0, pitch = 1;
    KF_UNROLL
    for (int i = kAxes - 1; i >= 0; --i) {
      const Slide& axis = axes_[i];
      const int results = widths_.transposed ? axis.input : axis.output;
      const int sources = widths_.transposed ? axis.output : axis.input;
      const int own = tap % axis.size, offset = own * axis.dilation - axis.before;
      int at = row % results * axis.stride + offset;
      if (widths_.transposed) {
        const int strides = row % results - offset;
        at = strides % axis.stride ? -1 : strides / axis.stride;
      }
      if (i == halved_axis_ && own == axis.size - 1) channels /= 2;
      if (!inside(at, sources)) return {0, -V};
      source += at * pitch, pitch *= sources, row /= results, tap /= axis.size;
    }
    return {int(source + row * pitch), channels};
  }

  Widths widths_;
  Slide axes_[kAxes];
  int halved_axis_;
  const float* weight_;
};

}  // namespace KF_PLATFORM
}  // namespace kf
