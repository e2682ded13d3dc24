// What an MLP's two kernels share. `packed` is what goes into its activation: the gates and then
// the values, or with `plain` only gates.
#pragma once

#include "kernels/matrix/dense.h"
#include "kernels/mlp/gates.h"

namespace kf {
inline namespace KF_PLATFORM {

// Checks a matrix that multiplies `input`, and returns the GEMM's width.
inline int64_t expect_dense(const Call& call, const char* input, bool transposed) {
  const Shape& shape = call.shape("matrix");
  require(call.dtype() <= DType::kBFloat16 && shape.rank() == 2,
          "`matrix` must be of 16 bits and rank 2. Received: ", name_of(call.dtype()), " ", shape);
  const int64_t depth = expect_matrix(call, input), width = shape[!transposed];
  require(width == kUnknown || (width > 0 && width % (transposed ? 8 : 16) == 0 && width < 1 << 24),
          "Each half must be a multiple of 8 wide. Received: `matrix` of shape ", shape);
  call.expect("matrix", transposed ? Shape{width, depth} : Shape{depth, width});
  return width;
}

// GELU in half the instructions, by formula 7.1.26 of Abramowitz and Stegun. Its error of 1e-7 is
// absolute, which 16 bits do not show.
struct QuickGelu {
  KF_INLINE static float apply(float& z, float, float) {
    float bell = z * z * -0.721347520f, t = 1 + 0.231641888f * std::abs(z);
#ifdef __CUDACC__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(bell));
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(t));
#else
    bell = exp_of_negative(bell * 0.693147181f), t = 1 / t;
#endif
    const float high = 0.710706871f + t * (-0.726576014f + t * 0.530702715f);
    const float tail = bell * t * (0.127414796f + t * (-0.142248368f + t * high));
    const float below = z < 0 ? tail : 1 - tail, slope = below + z * bell * 0.398942280f;
    z *= below;
    return slope;
  }
};

template <class T, class Function>
using QuickestFor =
    std::conditional_t<sizeof(T) == 2 && std::is_same_v<Function, Gelu>, QuickGelu, Function>;

}  // namespace KF_PLATFORM
}  // namespace kf
