// Operands that are some neighbouring channels of a wider tensor.
//
// The slice of an operand NAME begins at the channel that the attribute NAME_start gives.
#pragma once

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

// The pixels of one sample.
inline int64_t pixels_of(const Shape& shape) { return shape.count(1, shape.rank() - 1); }

template <class T>
struct Slice {
  // An output that updates the input NAME has its slice at the same place.
  Slice(const Call& call, const std::string& name, const char* output = nullptr)
      : data(call.data<T>(output ? output : name)),
        pitch(call.shape(output ? output : name).back()) {
    data = data && pitch ? data + call.integer(name + "_start") : nullptr;
  }

  KF_INLINE T* at(int64_t row, int channel) const { return data + row * pitch + channel; }

  // An absent operand is zeros.
  template <int V>
  KF_INLINE Packed<T, V> read(int64_t row, int channel) const {
    return data ? fetch<V>(at(row, channel)) : Packed<T, V>{};
  }

  KF_INLINE void hint(int64_t row, int channel) const {
    if (data) prefetch(at(row, channel));
  }

  T* data;
  int pitch;
};

// Checks that a slice of this shape fits in `pitch` channels.
inline void expect_room(const Call& call, const std::string& name, const Shape& shape,
                        int64_t pitch) {
  const int64_t start = call.integer(name + "_start");
  require(start >= 0 && (pitch == kUnknown || start <= pitch - shape.back()), "`", name, "` has ",
          pitch, " channels, and so no ", shape.back(), " from number ", start, " on");
}

// Checks that an operand has a slice of this shape. Passes if it is absent.
inline void expect_slice(const Call& call, const std::string& name, const Shape& shape) {
  if (!call.has(name)) return;
  const int64_t pitch = call.shape_with_channels(name).back();
  call.expect(name, shape.with_width(pitch));
  expect_room(call, name, shape, pitch);
}

// Produces `out`, of which a slice has this shape. It updates `into`, or else has `width` channels.
inline void produce_slice(Call& call, const Shape& shape) {
  expect_slice(call, "into", shape);
  if (call.has("into")) return call.produce("out", call.shape("into"));
  const int64_t width = call.integer("width");
  require(width >= 0 && width < 1 << 24, "`width` cannot be ", width);
  call.produce("out", width ? shape.with_width(width) : shape);
  expect_room(call, "into", shape, call.shape("out").back());
}

// The checked width of the slice of x, for a kernel with the attribute `x_width`. Zero is all of x.
inline int64_t width_of_x(const Call& call) {
  const Shape& shape = call.shape_with_channels("x");
  const int64_t width = call.integer("x_width");
  require(width >= 0, "`x_width` cannot be ", width);
  expect_slice(call, "x", width ? shape.with_width(width) : shape);
  return width ? width : shape.back();
}

// Whether each row of every operand, and every slice of one, begins on a 16-byte boundary.
template <class T>
bool slices_are_aligned(const Call& call) {
  bool aligned = call.aligned();
  for (const auto* tensors : {&call.inputs, &call.outputs}) {
    for (const Tensor& t : *tensors) {
      const bool has_rows = !t.shape.empty() && t.dtype != DType::kInt64;  // which a seed is
      aligned &= !has_rows || t.shape.back() % kLanes<T> == 0;
    }
  }
  for (const std::string_view name : call.kernel.attributes) {
    if (name.find("_start") != name.npos) aligned &= call.integer(name) % kLanes<T> == 0;
  }
  return aligned;
}

// Gives `output` the contents of the input `into`, unless the two share their memory.
template <class T>
void keep_the_rest(const Call& call, Device& device, const char* output) {
  const T* from = call.data<T>("into");
  T* to = call.data<T>(output);
  if (!call.has("into") || from == to) return;
  device.for_vectors<T>(
      1, call.shape("into").count(), call.aligned(), KF_LAMBDA(auto width, int64_t, int64_t at) {
        put(to + at, fetch<decltype(width)::value>(from + at));
      });
}

}  // namespace KF_PLATFORM
}  // namespace kf
