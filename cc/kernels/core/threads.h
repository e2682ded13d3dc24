#pragma once

#include "kernels/core/kernel.h"

namespace kf {

// Runs task(0) ... task(count - 1) on the caller and the context's threads, and returns when all
// are done.
void run_tasks(const Context& context, int64_t count, const std::function<void(int64_t)>& task);

}  // namespace kf
