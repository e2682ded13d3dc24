// Turns float32 weights into the one layout that the product kernels read.
#pragma once

#include "kernels/matrix/operand.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

// The elements of a row that one step of a product consumes: 128 bytes.
template <class T>
constexpr int kStep = 8 * kLanes<T>;

// Tensor cores give a thread two neighbouring columns out of every eight. With the weights' columns
// in this order those add up to 16 consecutive bytes of the result, so the epilogue reads and
// writes global memory straight from registers.
template <class T>
KF_INLINE int packed_position(int column) {
  constexpr int V = kLanes<T>;
  const int thread = column / V % 4, lane = column % V;
  return column / (4 * V) * (4 * V) + lane / 2 * 8 + thread * 2 + lane % 2;
}

// One term of a product: (input - center) @ weight, then optionally a norm table.
template <class T>
struct Factor {
  const T* input = nullptr;
  const float* weight = nullptr;
  int width = 0, pitch = 0;
  const float *center = nullptr, *norm = nullptr;

  KF_ANYWHERE int steps() const { return ceil_div(width, kStep<T>); }
};

// The sum of one or two terms.
template <class T>
struct Factors {
  Factor<T> first, second;
  int64_t rows;
  int columns;
  // A backward product: weights are [columns][width], and the second is split into a high and a low
  // half, because its term largely cancels the first.
  bool backward;
  T* sample = nullptr;  // receives the middle row of a product with one term
};

// result = (first @ weights * ratio + second @ weights) * scale + bias, column by column.
template <class T>
struct Product {
  Factors<T> factors;
  int steps, padded_columns;
  T* weights;  // [packed_position(column)][steps * kStep], padded with zeros
  float *ratio, *scale, *bias;
};

template <class T>
struct PackColumn {
  Product<T> product;

  static constexpr int V = kLanes<T>;

  // The weights that multiply inputs k to k + V, or zeros in the padding.
  KF_INLINE Lanes<float, V> weights(const Factor<T>& factor, int column, int k) const {
    const Factors<T>& f = product.factors;
    if (column >= f.columns || k >= factor.width) return {};
    if (f.backward) return load<V>(factor.weight + column * factor.width + k);
    Lanes<float, V> found;
    KF_LANES (i, V) found[i] = factor.weight[(k + i) * f.columns + column];
    return found;
  }

  // The power of two that brings a column into the upper range of float16.
  KF_INLINE float headroom(const Team& team, int column) const {
    if (!std::is_same_v<T, Half>) return 1;
    const Factors<T>& f = product.factors;
    float largest = 0x1p-100f;
    KF_UNROLL_BY(2)
    for (int k = team.rank * V; k < f.first.width || k < f.second.width; k += team.size * V) {
      const auto first = weights(f.first, column, k), second = weights(f.second, column, k);
      KF_UNROLL
      for (int i = 0; i < V; ++i)
        largest = fmaxf(largest, fmaxf(fabsf(first[i]), fabsf(second[i])));
    }
    return 0x1p14f / bit_cast<float>(bit_cast<uint32_t>(team.max(largest)) & 0x7f800000);
  }

  // Packs one factor's weights, and returns this member's share of `row` @ weight. That comes from
  // the weights as rounded: from the exact ones, a centre's error would add up over all the rows.
  template <class Row>
  KF_INLINE float pack(const Team& team, const Factor<T>& factor, const Row* row, int column,
                       float lift, bool split, T* packed) const {
    const int padded = factor.steps() * kStep<T>;
    float dot = 0;
    KF_UNROLL_BY(2)
    for (int k = team.rank * V; k < padded; k += team.size * V) {
      const auto exact = weights(factor, column, k);
      Lanes<float, V> inputs = {}, high, low;
      if (row && k < factor.width) inputs = load<V>(row + k);
      KF_UNROLL
      for (int i = 0; i < V; ++i) {
        high[i] = round_operand<T>(exact[i]);
        low[i] = split ? round_operand<T>(exact[i] - high[i]) : 0;
        dot += inputs[i] * (high[i] + low[i]);
        high[i] *= lift, low[i] *= lift;
      }
      store(packed + k, high);
      if (split) store(packed + padded + k, low);
    }
    return dot;
  }

  KF_INLINE void operator()(const Team& team, int column) const {
    const Factors<T>& f = product.factors;
    T* packed = product.weights + int64_t{packed_position<T>(column)} * product.steps * kStep<T>;
    const float lift = headroom(team, column);
    float constant = 0;
    if (f.sample) {
      const T* row = f.rows ? f.first.input + f.rows / 2 * f.first.pitch : nullptr;
      const float dot = team.sum(pack(team, f.first, row, column, lift, false, packed));
      if (team.rank == 0 && column < f.columns) f.sample[column] = narrow<T>(dot);
    } else {
      constant = pack(team, f.first, f.first.center, column, lift, false, packed);
      packed += f.first.steps() * kStep<T>;
      constant += pack(team, f.second, f.second.center, column, lift, f.backward, packed);
      if (f.first.center || f.second.center) constant = team.sum(constant);
    }
    if (team.rank != 0) return;
    const int at = column < f.columns ? column : 0;
    const auto first = Affine<float, 1>::of(f.first.norm, f.columns, at);
    const auto second = Affine<float, 1>::of(f.second.norm, f.columns, at);
    // Two terms with their own scales share one accumulator by rescaling it in between. The floor
    // keeps that ratio finite when the second scale is zero, at an error far below rounding.
    const float floor = fmaxf(fabsf(first.scale[0]) * 0x1p-40f, 0x1p-100f);
    const float last = f.second.width == 0              ? first.scale[0]
                       : fabsf(second.scale[0]) < floor ? floor
                                                        : second.scale[0];
    if (product.ratio) product.ratio[packed_position<T>(column)] = first.scale[0] / last;
    product.scale[column] = last / lift;
    product.bias[column] = first(0, 0) + second(0, 0) - constant;
  }
};

template <class T>
Product<T> pack_weights(const Call& call, Device& device, const Factors<T>& factors) {
  expect_aligned(call);
  Product<T> product = {factors};
  product.steps = factors.first.steps() + factors.second.steps() * (1 + factors.backward);
  const int columns = product.padded_columns = ceil_div(factors.columns, 128) * 128;
  product.weights = device.take<T>(int64_t{columns} * product.steps * kStep<T>);
  product.scale = device.take<float>(columns);
  product.bias = device.take<float>(columns);
  if (!factors.backward && factors.second.width > 0) product.ratio = device.take<float>(columns);
  device.for_columns(columns, PackColumn<T>{product});
  return product;
}

}  // namespace KF_PLATFORM
}  // namespace kf
