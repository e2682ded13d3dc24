// What the kernels between two convolutions share. Each reads activation(norm(x)) for a slice of x
// that is as wide as the coefficients `norm`, so that the activated tensor need not exist.
#pragma once

#include "kernels/core/slice.h"
#include "kernels/memory_bound/functions.h"

namespace kf {
inline namespace KF_PLATFORM {

inline const Shape& expect_few_rows(const Shape& shape) {
  require(shape.rows() < INT32_MAX, "A tensor of shape ", shape, " has too many rows");
  return shape;
}

template <class T>
struct View {
  using A = Wide<T>;

  explicit View(const Call& call)
      : x(call, "x"),
        norm(call.data<A>("norm")),
        channels(call.shape("norm")[1]),
        activation(call) {}

  static std::vector<const char*> with(std::vector<const char*> attributes) {
    return joined(attributes, {"x_start", "activation", "slope", "ceiling", "passes_zero"});
  }

  // Returns the slice's shape. An x that is not read need have only the right rows.
  static Shape infer(const Call& call, bool is_read = true) {
    const int64_t width = call.shape_with_channels("norm").back();
    expect_norm(call, "norm", width);
    const Shape shape = call.shape_with_channels("x").with_width(width);
    require(shape.rank() >= 2, "`x` must have a batch and channels. Received: shape ",
            call.shape("x"));
    if (is_read) expect_slice(call, "x", shape);
    return expect_few_rows(shape);
  }

  template <int V>
  KF_INLINE Affine<A, V> prepare(int channel) const {
    return Affine<A, V>::of(norm, channels, channel);
  }

  template <int V>
  KF_INLINE static Lanes<A, V> normalized(const Affine<A, V>& affine, Lanes<A, V> z) {
    KF_LANES (i, V) z[i] = affine(z[i], i);
    return z;
  }

  template <int V>
  KF_INLINE Lanes<A, V> operator()(const Affine<A, V>& affine, const Packed<T, V>& stored,
                                   int channel) const {
    return activation.forward(normalized(affine, unpack(stored)), channel);
  }

  Slice<T> x;
  const A* norm;
  int channels;
  AnyActivation<A> activation;
};

// Dropout and squeeze-and-excite, which are the same in both passes. Where `keep` is zero a value
// becomes zero, and elsewhere it is multiplied by `boost`. `factor` multiplies each channel of each
// sample. `keep` has the shape of the values or of `factor`.
template <class A>
struct Weighting {
  Weighting(const Call& call, const Shape& shape)
      : keep(call.data<uint8_t>("keep")),
        factor(call.data<A>("factor")),
        boost(call.real("boost")),
        keeps_samples(call.shape("keep").rank() < shape.rank()),
        pixels(shape.count() ? pixels_of(shape) : 1),
        channels(shape.back()) {}

  static void infer(const Call& call, const Shape& shape) {
    const Shape samples = {shape[0], shape.back()};
    call.expect("factor", samples);
    call.expect("keep", call.shape("keep").rank() == 2 ? samples : shape);
  }

  // Where a row's channels are in an operand that has one row for each sample.
  KF_INLINE int64_t in_sample(int row, int channel) const {
    return int64_t{pixels.quotient(row)} * channels + channel;
  }

  template <int V>
  KF_INLINE Packed<uint8_t, V> read(int64_t row, int channel) const {
    if (!keep) return {};
    return fetch<V>(keep + (keeps_samples ? in_sample(row, channel) : row * channels + channel));
  }

  template <int V>
  KF_INLINE Lanes<A, V> operator()(int row, int channel, const Packed<uint8_t, V>& kept,
                                   Lanes<A, V> z) const {
    if (factor) {
      const auto by = load<V>(factor + in_sample(row, channel));
      KF_LANES (i, V) z[i] *= by[i];
    }
    if (keep) {
      const auto bytes = bit_cast<Lanes<uint8_t, V>>(kept);
      KF_LANES (i, V) z[i] = bytes[i] ? z[i] * boost : 0;
    }
    return z;
  }

  const uint8_t* keep;
  const A* factor;
  A boost;
  bool keeps_samples;
  Divisor pixels;
  int channels;
};

// As Device::for_channels, but a GPU takes whole vectors or single elements.
template <class T, class Functor>
auto for_slices(const Call& call, Device& device, int64_t rows, const Functor& functor) {
  const int channels = call.shape("norm")[1];
  if constexpr (Device::kPlatform == Platform::kCpu) {
    return device.for_channels<T>(rows, channels, true, functor);
  } else {
    return slices_are_aligned<T>(call)
               ? device.for_channels_by<T, kLanes<T>>(rows, channels, functor)
               : device.for_channels_by<T, 1>(rows, channels, functor);
  }
}

}  // namespace KF_PLATFORM
}  // namespace kf
