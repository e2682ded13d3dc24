#include "kernels/core/gpu.h"

#include <map>
#include <memory>
#include <mutex>

#include "kernels/core/cuda.cuh"

namespace kf {
namespace {

__global__ void probe_kernel() {}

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
                    device.multiProcessorCount};
  }
  return known[index];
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
