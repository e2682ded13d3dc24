// Facts about the GPU, and the few runtime calls that a binding needs without CUDA's headers.
#pragma once

#include <functional>
#include <string>

#pragma GCC visibility push(default)
namespace kf {

struct Gpu {
  std::string name;
  int capability;         // 90 for an H100
  int code_architecture;  // what the code that runs on it was compiled for
  int multiprocessors;
};

// The calling thread's GPU. Like the others, it throws std::runtime_error if CUDA fails.
const Gpu& current_gpu();

// Launches a kernel on GPU `index`, so that a driver or GPU which this build cannot serve fails
// here.
const Gpu& probe_gpu(int index);

// The mean milliseconds of `repeats` calls of launch(stream) on the GPU that holds `memory`, after
// one to warm up. With no repeats it launches once and waits.
double time_on_gpu(const void* memory, int repeats, const std::function<void(void*)>& launch);

}  // namespace kf
#pragma GCC visibility pop
