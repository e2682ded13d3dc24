// A product whose input is activation(x_norm(x)) * factor, applied to each tile in shared memory.
// The activated tensor is then neither written nor kept. It serves 16 bits.
//
// `factor` is a squeeze-and-excite step's gate, with a number for each channel of each sample.
#pragma once

#include "kernels/core/slice.h"
#include "kernels/matrix/operand.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class T>
struct Prologue {
  static constexpr int V = kLanes<T>;

  // A thread's vector of channels. Past the last channel its table gives zeros.
  struct Constants {
    Affine<float, V> affine;
    int channel;
  };

  explicit Prologue(const Call& call)
      : norm(call.data<float>("x_norm")),
        factor(call.data<float>("factor")),
        channels(width_of_x(call)),
        width(channels.divisor),
        last_row(std::max<int64_t>(call.shape("x").rows() - 1, 0)),
        pixels(last_row / std::max<int64_t>(call.shape("x")[0], 1) + 1),
        activation(call, "x_") {}

  static Kernel added_to(Kernel kernel) {
    for (const char* name : {"x_norm", "factor"}) {
      kernel.inputs.push_back(optional(name, Role::kWide));
    }
    for (const char* name : {"x_activation", "x_slope", "x_ceiling", "x_start", "x_width"}) {
      kernel.attributes.push_back(name);
    }
    return kernel;
  }

  // Checks x, of which a product may read a slice, and returns the width that counts.
  static int64_t infer(const Call& call) {
    expect_matrix(call, "x");
    const int64_t width = expect_matrix_width(call, "x", width_of_x(call));
    require(call.integer("x_start") % 8 == 0,
            "`x_start` must be a multiple of 8. Received: ", call.integer("x_start"));
    require(!call.has("x_norm") || call.dtype() <= DType::kBFloat16,
            "`x_norm` needs 16 bits. Received: ", name_of(call.dtype()));
    require(!call.has("factor") || (call.has("x_norm") && call.shape("x").rank() > 1),
            "`factor` needs `x_norm`, and an `x` with a batch");
    expect_norm(call, "x_norm", width);
    call.expect("factor", {call.shape("x")[0], width});
    return width;
  }

  // Makes it serve rows of which `count` have been made one, within a sample.
  void widen(int count) {
    width *= count, last_row /= count, pixels = Divisor(pixels.divisor / count);
  }

  KF_INLINE Constants prepare(int column) const {
    if (column >= width) return {};
    const int channel = column - channels.quotient(column) * channels.divisor;
    return {Affine<float, V>::of(norm, channels.divisor, channel), channel};
  }

  template <bool kOnlyClamps = false>
  KF_INLINE Packed<T, V> operator()(const Constants& constants, const Packed<T, V>& stored,
                                    int row) const {
    auto z = unpack(stored);
    KF_LANES (i, V) z[i] = constants.affine(z[i], i);
    if constexpr (kOnlyClamps) {
      KF_LANES (i, V) z[i] = clamp(z[i], 0.f, activation.rectifier.ceiling);
      return pack<T>(z);
    }
    z = activation.forward(z);
    if (factor) {
      const int64_t sample = pixels.quotient(row < last_row ? row : last_row);
      const auto gate = load<V>(factor + sample * channels.divisor + constants.channel);
      KF_LANES (i, V) z[i] *= gate[i];
    }
    return pack<T>(z);
  }

  // Rewrites kCount vectors in place. They lie `stride` bytes apart, in every kRowStep-th row.
  template <int kCount, int kRowStep>
  KF_INLINE void rewrite(void* first, int stride, const Constants& constants, int row) const {
    auto each = [&](auto only_clamps) {
      KF_UNROLL
      for (int n = 0; n < kCount; ++n) {
        auto& vector = *reinterpret_cast<Packed<T, V>*>(static_cast<char*>(first) + n * stride);
        const Packed<T, V> stored = vector;
        vector = operator()<decltype(only_clamps)::value>(constants, stored, row + n * kRowStep);
      }
    };
    const bool is_relu = activation.kind == activation.kRectifier && !activation.rectifier.slope;
    is_relu && !factor ? each(std::true_type{}) : each(std::false_type{});
  }

#ifndef __CUDACC__
  // Returns the activated x, in the workspace. The CPU twins multiply that.
  const T* written(Device& device, const T* x, int64_t rows, int pitch) const {
    T* out = device.take<T>(rows * width);
    device.for_each(rows * width / V, [&](int64_t index) {
      const auto [row, column] = divide(index * V, width);
      put(out + index * V, (*this)(prepare(column), fetch<V>(x + row * pitch + column), row));
    });
    return out;
  }
#endif

  const float *norm, *factor;
  Divisor channels;
  int width, last_row;
  int first_step = 0;  // of a product, from which on it applies
  Divisor pixels;      // of one sample
  QuickActivation<float> activation;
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

// Calls body(base), with the call's prologue if it has one.
template <class T, class Base, class Body>
auto with_any_prologue(const Call& call, const Base& base, const Body& body) {
  if constexpr (sizeof(T) == 2) {
    if (call.has("x_norm")) return body(WithPrologue<Base, T>{base, Prologue<T>(call)});
  }
  return body(base);
}

}  // namespace KF_PLATFORM
}  // namespace kf
