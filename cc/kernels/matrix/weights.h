// Turns float32 weights into the one layout that the GEMM kernels read.
#pragma once

#include <optional>

#include "kernels/matrix/prologue.h"

namespace kf {
inline namespace KF_PLATFORM {

// Tensor cores give a thread two neighbouring columns out of every eight. With the weights' columns
// in this order those add up to 16 consecutive bytes of the result, so the epilogue reads and
// writes global memory straight from registers.
template <class T>
KF_INLINE int packed_position(int column) {
  constexpr int V = kLanes<T>;
  const int thread = column / V % 4, lane = column % V;
  return column / (4 * V) * (4 * V) + lane / 2 * 8 + thread * 2 + lane % 2;
}

// One term of a GEMM: (input - center) @ weight, then optionally a norm's coefficients.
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
  // A backward GEMM: weights are [columns][width], and the second is split into a high and a low
  // half, because its term largely cancels the first.
  bool backward;
  // Receives the middle row of a forward GEMM, plus that of any addend.
  T* sample = nullptr;
  const T* addend = nullptr;
  int together = 1;  // how many neighbouring rows have been made one

  // Narrow rows fill little of a tile. Several can be multiplied as one, by weights with zeros
  // between their blocks, if a NaN or an infinity may spread among them.
  Factors widened(int count) const {
    Factors wide = *this;
    wide.rows /= count, wide.columns *= count, wide.together = count;
    for (Factor<T>* f : {&wide.first, &wide.second}) f->width *= count, f->pitch *= count;
    return wide;
  }

  int steps() const { return first.steps() + second.steps() * (1 + backward); }
};

// result = (first @ weights * ratio + second @ weights) * scale + bias, column by column.
template <class T>
struct GemmProblem {
  struct Place {
    int row, channel;
  };

  // Which of the rows that were made one a column belongs to, and where in that.
  KF_INLINE Place place(int column) const {
    const int row = channels.quotient(column);
    return {row, column - row * channels.divisor};
  }

  Factors<T> factors;  // as widened
  Divisor channels;    // the columns before that
  int steps, padded_columns;
  T* weights;  // [packed_position(column)][steps * kStep], padded with zeros
  float *ratio, *scale, *bias;
};

template <class T>
struct PackColumn {
  Factors<T> f;
  GemmProblem<T> problem;
  std::optional<Prologue<T>> prologue;  // for the sample

  static constexpr int V = kLanes<T>;

  // The weights that multiply inputs k to k + V, or zeros in the padding.
  KF_INLINE Lanes<float, V> weights(const Factor<T>& factor, int column, int k) const {
    if (!inside(k, factor.width)) return {};
    if (f.backward) return load<V>(factor.weight + column * factor.width + k);
    Lanes<float, V> found;
    KF_LANES (i, V) found[i] = factor.weight[(k + i) * f.columns + column];
    return found;
  }

