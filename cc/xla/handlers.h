// The XLA FFI handler that runs every kernel, and the calling convention of its custom calls.
//
// The arguments are the inputs that are present. The results are the outputs that are present, then
// the workspace. Beside the kernel's own attributes, `kernel` is its name and `present` has a bit
// for each input that is given. JAX, which may lack 64 bits, passes n int64 as (n, 2) uint32.
#pragma once

#include "kernels/core/kernel.h"
#include "xla/ffi/api/c_api.h"

namespace kf {

XLA_FFI_Handler* ffi_handler(Platform platform);

// A kernel's custom-call target.
inline std::string ffi_target(const Kernel& kernel) { return "KerasFused" + kernel.name; }

}  // namespace kf
