// What a kernel source includes: the Device of the platform it is compiled for, and Register.
//
// Both Devices offer the same loops:
//
//   for_each(count, body)            body(i)
//   for_vectors<T>(rows, width, aligned, body)
//                                    body(Width<V>, row, column), for the pointwise ops
//   for_columns(count, body)         body(team, column), where a team shares a column's work
//   for_channels<T>(rows, channels, aligned, functor)
//                                    a functor over a channels-last tensor; gives partial sums
//   for_channels_by<T, V>(rows, channels, functor, pixels)
//                                    the same with V given, and a "row" that may be many pixels
//   finish<S>(partials, body)        body(channel, totals), the parts added in a fixed order
//
// A functor works on V neighbouring channels. It has:
//
//   kSums                            how many sums over the rows it takes for each channel
//   kRows                            how many rows a GPU thread reads before it computes
//   prepare<V>(channel)              returns the constants of these channels
//   read<V>(row, channel)            returns the operands of one row
//   apply<V>(row, channel, constants, operands, sums)
//   hint(row, channel)               optionally asks L2 for what a later read() will want
#pragma once

#ifdef __CUDACC__
#include "kernels/core/cuda.cuh"
#else
#include "kernels/core/cpu.h"
#endif

namespace kf {
inline namespace KF_PLATFORM {

// Adds Op to kernels(). Op has static declare(), infer(call) and run<T>(call, device). Its
// infer() must refuse any dtype of more than kWidest bytes.
template <class Op, int kWidest = 8>
struct Register {
  Register() {
    Kernel declared = Op::declare();
    declared.infer = Op::infer;
    Kernel& kernel = kernels().try_emplace(declared.name, declared).first->second;
    kernel.run[static_cast<int>(Device::kPlatform)] = run;
  }

  static size_t run(const Call& call, const Context& context) {
    Device device(context);
    if (call.dtype() == DType::kFloat16) Op::template run<Half>(call, device);
    if (call.dtype() == DType::kBFloat16) Op::template run<BFloat16>(call, device);
    if constexpr (kWidest >= 4) {
      if (call.dtype() == DType::kFloat32) Op::template run<float>(call, device);
    }
    if constexpr (kWidest >= 8) {
      if (call.dtype() == DType::kFloat64) Op::template run<double>(call, device);
    }
    return device.taken();
  }
};

}  // namespace KF_PLATFORM
}  // namespace kf