  // The power of two that brings a column into the upper range of float16.
  KF_INLINE float headroom(const Team& team, int column) const {
    if (!std::is_same_v<T, Half>) return 1;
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

  // Some inputs of the row that is multiplied here: the middle one for a sample, or else the
  // centre.
  KF_INLINE Lanes<float, V> row(const Factor<T>& factor, int k) const {
    if (!inside(k, factor.width) || (f.sample ? f.rows == 0 : !factor.center)) return {};
    if (!f.sample) return load<V>(factor.center + k);
    const auto stored = fetch<V>(factor.input + f.rows / 2 * factor.pitch + k);
    return unpack(prologue ? (*prologue)(prologue->prepare(k), stored, f.rows / 2) : stored);
  }

  // Packs one factor's weights, and returns the row's product with them. That comes from the
  // weights as rounded: from the exact ones, a centre's error would add up over all the rows.
  KF_INLINE float pack(const Team& team, const Factor<T>& factor, bool split,
                       typename GemmProblem<T>::Place place, float lift, T* packed) const {
    const int padded = ceil_div(factor.width * problem.factors.together, kStep<T>) * kStep<T>;
    float dot = 0;
    KF_UNROLL_BY(2)
    for (int k = team.rank * V; k < padded; k += team.size * V) {
      const int own = place.row < problem.factors.together ? k - place.row * factor.width : -1;
      const auto exact = weights(factor, place.channel, own), inputs = row(factor, own);
      Lanes<float, V> high, low;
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
    return factor.width && (f.sample || factor.center) ? team.sum(dot) : 0;
  }

  KF_INLINE void operator()(const Team& team, int column) const {
    T* packed = problem.weights + int64_t{packed_position<T>(column)} * problem.steps * kStep<T>;
    const auto place = problem.place(column);
    const float lift = headroom(team, place.channel);
    const float dots[] = {pack(team, f.first, false, place, lift, packed),
                          pack(team, f.second, f.backward, place, lift,
                               packed + problem.factors.first.steps() * kStep<T>)};
    if (team.rank != 0) return;
    const auto first = Affine<float, 1>::of(f.first.norm, f.columns, place.channel);
    const auto second = Affine<float, 1>::of(f.second.norm, f.columns, place.channel);
    // Two terms with their own scales share one accumulator by rescaling it in between. The floor
    // keeps that ratio finite when the second scale is zero, at an error far below rounding.
    const float floor = fmaxf(fabsf(first.scale[0]) * 0x1p-40f, 0x1p-100f);
    const float last = f.second.width == 0              ? first.scale[0]
                       : fabsf(second.scale[0]) < floor ? floor
                                                        : second.scale[0];
    if (problem.ratio) problem.ratio[packed_position<T>(column)] = first.scale[0] / last;
    problem.scale[column] = last / lift;
    problem.bias[column] = first(0, 0) + second(0, 0) - (f.sample ? 0 : dots[0] + dots[1]);
    if (!f.sample || column >= f.columns) return;
    const float added = f.addend && f.rows ? widen(f.addend[f.rows / 2 * f.columns + column]) : 0;
    f.sample[column] = narrow<T>(first(dots[0], 0) + second(dots[1], 0) + added);
  }
};

// Returns how many rows to multiply as one. An epilogue takes about as long as three steps.
template <class T>
int rows_together(const Call& call, const Factors<T>& f) {
  auto cost = [&](int count) {
    const Factors<T> wide = f.widened(count);
    return ceil_div(wide.columns, 64) * (wide.steps() + 3.0) / count;
  };
  const int64_t pixels = pixels_of(call.inputs[0].shape);
  const bool may = call.integer("mixes") && f.first.pitch == f.first.width;
  int best = 1;
  for (int count : {2, 4}) {
    if (may && pixels % count == 0 && cost(count) < 0.85 * cost(best)) best = count;
  }
  return best;
}

template <class T, class Epilogue>
GemmProblem<T> pack_weights(const Call& call, Device& device, const Factors<T>& factors,
                            const Epilogue& epilogue) {
  expect_aligned(call);
  GemmProblem<T> problem = {factors.widened(rows_together(call, factors)),
                            Divisor(factors.columns)};
  problem.steps = problem.factors.steps();
  const int columns = problem.padded_columns = ceil_div(problem.factors.columns, 128) * 128;
  problem.weights = device.take<T>(int64_t{columns} * problem.steps * kStep<T>);
  problem.scale = device.take<float>(columns);
  problem.bias = device.take<float>(columns);
  if (!factors.backward && factors.second.width > 0) problem.ratio = device.take<float>(columns);
  PackColumn<T> pack = {factors, problem, std::nullopt};
  if constexpr (kHasPrologue<Epilogue>) pack.prologue = epilogue.prologue;
  device.for_columns(columns, pack);
  return problem;
}

}  // namespace KF_PLATFORM
}  // namespace kf
