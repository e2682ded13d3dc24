// A product whose input is rectifier(x_norm(x)), applied to each tile in shared memory. The
// activated tensor is then neither written nor kept. It serves 16 bits.
#pragma once

#include "kernels/core/slice.h"
#include "kernels/matrix/operand.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class T>
struct Prologue {
  static constexpr int V = kLanes<T>;

  explicit Prologue(const Call& call)
      : norm(call.data<float>("x_norm")),
        channels(width_of_x(call)),
        pitch(call.shape("x").back()),
        rectifier(call) {}

  // Checks x, of which a product may read a slice, and returns the width that counts.
  static int64_t infer(const Call& call) {
    expect_matrix(call, "x");
    const int64_t width = expect_matrix_width(call, "x", width_of_x(call));
    require(call.integer("x_start") % 8 == 0,
            "`x_start` must be a multiple of 8. Received: ", call.integer("x_start"));
    require(!call.has("x_norm") || call.dtype() <= DType::kBFloat16,
            "`x_norm` needs 16 bits. Received: ", name_of(call.dtype()));
    expect_norm(call, "x_norm", width);
    return width;
  }

  // Past the last channel it gives zeros.
  KF_INLINE Affine<float, V> prepare(int channel) const {
    return channel < channels ? Affine<float, V>::of(norm, channels, channel) : Affine<float, V>{};
  }

  // Activates kCount vectors in place, which lie `stride` bytes apart.
  template <int kCount>
  KF_INLINE void rewrite(void* first, int stride, const Affine<float, V>& affine) const {
    auto each = [&](auto activate) {
      KF_UNROLL
      for (int n = 0; n < kCount; ++n) {
        auto& vector = *reinterpret_cast<Packed<T, V>*>(static_cast<char*>(first) + n * stride);
        const Packed<T, V> stored = vector;
        auto z = unpack(stored);
        KF_LANES (i, V) z[i] = activate(affine(z[i], i));
        vector = pack<T>(z);
      }
    };
    if (rectifier.slope != 0) return each(rectifier);
    each([&](float z) { return clamp(z, 0.f, rectifier.ceiling); });
  }

  // Returns some activated rows of x, in the workspace. The CPU twins multiply these.
  const T* written(Device& device, const T* x, int64_t rows) const {
    T* out = device.take<T>(rows * channels);
    device.for_each(rows * channels / V, Writer{*this, x, out});
    return out;
  }

  struct Writer;

  const float* norm;
  int channels, pitch;
  Rectifier<float> rectifier;
};

template <class T>
struct Prologue<T>::Writer {
  KF_INLINE void operator()(int64_t index) const {
    const auto [row, channel] = divide(index * V, prologue.channels);
    auto vector = fetch<V>(x + row * prologue.pitch + channel);
    prologue.template rewrite<1>(&vector, 0, prologue.prepare(channel));
    put(out + index * V, vector);
  }

  Prologue prologue;
  const T* x;
  T* out;
};

// An epilogue of product.h, or a problem of outer.h, with a prologue for its input.
template <class Base, class T>
struct WithPrologue : Base {
  Prologue<T> prologue;
};

template <class Base>
constexpr bool kHasPrologue = false;
template <class Base, class T>
constexpr bool kHasPrologue<WithPrologue<Base, T>> = true;

}  // namespace KF_PLATFORM
}  // namespace kf
