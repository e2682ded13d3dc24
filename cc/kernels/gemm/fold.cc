// Batch norm of y = x @ W from the moments of x alone, so that the wide y never exists.
// docs/convolution.md derives the formulas. All of this is true float32 arithmetic on the weights
// as the tensor cores will see them.
#include "kernels/matrix/small_product.h"
#include "kernels/matrix/wgrad.h"
#include "kernels/norm/norm.h"

namespace kf {
namespace {

Shape expect_weight(const Call& call) {
  const Shape& shape = call.shape("weight");
  require(shape.rank() == 2, "`weight` must have rank 2. Received: shape ", shape);
  for (int64_t size : shape) expect_matrix_width(call, "weight", size);
  return shape;
}

// Gives `norm`, and for the backward pass the mean of x and `covariance`, that of x with y.
struct FoldStatistics {
  static Kernel declare() {
    return {"FoldStatistics",
            {{"x"}, {"weight", Role::kWide}, {"gamma", Role::kWide}, {"beta", Role::kWide}},
            {{"norm", Role::kWide}, {"mean", Role::kWide}, {"covariance", Role::kWide}},
            with_tiling({"epsilon"})};
  }

  static void infer(Call& call) {
    const Shape shape = expect_weight(call);
    call.expect("weight", {expect_matrix(call, "x"), shape[1]});
    NormWriter<float>::infer(call, shape[1]);
    call.produce("mean", {shape[0]});
    call.produce("covariance", shape);
  }

  // A channel whose mean dwarfs its spread would lose its variance in x.T @ x, so it is shifted by
  // the mean of some rows. The others are not, and stay exact.
  template <class T>
  static const T* choose_shift(Device& device, const T* x, int64_t rows, int width) {
    T* shift = device.take<T>(kMostTogether * width);
    const int samples = std::min<int64_t>(rows, 64);
    // An odd step, so that the samples do not all come from the same pixel of each image.
    const int64_t spacing = (rows < 128 ? 1 : (rows / 64 - 1) | 1) * width;
    auto choose = KF_LAMBDA(const Team& team, int channel) {
      float sum = 0, squares = 0;
      for (int i = team.rank; i < samples; i += team.size) {
        const float value = widen(x[i * spacing + channel]);
        sum += value, squares += value * value;
      }
      const float mean = team.sum(sum) / samples,
                  variance = team.sum(squares) / samples - mean * mean;
      const T chosen = narrow<T>(mean * mean > 4 * variance ? round_operand<T>(mean) : 0);
      for (int i = team.rank; i < kMostTogether; i += team.size)
        shift[i * width + channel] = chosen;
    };
    device.for_columns(width, choose);
    return shift;
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const T* x = call.data<T>("x");
    const float* weight = call.data<float>("weight");
    float *mean = call.data<float>("mean"), *covariance = call.data<float>("covariance");
    const int64_t rows = call.shape("x").rows();
    const int width = call.shape("weight")[0], columns = call.shape("weight")[1];

    const T* shift = choose_shift(device, x, rows, width);
    const Wgrad<T> wgrad = {x, x, rows, width, width, width, shift};
    float* moments = device.take<float>(wgrad.size());
    const double share = 1.0 / std::max<int64_t>(rows, 1);
    auto average = KF_LAMBDA(int64_t at, const Lanes<double, 1>& total) {
      moments[at] = total[0] * share;
      const int64_t channel = at - width * width;
      if (channel >= 0) mean[channel] = total[0] * share + widen(shift[channel]);
    };
    device.finish<1>(sum_wgrad<true>(call, device, wgrad), average);

    // covariance = (moments - drift.T @ drift) @ weight, with both factors laid out for
    // multiply_rows.
    float *centred = device.take<float>(width * width),
          *transposed = device.take<float>(width * columns);
    auto lay_out = KF_LAMBDA(int64_t index) {
      const int at = index, j = at % width, row = at / width - columns;
      const float* drift = moments + width * width;
      if (row < 0) {
        transposed[at] = round_operand<T>(weight[j * columns + row + columns]);
      } else {
        centred[row * width + j] = moments[row * width + j] - drift[row] * drift[j];
      }
    };
    device.for_each(int64_t{width} * (columns + width), lay_out);
    multiply_rows(device, centred, transposed, covariance, width, columns, width);

    const NormWriter<float> write(call);
    auto normalize = KF_LAMBDA(const Team& team, int column) {
      float center = 0, variance = 0;
      KF_UNROLL_BY(8)
      for (int k = team.rank; k < width; k += team.size) {
        const float w = round_operand<T>(weight[k * columns + column]);
        center += mean[k] * w, variance += covariance[k * columns + column] * w;
      }
      center = team.sum(center), variance = team.sum(variance);
      if (team.rank == 0) write(column, center, variance);
    };
    device.for_columns(columns, normalize);
  }
};

// From `wgrad` = x.T @ g and `grad_beta`, the column sums of g, gives the parameter gradients and
// the operands of grad_x = (g - grad_mean) @ scaled.T + (x - mean) @ correction.T. Frozen
// statistics come without `mean` and `covariance`, and leave only g @ scaled.T. Synchronized
// ones come with `shared_gamma`, which takes the place of these rows' own grad_gamma.
struct FoldGrad {
  static Kernel declare() {
    return {"FoldGrad",
            {{"x"},
             {"wgrad", Role::kWide},
             {"grad_beta", Role::kWide},
             {"weight", Role::kWide},
             {"norm", Role::kWide},
             optional("mean", Role::kWide),
             optional("covariance", Role::kWide),
             optional("shared_gamma", Role::kWide)},
            {{"grad_weight", Role::kWide},
             {"grad_gamma", Role::kWide},
             {"scaled", Role::kWide},
             {"grad_mean", Role::kWide},
             {"correction", Role::kWide}},
            {}};
  }

