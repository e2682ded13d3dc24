// Runs an epilogue of from_tensor.h on the values of a 1x1 convolution, as it is computed.
#pragma once

#include "kernels/matrix/prologue.h"
#include "kernels/matrix/weights.h"
#include "kernels/norm/from_tensor.h"

#ifdef __CUDACC__
#include "kernels/matrix/gemm.cuh"
#endif

namespace kf {
inline namespace KF_PLATFORM {

#ifndef __CUDACC__

// The same arithmetic as on a GPU, with no claim to speed: it serves a graph that was traced for a
// GPU and placed on a CPU, and the tests. Its tensors are no workspace, which JAX would give a GPU
// too.
template <class T, bool kSplit>
__attribute__((noinline)) float emulated_element(const GemmProblem<T>& problem, int64_t row,
                                                 int column) {
  const Factors<T>& f = problem.factors;
  const int position = packed_position<T>(column);
  const T* weights = problem.weights + int64_t{position} * problem.steps * kStep<T>;
  auto consume = [&](const Factor<T>& factor, auto rounded) {
    float dot = 0;
    for (int k = 0; k < factor.width; ++k) {
      dot += rounded(widen(factor.input[row * factor.pitch + k])) * widen(weights[k]);
    }
    weights += factor.steps() * kStep<T>;
    return dot;
  };
  float total = consume(f.first, as_multiplied<T, kSplit>);
  total *= problem.ratio ? problem.ratio[position] : 1;
  for (int half = 0; half <= f.backward; ++half) total += consume(f.second, round_operand<T>);
  return std::fma(total, problem.scale[column], problem.bias[column]);
}

template <class T, class Epilogue>
Partials<double> multiply_packed(const Call&, Device& device, GemmProblem<T> problem,
                                 const Epilogue& epilogue) {
  Factors<T>& f = problem.factors;
  std::vector<T> activated;
  if constexpr (kHasPrologue<Epilogue>) {
    Factor<T>& own = f.backward ? f.second : f.first;
    activated = epilogue.prologue.written(device, own.input, f.rows, own.pitch);
    own.input = activated.data(), own.pitch = own.width;
  }
  std::vector<float> values(device.planning() ? 0 : f.rows * f.columns);
  device.for_each(f.rows * f.columns, [&](int64_t at) {
    values[at] =
        emulated_element<T, kHasLowPart<Epilogue>>(problem, at / f.columns, at % f.columns);
  });
  const FromTensor<float, Epilogue> functor = {values.data(), problem.channels.divisor, epilogue};
  return device.for_channels_by<T, kLanes<T>>(f.rows * f.together, functor.pitch, functor);
}

#endif

// Checks `input` @ `weight`, which is [input width, columns] or its transpose, and returns the
// GEMM's shape. A `sliced` width is that of the input's channels that count.
inline Shape gemm_shape(const Call& call, const char* input, const char* weight, bool backward,
                        int64_t sliced = 0) {
  const Shape& found = call.shape(weight);
  require(found.rank() == 2, "`", weight, "` must have rank 2. Received: shape ", found);
  const int64_t pitch = expect_matrix(call, input), width = sliced ? sliced : pitch;
  const int64_t columns = expect_matrix_width(call, weight, found[!backward]);
  call.expect(weight, backward ? Shape{columns, width} : Shape{width, columns});
  return call.shape(input).with_width(columns);
}

template <class T>
Factor<T> factor(const Call& call, const char* input, const char* weight) {
  if (!call.has(weight)) return {};
  const int width = call.shape(input).back();
  return {call.data<T>(input), call.data<float>(weight), width, width};
}

// The term x @ weight, of which x may be a slice.
template <class T>
Factor<T> first_factor(const Call& call) {
  const Slice<T> x(call, "x");
  return {x.data, call.data<float>("weight"), int(width_of_x(call)), x.pitch};
}

// Packs the weights, and runs an epilogue on the GEMM. A prologue is the first term's going
// forward, and the second's going backward.
template <class T, class Epilogue>
auto multiply(const Call& call, Device& device, const Factors<T>& factors, Epilogue epilogue) {
  const GemmProblem<T> problem = pack_weights(call, device, factors, epilogue);
  if constexpr (kHasPrologue<Epilogue>) {
    epilogue.prologue.widen(problem.factors.together);
    epilogue.prologue.first_step = factors.backward ? problem.factors.first.steps() : 0;
  }
  return multiply_packed(call, device, problem, epilogue);
}

template <class T, class Epilogue>
auto multiply_with_any_prologue(const Call& call, Device& device, const Factors<T>& factors,
                                const Epilogue& epilogue) {
  return with_any_prologue<T>(
      call, epilogue, [&](const auto& whole) { return multiply(call, device, factors, whole); });
}

// The operands with which a backward kernel takes its gradient. Alone, `grad` is that gradient.
// With the others it is (grad - center) @ weight.T + (second - center2) @ weight2.T.
struct GradientSource {
  static std::vector<Operand> with(const std::vector<Operand>& rest) {
    return joined({{"grad"},
                   optional("weight", Role::kWide),
                   optional("center", Role::kWide),
                   optional("second"),
                   optional("weight2", Role::kWide),
                   optional("center2", Role::kWide)},
                  rest);
  }

  static Shape shape(const Call& call) {
    require(call.has("second") == call.has("weight2") && call.has("weight") >= call.has("second"),
            "`second` needs `weight` and `weight2`");
    if (!call.has("weight")) return call.shape_with_channels("grad");
    const Shape result = gemm_shape(call, "grad", "weight", true);
    call.expect("center", {call.shape("grad").back()});
    if (call.has("second")) {
      const Shape other = gemm_shape(call, "second", "weight2", true);
      require(other.compatible(result), "The two GEMMs have shapes ", result, " and ", other);
      call.expect("center2", {call.shape("second").back()});
    }
    return result;
  }

  template <class T>
  static Factors<T> factors(const Call& call) {
    Factors<T> factors = {factor<T>(call, "grad", "weight"), factor<T>(call, "second", "weight2"),
                          call.shape("grad").rows(), int(call.shape("weight")[0]), true};
    factors.first.center = call.data<float>("center");
    factors.second.center = call.data<float>("center2");
    return factors;
  }

  // Runs an epilogue on the GEMM. The second term cancels much of the first, so in float32
  // that one keeps its low part.
  template <class T, class Epilogue>
  static auto multiply(const Call& call, Device& device, const Epilogue& epilogue) {
    if constexpr (sizeof(T) == 4) {
      if (call.has("second")) {
        return kf::multiply(call, device, factors<T>(call), WithLowPart<Epilogue>{epilogue});
      }
    }
    return kf::multiply(call, device, factors<T>(call), epilogue);
  }
};

}  // namespace KF_PLATFORM
}  // namespace kf
