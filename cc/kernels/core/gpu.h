// Facts about the GPU, and the few runtime calls that a binding needs without CUDA's headers.
#pragma once

#include <functional>
#include <string>

#pragma GCC visibility push(default)
namespace kf {

// What tiles, pipelines and grids are sized for.
struct Limits {
  int shared_bytes;  // of one multiprocessor
  int multiprocessors;
};

struct Gpu {
  std::string name;
  int capability;         // 90 for an H100
  int code_architecture;  // what the code that runs on it was compiled for
  Limits limits;
};

// The calling thread's GPU. Like the others, it throws std::runtime_error if CUDA fails.
const Gpu& current_gpu();

// Makes every GPU of the process keep to a smaller one's limits. A zero leaves that limit alone.
void impose_limits(Limits limits);

// The limits of the calling thread's GPU, or the imposed ones where those are lower.
Limits current_limits();

// How many blocks of a kernel run at once on one multiprocessor, within the current limits. It also
// lets the kernel be launched with that much dynamic shared memory.
int resident_blocks(const void* kernel, int threads, int shared_bytes);

// Launches a kernel on GPU `index`, so that a driver or GPU which this build cannot serve fails
// here.
const Gpu& probe_gpu(int index);

// The mean milliseconds of `repeats` calls of launch(stream) on the GPU that holds `memory`, after
// one to warm up. With no repeats it launches once and waits.
double time_on_gpu(const void* memory, int repeats, const std::function<void(void*)>& launch);

}  // namespace kf
#pragma GCC visibility pop
