#include "kernels/core/gpu.h"

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "kernels/core/cuda.cuh"

namespace kf {
namespace {

__global__ void probe_kernel() {}

std::atomic<Limits> imposed = Limits{};

// Makes a GPU the thread's current one for a while.
class OnGpu {
 public:
  explicit OnGpu(int index) {
    check_cuda(cudaGetDevice(&previous_));
    check_cuda(cudaSetDevice(index));
  }
  ~OnGpu() { cudaSetDevice(previous_); }

 private:
  int previous_;
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaEvent_t> record_event(cudaStream_t stream) {
  cudaEvent_t event;
  check_cuda(cudaEventCreate(&event));
  Owned<cudaEvent_t> owned(event, cudaEventDestroy);
  check_cuda(cudaEventRecord(event, stream));
  return owned;
}

int count_resident_blocks(const void* kernel, int threads, int shared_bytes, int index) {
  int most, reserved, blocks;
  cudaFuncAttributes code;
  check_cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
  check_cuda(cudaDeviceGetAttribute(&reserved, cudaDevAttrReservedSharedMemoryPerBlock, index));
  check_cuda(cudaFuncGetAttributes(&code, kernel));
  const int fixed = code.sharedSizeBytes;
  if (fixed + shared_bytes > most) return 0;
  if (shared_bytes > 0) {
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most - fixed));
  }
  // The carveout keeps the hardware, too, from running more blocks than an imposed limit holds.
  const int own = current_gpu().limits.shared_bytes, limit = current_limits().shared_bytes;
  const int carveout = limit < own ? 100 * limit / own : cudaSharedmemCarveoutDefault;
  if (shared_bytes > 0) {
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout));
  }
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return std::min(blocks, limit / std::max(fixed + shared_bytes + reserved, 1));
}

}  // namespace

const Gpu& current_gpu() {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  int index;
  check_cuda(cudaGetDevice(&index));
  std::lock_guard lock(mutex);
  if (!known.count(index)) {
    cudaDeviceProp device;
    cudaFuncAttributes code;
    check_cuda(cudaGetDeviceProperties(&device, index));
    check_cuda(cudaFuncGetAttributes(&code, probe_kernel));
    known[index] = {device.name, device.major * 10 + device.minor, code.ptxVersion,
                    Limits{int(device.sharedMemPerMultiprocessor), device.multiProcessorCount}};
  }
  return known[index];
}

void impose_limits(Limits limits) { imposed = limits; }

Limits current_limits() {
  const Limits own = current_gpu().limits, other = imposed;
  auto lower = [](int own, int other) { return other > 0 ? std::min(own, other) : own; };
  return {lower(own.shared_bytes, other.shared_bytes),
          lower(own.multiprocessors, other.multiprocessors)};
}

int resident_blocks(const void* kernel, int threads, int shared_bytes) {
  static std::mutex mutex;
  static std::map<std::tuple<const void*, int, int, int>, int> known;
  static int known_limit;
  int index;
  check_cuda(cudaGetDevice(&index));
  std::lock_guard lock(mutex);
  if (const int limit = imposed.load().shared_bytes; limit != known_limit) {
    known.clear();
    known_limit = limit;
  }
  const auto key = std::make_tuple(kernel, threads, shared_bytes, index);
  if (!known.count(key)) {
    const int blocks = count_resident_blocks(kernel, threads, shared_bytes, index);
    known[key] = blocks;
  }
  return known[key];
}

const Gpu& probe_gpu(int index) {
  OnGpu on_gpu(index);
  probe_kernel<<<1, 1, 0, cudaStreamPerThread>>>();
  check_cuda(cudaGetLastError());
  check_cuda(cudaStreamSynchronize(cudaStreamPerThread));
  return current_gpu();
}

double time_on_gpu(const void* memory, int repeats, const std::function<void(void*)>& launch) {
  // A framework's own number for a device need not be CUDA's.
  cudaPointerAttributes place = {};
  if (memory) check_cuda(cudaPointerGetAttributes(&place, memory));
  OnGpu on_gpu(place.device);
  const cudaStream_t stream = cudaStreamPerThread;
  check_cuda(cudaDeviceSynchronize());  // the operands come from other streams
  launch(stream);
  const auto start = record_event(stream);
  for (int i = 0; i < repeats; ++i) launch(stream);
  const auto stop = record_event(stream);
  check_cuda(cudaEventSynchronize(stop.get()));
  float milliseconds;
  check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
  return repeats ? milliseconds / repeats : 0;
}

}  // namespace kf
