// The operands of the backward pass of depthwise_grad.cc.
#pragma once

#include "kernels/depthwise/depthwise.h"

namespace kf {
inline namespace KF_PLATFORM {

template <class T>
struct DepthwiseGradient : DepthwiseInput<T> {
  using A = Wide<T>;

  explicit DepthwiseGradient(const Call& call)
      : DepthwiseInput<T>(call),
        gradient(call, call.shape("grad")),
        grad(call.data<T>("grad")),
        y(call.data<T>("y")),
        grad_z(call.data<T>("grad_z")),
        factor(call.data<A>("factor")),
        shift(call.data<A>("shift")),
        pixel_share(1.0 / this->h.output / this->w.output),
        later(call, "y_") {}

  // Takes a gradient back through squeeze-and-excite, and the activation before that.
  KF_INLINE static A excited(A g, A excitation, A of_mean, A slope) {
    return slope != 0 ? std::fma(g, excitation, of_mean) * slope : 0;
  }

  NormGradient<A> gradient;
  const T *grad, *y;
  T* grad_z;
  const A *factor, *shift;
  A pixel_share;
  Activation<A> later;
};

}  // namespace KF_PLATFORM
}  // namespace kf
