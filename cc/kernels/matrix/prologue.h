// A GEMM whose input is activation(x_norm(x)) * factor, applied to each tile in shared memory.
// The activated tensor is then neither written nor kept. It serves 16 bits.
//
// `factor` is that of squeeze-and-excite, with a number for each channel of each sample.
#pragma once

#include "kernels/matrix/operand.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class T>
struct Prologue {
  static constexpr int V = kLanes<T>;

  // A thread's vector of channels. Past the last channel its coefficients give zeros.
  struct Constants {
    KF_INLINE Lanes<float, V> normalized(const Packed<T, V>& stored) const {
      auto z = unpack(stored);
      KF_LANES (i, V) z[i] = affine(z[i], i);
      return z;
    }

    Affine<float, V> affine;
    int channel;
  };

  explicit Prologue(const Call& call)
      : norm(call.data<float>("x_norm")),
        factor(call.data<float>("factor")),
        channels(width_of_x(call)),
        width(channels.divisor),
        last_row(std::max<int64_t>(call.shape("x").rows() - 1, 0)),
        pixels(std::max<int64_t>(pixels_of(call.shape("x")), 1)),
        activation(call, "x_") {}

  static Kernel added_to(Kernel kernel) {
    kernel.inputs =
        joined(kernel.inputs, {optional("x_norm", Role::kWide), optional("factor", Role::kWide)});
    kernel.attributes = joined(kernel.attributes, {"x_activation", "x_slope", "x_ceiling",
                                                   "x_passes_zero", "x_start", "x_width"});
    return kernel;
  }

  // Checks x, of which a GEMM may read a slice, and returns the width that counts.
  static int64_t infer(const Call& call) {
    const int64_t width = expect_matrix_slice(call);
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

  KF_INLINE Lanes<float, V> excitation(const Constants& constants, int row) const {
    const int64_t sample = pixels.quotient(row < last_row ? row : last_row);
    return load<V>(factor + sample * channels.divisor + constants.channel);
  }

  KF_INLINE Packed<T, V> operator()(const Constants& constants, const Packed<T, V>& stored,
                                    int row) const {
    auto z = activation.forward(constants.normalized(stored));
    if (factor) {
      const auto by = excitation(constants, row);
      KF_LANES (i, V) z[i] *= by[i];
    }
    return pack<T>(z);
  }

  // Rewrites kCount vectors in place. They lie `stride` bytes apart, in every kRowStep-th row.
  // Few warps are resident, so the common cases have loops without a branch.
  template <int kCount, int kRowStep>
  KF_INLINE void rewrite(void* first, int stride, const Constants& constants, int row) const {
    auto vector = [&](int n) -> Packed<T, V>& {
      return *reinterpret_cast<Packed<T, V>*>(static_cast<char*>(first) + n * stride);
    };
    auto each = [&](const auto& finish) {
      KF_UNROLL
      for (int n = 0; n < kCount; ++n) {
        const Packed<T, V> stored = vector(n);
        vector(n) = finish(constants.normalized(stored), n);
      }
    };
    const bool is_silu = activation.kind == activation.kSilu;
    if (activation.only_clamps() && !factor) {
      each([&](const auto& z, int) { return rectify(pack<T>(z), activation.rectifier.ceiling); });
    } else if (is_silu && (!factor || pixels.divisor >= kCount * kRowStep)) {
      // Then the rows belong to two samples at most.
      const int next = (pixels.quotient(row) + 1) * pixels.divisor;
      Lanes<float, V> factors[2];
      KF_LANES (i, V) factors[0][i] = factors[1][i] = 1;
      if (factor) factors[0] = excitation(constants, row), factors[1] = excitation(constants, next);
      each([&](auto z, int n) {
        const bool is_later = row + n * kRowStep >= next;
        KF_LANES (i, V) z[i] *= sigmoid(z[i]) * (is_later ? factors[1][i] : factors[0][i]);
        return pack<T>(z);
      });
    } else {
      KF_UNROLL_BY(2)
      for (int n = 0; n < kCount; ++n) {
        const Packed<T, V> stored = vector(n);
        vector(n) = (*this)(constants, stored, row + n * kRowStep);
      }
    }
  }

#ifndef __CUDACC__
  // Returns the activated x, which the CPU emulations multiply.
  std::vector<T> written(Device& device, const T* x, int64_t rows, int pitch) const {
    std::vector<T> out(device.planning() ? 0 : rows * width);
    device.for_each(rows * width / V, [&](int64_t index) {
      const auto [row, column] = divide(index * V, width);
      put(&out[index * V], (*this)(prepare(column), fetch<V>(x + row * pitch + column), row));
    });
    return out;
  }
#endif

  const float *norm, *factor;
  Divisor channels;
  int width, last_row;
  int first_step = 0;  // of a GEMM, from which on it applies
  Divisor pixels;      // of one sample
  QuickActivation<float> activation;
};

// An epilogue of gemm.h, or a problem of wgrad.h, with a prologue for its input.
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
