// The activations of a gate or an MLP, as functors of memory_bound/functions.h.
#pragma once

#include "kernels/memory_bound/functions.h"

namespace kf {
inline namespace KF_PLATFORM {

struct QuickSilu {
  template <class A>
  KF_INLINE static A apply(A& z, A, A) {
    const A open = sigmoid(z);
    z *= open;
    return std::fma(z, 1 - open, open);
  }
};

struct Relu {
  template <class A>
  KF_INLINE static A apply(A& z, A, A) {
    const A slope = z > 0;
    z = clamp<A>(z, 0, INFINITY);
    return slope;
  }
};

// Calls body(functor) with the one that the attribute `gate` names, in the order of ir/settings.py.
template <class Body>
void with_gate(const Call& call, const Body& body) {
  const int64_t gate = call.integer("gate");
  require(gate >= 0 && gate < 4, "`gate` cannot be ", gate);
  if (gate < 2) return gate == 0 ? body(QuickSilu{}) : body(Gelu{});
  gate == 2 ? body(GeluByTanh{}) : body(Relu{});
}

}  // namespace KF_PLATFORM
}  // namespace kf
