// A convolution over one to three spatial axes, as a call describes it.
#pragma once

#include "kernels/matrix/operand.h"

namespace kf {
inline namespace KF_PLATFORM {

// Every convolution has three spatial axes. Those that its tensors lack come last, with length one.
constexpr int kAxes = 3;
// What the tables of a kernel, and the smallest GPU's shared memory, have room for.
constexpr int kMostTaps = 120, kLargestSpan = 1024;

const char* const kSlideAttributes[kAxes][4] = {{"stride0", "dilation0", "before0", "after0"},
                                                {"stride1", "dilation1", "before1", "after1"},
                                                {"stride2", "dilation2", "before2", "after2"}};

// With `halved_tap`, the pixels along the last axis are pairs, and the window ends in the middle of
// one: its last tap there reads only the first half of the channels. `x` may be a slice.
inline std::vector<const char*> with_slides(std::vector<const char*> attributes) {
  attributes.insert(attributes.end(), {"same", "halved_tap", "transposed", "x_start", "x_width"});
  for (const auto& names : kSlideAttributes) attributes.insert(attributes.end(), names, names + 4);
  return with_tiling(attributes);
}

// How the window moves along one axis. The `length` of a transposed one is that of its output.
struct Slide {
  Slide() = default;
  Slide(const Call& call, int axis, int64_t length, int size, bool transposed = false)
      : size(size) {
    auto attribute = [&](int at, int least, int most) {
      const char* name = kSlideAttributes[axis][at];
      const int64_t value = call.integer(name);
      require(value >= least && value <= most, "`", name, "` cannot be ", value);
      return static_cast<int>(value);
    };
    stride = attribute(0, 1, 2), dilation = attribute(1, 1, kLargestSpan);
    before = attribute(2, 0, span() - 1);
    const int after = attribute(3, 0, span() - 1);
    if (transposed && length != kUnknown) {
      const int overhang = call.integer("same") ? 0 : std::max(span() - stride, 0) - before - after;
      length = std::max<int64_t>(length * stride + overhang, 0);
    }
    require(length < (1 << 30), "An axis is too long: ", length);
    input = length;
    if (length == kUnknown) {
      output = kUnknown;
    } else if (call.integer("same")) {
      output = ceil_div(input, stride);
      before = std::max(0, (output - 1) * stride + span() - input) / 2;
    } else {
      require(input > 0 && input + before + after >= span(), "A window of ", span(),
              " does not fit length ", input);
      output = (input + before + after - span()) / stride + 1;
    }
  }

  int span() const { return (size - 1) * dilation + 1; }
  // How many inputs lie before the end of the last window.
  int covered() const { return std::clamp((output - 1) * stride + span() - before, 0, input); }

  int size = 1, stride = 1, dilation = 1, before = 0, input = 1, output = 1;
};

// A `transposed` one is the data gradient of the convolution that its axes and widths describe.
struct Convolution {
  explicit Convolution(const Call& call) : transposed(call.integer("transposed")) {
    const Shape &x = call.shape("x"), &weight = call.shape("weight");
    const int rank = x.rank() - 2;
    require(rank >= 1 && rank <= kAxes && weight.rank() == x.rank(),
            "`x` and `weight` must both have rank 3, 4 or 5. Received: shapes ", x, " and ",
            weight);
    require(weight.count() > 0 && weight.count() < (1 << 28) && weight.rows() > 0 &&
                weight.count(0, rank) <= kMostTaps,
            "`weight` must have 1 to ", kMostTaps, " taps. Received: shape ", weight);
    input_shape = output_shape = x.with_width(expect_matrix_slice(call));
    batch = x[0], filters = expect_matrix_width(call, "weight", weight.back());
    channels = transposed ? expect_matrix_width(call, "weight", weight[rank]) : input_shape.back();
    groups = channels / weight[rank];
    require(groups > 0 && channels % weight[rank] == 0 && filters % groups == 0,
            "`weight` does not divide into groups. Received: shape ", weight, " for ", x);
    halved_axis = call.integer("halved_tap") ? rank - 1 : -1;
    require(!transposed || (filters == input_shape.back() && halved_axis < 0),
            "A transposed `weight` is as wide as `x`, with no halved tap. Received: shape ",
            weight);
    int64_t span = 1;
    for (int i = 0; i < rank; ++i) {
      axes[i] = Slide(call, i, x[1 + i], weight[i], transposed);
      output_shape[1 + i] = transposed ? axes[i].input : axes[i].output;
      span *= axes[i].span();
    }
    output_shape.back() = transposed ? channels : filters;
    require(span <= kLargestSpan, "A window spans at most ", kLargestSpan,
            " pixels. Received: ", span);
    require(output_shape.rows() < INT32_MAX - 1024, "Too many outputs: ", output_shape);
  }

  Shape input_shape, output_shape;
  Slide axes[kAxes];
  int batch, channels, filters, groups, halved_axis;
  bool transposed;
};

}  // namespace KF_PLATFORM
}  // namespace kf
