// What tensor cores ask of their operands.
#pragma once

#include "kernels/core/slice.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class T>
constexpr bool kHasMatrixKernels = !std::is_same_v<T, double>;

// The elements of a row that one step of a GEMM consumes: 128 bytes.
template <class T>
constexpr int kStep = 8 * kLanes<T>;

// Rounds to the precision that tensor cores multiply T in, TF32 for float32, but keeps float32's
// range. Left to themselves they would truncate, which biases every sum.
template <class T>
KF_INLINE float round_operand(float x) {
  constexpr int kDropped = std::is_same_v<T, BFloat16> ? 16 : 13;
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t rounded = bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  return x != x ? x : bit_cast<float>(rounded >> kDropped << kDropped);
}

// What tensor cores drop of a float32. With a second GEMM of that, an operand keeps about 20
// bits. The folded form needs them of its gradient, most of which batch norm may cancel.
KF_INLINE float dropped_part(float x) {
  return x - bit_cast<float>(bit_cast<uint32_t>(x) & ~0x1fffu);
}

// An epilogue of gemm.h or a problem of wgrad.h, whose gradient operand is split in that way.
template <class Base>
struct WithLowPart : Base {};

template <class Base>
constexpr bool kHasLowPart = false;
template <class Base>
constexpr bool kHasLowPart<WithLowPart<Base>> = true;

#ifndef __CUDACC__
// An operand as the products of either kind see it.
template <class T, bool kSplit>
float as_multiplied(float x) {
  if (!kSplit) return round_operand<T>(x);
  return (x - dropped_part(x)) + round_operand<BFloat16>(dropped_part(x));
}
#endif

// Returns the width of a matrix operand, whose rows are read in 16-byte pieces.
inline int64_t expect_matrix_width(const Call& call, const char* name, int64_t width) {
  const int lanes = call.dtype() == DType::kFloat32 ? 4 : 8;
  require(call.dtype() != DType::kFloat64, "Matrix kernels do not take float64");
  require(width == kUnknown || (width > 0 && width % lanes == 0 && width <= 1 << 15), "`", name,
          "` must be a multiple of ", lanes, " wide, and at most 32768. Received: shape ",
          call.shape(name));
  return width;
}
inline int64_t expect_matrix(const Call& call, const char* name) {
  const Shape& shape = call.shape_with_channels(name);
  require(shape.rows() < INT32_MAX - 1024, "`", name, "` has too many rows: ", shape);
  return expect_matrix_width(call, name, shape.back());
}

// The same for `x`, of which a kernel may read a slice. Returns the width that counts.
inline int64_t expect_matrix_slice(const Call& call) {
  expect_matrix(call, "x");
  require(call.integer("x_start") % 8 == 0,
          "`x_start` must be a multiple of 8. Received: ", call.integer("x_start"));
  return expect_matrix_width(call, "x", width_of_x(call));
}

inline void expect_aligned(const Call& call) {
  require(call.aligned(), "Matrix kernels need operands on 16-byte boundaries");
}

// The attributes of every matrix kernel: whether Hopper's instructions may be used, whether a later
// GPU must use Turing's, and the tile's width, 64 or 128, or 0 to let the kernel choose. With
// `mixes`, a NaN or an infinity may spread to neighbouring rows.
inline std::vector<const char*> with_tiling(std::vector<const char*> attributes) {
  return joined(attributes, {"hopper", "turing", "tile", "mixes"});
}

}  // namespace KF_PLATFORM
}  // namespace kf
