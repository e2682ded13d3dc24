// The window that a pool or a depthwise convolution slides over the image `x`.
#pragma once

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

const std::vector<const char*> kWindowAttributes = {
    "size_h", "size_w", "stride_h", "stride_w", "same", "top", "bottom", "left", "right"};

struct Axis {
  Axis(const Call& call, int index) {
    const int64_t length = call.shape("x")[1 + index];
    auto attribute = [&](int at) {
      const int64_t value = call.integer(kWindowAttributes[at]);
      require(value >= (at < 4) && value < 256, "`", kWindowAttributes[at], "` cannot be ", value);
      return static_cast<int>(value);
    };
    size = attribute(index), stride = attribute(2 + index), before = attribute(5 + 2 * index);
    const int after = attribute(6 + 2 * index);
    require(before < size && after < size && length < (1 << 30), "A window of ", size,
            " cannot have padding ", before, " and ", after, " on length ", length);
    input = length;
    if (length == kUnknown) {
      output = kUnknown;
    } else if (call.integer("same")) {
      output = ceil_div(input, stride);
      before = std::max(0, (output - 1) * stride + size - input) / 2;
    } else {
      require(input > 0 && input + before + after >= size, "A window of ", size,
              " does not fit length ", input);
      output = (input + before + after - size) / stride + 1;
    }
  }

  // How many strides cover the input and the padding before it.
  KF_ANYWHERE int cells() const { return (before + input + stride - 1) / stride; }

  int size, stride, before, input, output;
};

inline Shape windowed_shape(const Call& call) {
  const Shape& shape = call.shape_with_channels("x");
  require(shape.rank() == 4, "`x` must have rank 4. Received: shape ", shape);
  const Axis h(call, 0), w(call, 1);
  require(h.size * w.size <= 256, "A window holds at most 256 pixels. Received: ", h.size * w.size);
  return {shape[0], h.output, w.output, shape[3]};
}

inline std::vector<const char*> with_window(std::vector<const char*> attributes) {
  attributes.insert(attributes.end(), kWindowAttributes.begin(), kWindowAttributes.end());
  return attributes;
}

}  // namespace KF_PLATFORM
}  // namespace kf
