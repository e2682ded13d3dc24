// One bit for each element of a rectifier's output: whether its gradient passes.
#pragma once

#include "kernels/matrix/operand.h"

namespace kf {
inline namespace KF_PLATFORM {

// A byte serves one vector. Eight rows of four vectors, what a warp holds of a GEMM at once,
// make one 32-byte sector.
template <class T>
KF_INLINE int64_t mask_index(int64_t row, int channel, int channels) {
  constexpr unsigned V = kLanes<T>;
  const unsigned vector = channel / V, sectors = (channels + 4 * V - 1) / (4 * V);
  return (row >> 3) * (sectors * 32) + (vector / 4 * 32 + vector % 4 + unsigned(row & 7) * 4);
}

inline Shape mask_shape(const Call& call, const Shape& shape) {
  if (shape.count() == kUnknown) return {kUnknown};
  const int group = call.dtype() == DType::kFloat32 ? 16 : 32;
  return {ceil_div(shape.rows(), 8) * ceil_div(shape.back(), group) * 32};
}

}  // namespace KF_PLATFORM
}  // namespace kf
