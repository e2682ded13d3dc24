// A product whose input is rectifier(x_norm(x)), applied to each tile in shared memory. The
// activated tensor is then neither written nor kept. It serves 16 bits.
#pragma once

#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class T>
struct Prologue {
  static constexpr int V = kLanes<T>;

  explicit Prologue(const Call& call)
      : norm(call.data<float>("x_norm")), channels(call.shape("x").back()), rectifier(call) {}

  static void infer(const Call& call) {
    if (!call.has("x_norm")) return;
    require(call.dtype() <= DType::kBFloat16,
            "`x_norm` needs 16 bits. Received: ", name_of(call.dtype()));
    expect_norm(call, "x_norm", call.shape("x").back());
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
  int channels;
  Rectifier<float> rectifier;
};

template <class T>
struct Prologue<T>::Writer {
  KF_INLINE void operator()(int64_t index) const {
    auto vector = fetch<V>(x + index * V);
    prologue.template rewrite<1>(&vector, 0, prologue.prepare(index * V % prologue.channels));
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
