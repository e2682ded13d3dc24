// A loop for functors whose constants and sums belong to one channel of one sample.
//
// To Device::for_channels, a sample's pixels are the rows, and all samples' channels lie side by
// side. So a functor is given a pixel, and an index into a [samples, channels] array.
#pragma once

#include "kernels/memory_bound/view.h"

namespace kf {
inline namespace KF_PLATFORM {

struct Samples {
  explicit Samples(const Shape& shape)
      : channels(shape.back()), count(shape[0] * shape.back()), pixels(pixels_of(shape)) {}

  static Shape infer(const Shape& shape) {
    require(shape.rank() >= 2 && (shape.back() <= 0 || shape[0] < (1 << 28) / shape.back()),
            "A tensor of shape ", shape, " has no batch, or too many samples");
    return shape;
  }

  struct Place {
    int64_t row;
    int channel;
  };

  KF_INLINE Place locate(int64_t pixel, int index) const {
    const int sample = channels.quotient(index);
    return {sample * pixels + pixel, index - sample * channels.divisor};
  }

  // No vector may span two samples.
  template <class T, class Functor>
  auto run(Device& device, bool aligned, const Functor& functor) const {
    constexpr int V = Device::kPlatform == Platform::kCpu ? 8 : kLanes<T>;
    return aligned && channels.divisor % V == 0
               ? device.for_channels_by<T, V>(pixels, count, functor)
               : device.for_channels_by<T, 1>(pixels, count, functor);
  }

  Divisor channels;
  int count;
  int64_t pixels;
};

}  // namespace KF_PLATFORM
}  // namespace kf