  static void infer(Call& call) {
    const Shape shape = expect_weight(call);
    require(call.has("mean") == call.has("covariance"), "`mean` and `covariance` come together");
    expect_matrix(call, "x");  // which only gives the rows
    call.expect("wgrad", shape);
    call.expect("grad_beta", {shape[1]});
    expect_norm(call, "norm", shape[1]);
    call.expect("mean", {shape[0]});
    call.expect("covariance", shape);
    call.expect("shared_gamma", {shape[1]});
    call.produce("grad_weight", shape);
    call.produce("grad_gamma", {shape[1]});
    call.produce("scaled", shape);
    if (!call.has("mean")) return;
    call.produce("grad_mean", {shape[1]});
    call.produce("correction", {shape[0], shape[0]});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    expect_aligned(call);
    auto data = [&](const char* name) { return call.data<float>(name); };
    const float *wgrad = data("wgrad"), *grad_beta = data("grad_beta"), *weight = data("weight");
    const float *norm = data("norm"), *mean = data("mean"), *covariance = data("covariance");
    float *grad_weight = data("grad_weight"), *grad_gamma = data("grad_gamma");
    float *scaled = data("scaled"), *grad_mean = data("grad_mean");
    const int width = call.shape("weight")[0], columns = call.shape("weight")[1];
    const float share = 1.0 / std::max<int64_t>(call.shape("x").rows(), 1);

    auto sum_gamma = KF_LAMBDA(const Team& team, int column) {
      const float beta = grad_beta[column];
      float sum = 0;
      KF_UNROLL_BY(8)
      for (int k = team.rank; k < width; k += team.size) {
        const float centred = wgrad[k * columns + column] - (mean ? mean[k] * beta : 0);
        sum += centred * round_operand<T>(weight[k * columns + column]);
      }
      const float frozen_mean = norm[kCenter * columns + column] + norm[kDrift * columns + column];
      sum = team.sum(sum) - (mean ? 0 : frozen_mean * beta);
      if (team.rank != 0) return;
      grad_gamma[column] = sum * norm[kInvStd * columns + column];
      if (mean) grad_mean[column] = beta * share;
    };
    device.for_columns(columns, sum_gamma);

    // `pull` is how much of x[j] - mean[j] the statistics take out of each column of g.
    const float* pulling = call.has("shared_gamma") ? data("shared_gamma") : grad_gamma;
    float* pull = device.take<float>(int64_t{width} * columns);
    auto spread = KF_LAMBDA(int64_t index) {
      const int at = index, k = at / columns, column = at % columns;
      const float w = round_operand<T>(weight[at]), scale = norm[kScale * columns + column];
      float gradient = wgrad[at];
      if (mean) {
        const float slope = -norm[kInvStd * columns + column] * pulling[column];
        gradient += covariance[at] * slope - mean[k] * grad_beta[column];
        pull[at] = w * (slope * share);
      }
      grad_weight[at] = gradient * scale;
      scaled[at] = round_operand<T>(w * scale);
    };
    device.for_each(int64_t{width} * columns, spread);
    if (!call.has("mean")) return;

    // Built on `scaled` as rounded, so that the two products cancel wherever exact ones would.
    multiply_rows(device, scaled, pull, data("correction"), width, width, columns);
  }
};

const Register<FoldStatistics, 4> fold_statistics;
const Register<FoldGrad, 4> fold_grad;

}  // namespace
}  // namespace kf
