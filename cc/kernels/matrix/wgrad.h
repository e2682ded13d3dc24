// right.T @ left, a sum over the rows of two tall matrices: a weight gradient, or a Gram matrix.
#pragma once

#include "kernels/matrix/operand.h"
#include "kernels/matrix/prologue.h"

namespace kf {
inline namespace KF_PLATFORM {

// A GPU may take this many neighbouring rows as one.
constexpr int kMostTogether = 8;

// The result is [right_width + 1][left_width], and its last row holds the column sums of `left`.
// Products and sums are both of the operands as rounded for the tensor cores. A prologue is
// `right`'s, and a low part `left`'s.
template <class T>
struct Wgrad {
  using Element = T;

  const T *left, *right;
  int64_t rows;
  int left_width, right_width, right_pitch;
  // kMostTogether copies of a row to subtract from both, which are then one.
  const T* shift = nullptr;
  bool has_sums = true;  // without which the last row means nothing

  KF_ANYWHERE int64_t size() const { return int64_t{right_width + 1} * left_width; }
};

}  // namespace KF_PLATFORM
}  // namespace kf

#ifdef __CUDACC__
#include "kernels/matrix/wgrad.cuh"
#else

namespace kf {
inline namespace on_cpu {

// As in gemm.h, this is the GPU's arithmetic with no claim to speed.
template <bool kShifted, class Problem>
Partials<double> sum_wgrad(const Call&, Device& device, Problem wgrad) {
  using T = typename Problem::Element;
  std::vector<T> activated;
  if constexpr (kHasPrologue<Problem>) {
    activated = wgrad.prologue.written(device, wgrad.right, wgrad.rows, wgrad.right_pitch);
    wgrad.right = activated.data(), wgrad.right_pitch = wgrad.right_width;
  }
  const Partials<double> partials = {device.take<double>(wgrad.size()), 1, wgrad.size()};
  auto element = [=](const T* matrix, int pitch, int64_t row, int column, auto rounded) {
    const float value = rounded(widen(matrix[row * pitch + column]));
    return kShifted ? round_operand<T>(value - widen(wgrad.shift[column])) : value;
  };
  device.for_each(wgrad.size(), [=](int64_t at) {
    const int i = at % wgrad.left_width, j = at / wgrad.left_width;
    double total = 0;
    for (int64_t row = 0; row < wgrad.rows; ++row) {
      const float right = j < wgrad.right_width
                              ? element(wgrad.right, wgrad.right_pitch, row, j, round_operand<T>)
                              : 1;
      const double left =
          element(wgrad.left, wgrad.left_width, row, i, as_multiplied<T, kHasLowPart<Problem> >);
      total += left * right;
    }
    partials.data[at] = total;
  });
  return partials;
}

}  // namespace on_cpu
}  // namespace kf

#endif
