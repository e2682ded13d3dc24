// Which instructions a matrix kernel uses on the GPU at hand, and how much of that GPU it takes.
#pragma once

#include "kernels/matrix/operand.h"

namespace kf {
inline namespace on_cuda {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__;
#else
constexpr int kArchitecture = 0;
#endif

// Whether the architecture that is being compiled for has a method's instructions.
template <class Method>
constexpr bool kCompiles =
    kArchitecture >= Method::kFirstArchitecture && kArchitecture <= Method::kLastArchitecture;

// Most matrix kernels are one warpgroup a block. Two or three blocks share a multiprocessor, so
// that one's epilogue overlaps another's products.
constexpr int kMatrixThreads = 128;

enum class Generation { kTuring, kAmpere, kHopper };

// It is chosen at each launch, so two different GPUs in one process each get their own.
inline Generation generation_for(const Call& call) {
  expect_aligned(call);
  const int code = current_gpu().code_architecture;
  if (code < 80 || call.integer("turing")) {
    require(call.dtype() == DType::kFloat16,
            "The matrix kernels of sm_75 take only float16. Received: ", name_of(call.dtype()));
    return Generation::kTuring;
  }
  return call.integer("hopper") && code == 90 ? Generation::kHopper : Generation::kAmpere;
}

// The stages in a block's pipeline, and how many such blocks run on one multiprocessor.
struct Fit {
  int stages, shared_bytes, resident;
};

// A method has kWarpgroups, kFewestStages, kMostStages, kStageBytes and kSpareBytes. A block that
// is alone idles in its epilogue, which costs more than a stage gains. So this gives the deepest
// pipeline that leaves two.
template <class Method, class Function>
Fit fit_pipeline(Function kernel, int most_blocks) {
  for (int stages = Method::kMostStages;; --stages) {
    const int bytes = stages * Method::kStageBytes + Method::kSpareBytes;
    const int resident =
        std::min(most_blocks, resident_blocks(kernel, Method::kWarpgroups * kMatrixThreads, bytes));
    if (resident >= std::min(most_blocks, 2) || stages == Method::kFewestStages) {
      return {stages, bytes, resident};
    }
  }
}

}  // namespace on_cuda
}  // namespace kf
