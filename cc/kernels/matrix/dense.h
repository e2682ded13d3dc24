// A GEMM that arithmetic limits, not memory: a Dense layer's, in 16 bits, with an epilogue.
//
// The epilogue works on one vector of a row at a time. It has:
//
//   kForward                  the GEMM is x @ matrix, and the epilogue gets the same columns of
//                             both its halves. Otherwise it is x @ matrix.T
//   kSums                     1 if it takes a sum down each column, whose parts multiply() returns
//   read<V>(row, column)      returns its own operands
//   apply<V>(row, column, operands, products, sums)
#pragma once

#include "kernels/matrix/operand.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class T>
struct Dense {
  const T *x, *matrix;
  int rows, depth, width;  // going forward, the width of one half
};

template <class T, class Epilogue>
using DenseVectors = Lanes<Packed<T, kLanes<T>>, 1 + Epilogue::kForward>;

}  // namespace KF_PLATFORM
}  // namespace kf

#ifdef __CUDACC__
#include "kernels/matrix/dense.cuh"
#else

namespace kf {
inline namespace on_cpu {

// As in gemm.h, this is the GPU's arithmetic with no claim to speed.
template <class T, class Epilogue>
Partials<double> multiply(const Call&, Device& device, const Dense<T>& dense,
                          const Epilogue& epilogue) {
  constexpr int V = kLanes<T>;
  double* totals = device.take<double>(dense.width);
  auto element = [=](int64_t row, int64_t column) {
    float total = 0;
    for (int64_t k = 0; k < dense.depth; ++k) {
      const int64_t at =
          Epilogue::kForward ? k * 2 * dense.width + column : column * dense.depth + k;
      total += widen(dense.x[row * dense.depth + k]) * widen(dense.matrix[at]);
    }
    return narrow<T>(total);
  };
  device.for_tasks(dense.width / V, [=](int64_t vector) {
    const int64_t column = vector * V;
    std::fill_n(totals + column, V, 0.0);
    for (int64_t row = 0; row < dense.rows; ++row) {
      DenseVectors<T, Epilogue> products;
      for (int i = 0; i < (1 + Epilogue::kForward) * V; ++i) {
        products[i / V][i % V] = element(row, i / V * dense.width + column + i % V);
      }
      Lanes<float, V> sums = {};
      epilogue.template apply<V>(row, column, epilogue.template read<V>(row, column), products,
                                 &sums);
      for (int i = 0; i < V; ++i) totals[column + i] += sums[i];
    }
  });
  return {totals, 1, dense.width};
}

}  // namespace on_cpu
}  // namespace kf

#endif
