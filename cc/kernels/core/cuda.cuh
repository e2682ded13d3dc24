// The loops of device.h on a GPU.
#pragma once

#include <cuda_runtime.h>

#include "kernels/core/compensated.h"
#include "kernels/core/gpu.h"
#include "kernels/core/lanes.h"
#include "kernels/core/workspace.h"

namespace kf {
inline namespace on_cuda {

constexpr int kThreads = 256;
constexpr int kStaticShared = 48 << 10;  // bytes that a kernel may declare on any GPU

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next launch does not report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class... Parameters>
int resident_blocks(void (*kernel)(Parameters...), int threads, int shared_bytes) {
  return kf::resident_blocks(reinterpret_cast<const void*>(kernel), threads, shared_bytes);
}

// Every kernel calls this before it touches global memory. From Hopper on, Device::launch lets a
// kernel start while the one before it drains, which hides the gap between two launches. So no
// kernel may use __ldg or a __restrict pointer: the compiler could move such a load above the wait.
KF_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start before this one ends, once every block has called this or is done.
KF_INLINE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every eighth thread of a block. Eight teams that walk down neighbouring columns of a matrix read
// whole sectors between them.
struct Team {
  static constexpr int kTeams = 8, size = kThreads / kTeams;
  int rank;

  template <class Combine>
  KF_INLINE float reduce(float x, Combine combine) const {
    __shared__ float shared[size][kTeams];
    __syncthreads();
    shared[rank][threadIdx.x % kTeams] = x;
    __syncthreads();
    x = shared[0][threadIdx.x % kTeams];
    KF_LANES (i, size - 1) x = combine(x, shared[i + 1][threadIdx.x % kTeams]);
    return x;
  }
  KF_INLINE float sum(float x) const {
    return reduce(x, [](float a, float b) { return a + b; });
  }
  KF_INLINE float max(float x) const {
    return reduce(x, [](float a, float b) { return fmaxf(a, b); });
  }
};

KF_INLINE int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <class Body>
__global__ void __launch_bounds__(kThreads) each_kernel(int64_t count, Body body) {
  await_previous_kernel();
  if (thread_index() < count) body(thread_index());
}

// Teams past the end repeat the last column, so that every thread meets every barrier.
template <class Body>
__global__ void __launch_bounds__(kThreads) columns_kernel(int count, Body body) {
  await_previous_kernel();
  const int column = blockIdx.x * Team::kTeams + threadIdx.x % Team::kTeams;
  body(Team{static_cast<int>(threadIdx.x / Team::kTeams)}, min(column, count - 1));
}

template <int V, class Body>
__global__ void __launch_bounds__(kThreads)
    vectors_kernel(int64_t rows, int64_t vectors, int64_t first_column, Body body) {
  await_previous_kernel();
  const int64_t i = thread_index();
  if (i >= rows * vectors) return;
  const Division at = rows == 1 ? Division{0, i} : divide(i, vectors);
  body(Width<V>{}, at.quotient, first_column + at.remainder * V);
}

// A functor that is faster with more or fewer than 128 registers a thread says how many smaller
// blocks are to fit.
template <class Functor, class = void>
struct Blocks {
  static constexpr int kSize = kThreads, kResident = 2;
};
template <class Functor>
struct Blocks<Functor, std::void_t<decltype(Functor::kResident)>> {
  static constexpr int kSize = kThreads / 2, kResident = Functor::kResident;
};

// A functor that hints has few rows in flight. Its blocks each take one run of rows, so that they
// also find what belongs to a sample in L1.
template <class Functor, class = void>
constexpr bool kHints = false;
template <class Functor>
constexpr bool kHints<Functor, std::void_t<decltype(&Functor::hint)>> = true;

// A thread keeps its channels, and so its constants and sums, while it strides down the rows.
template <class A, int V, class Functor>
__global__ void __launch_bounds__(Blocks<Functor>::kSize, Blocks<Functor>::kResident)
    channels_kernel(int64_t rows, int channels, Functor functor, A* partials) {
  await_previous_kernel();
  const int channel = (blockIdx.x * blockDim.x + threadIdx.x) * V;
  const int64_t block_rows = blockDim.y * Functor::kRows;
  Lanes<A, V> sums[Functor::kSums + 1] = {};
  if (channel < channels) {
    const auto constants = functor.template prepare<V>(channel);
    const int64_t run =
        kHints<Functor> ? ceil_div(rows, gridDim.y * block_rows) * block_rows : block_rows;
    const int64_t stride = kHints<Functor> ? block_rows : gridDim.y * block_rows;
    if constexpr (kHints<Functor>) rows = min(rows, (blockIdx.y + 1) * run);
    for (int64_t first = blockIdx.y * run + threadIdx.y; first < rows; first += stride) {
      decltype(functor.template read<V>(0, 0)) operands[Functor::kRows];
      KF_LANES (i, Functor::kRows) {
        operands[i] = functor.template read<V>(min(first + i * blockDim.y, rows - 1), channel);
      }
      if constexpr (kHints<Functor>) {
        KF_LANES (i, Functor::kRows) {
          const int64_t later = first + stride + i * blockDim.y;
          if (later < rows) functor.hint(later, channel);
        }
      }
      KF_LANES (i, Functor::kRows) {
        const int64_t row = first + i * blockDim.y;
        if (row < rows) functor.template apply<V>(row, channel, constants, operands[i], sums);
      }
    }
  }
  if constexpr (Functor::kSums > 0) {
    constexpr int kSlots = Blocks<Functor>::kSize * V, kRoom = kStaticShared / (kSlots * sizeof(A));
    constexpr int kAtOnce = Functor::kSums < kRoom ? Functor::kSums : kRoom;
    __shared__ A shared[kAtOnce][kSlots];
    const int width = blockDim.x * V, thread = threadIdx.y * blockDim.x + threadIdx.x;
    KF_LANES (round, (Functor::kSums + kAtOnce - 1) / kAtOnce) {
      const int first = round * kAtOnce, count = min(kAtOnce, Functor::kSums - first);
      if (round > 0) __syncthreads();
      KF_LANES (s, kAtOnce) {
        if (s >= count) continue;
        KF_LANES (i, V) shared[s][thread * V + i] = sums[first + s][i];
      }
      __syncthreads();
      for (int i = thread; i < count * width; i += blockDim.x * blockDim.y) {
        const int s = i / width, column = i % width, at = blockIdx.x * width + column;
        CompensatedSum<A> total = {};
        for (int y = 0; y < blockDim.y; ++y) total += shared[s][y * width + column];
        if (at < channels) {
          partials[(blockIdx.y * Functor::kSums + first + s) * channels + at] = total.value();
        }
      }
    }
  }
}

template <int S, class A, class Body>
__global__ void __launch_bounds__(kThreads) finish_kernel(Partials<A> partials, Body body) {
  await_previous_kernel();
  __shared__ Lanes<CompensatedSum<A>, S> shared[kThreads];
  const int64_t channel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  Lanes<CompensatedSum<A>, S> totals = {};
  if (channel < partials.channels) {
    // A thread has few parts, and so waits for all of a batch at once.
    constexpr int kBatch = 8;
    for (int first = threadIdx.y; first < partials.parts; first += kBatch * blockDim.y) {
      A terms[kBatch][S];
      KF_LANES (i, kBatch * S) {
        const int part = first + i / S * blockDim.y;
        const A* term = partials.data + (part * S + i % S) * partials.channels + channel;
        terms[i / S][i % S] = part < partials.parts ? *term : 0;
      }
      KF_LANES (i, kBatch * S) totals[i % S] += terms[i / S][i % S];
    }
  }
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) shared[thread] = totals;
    __syncthreads();
    if (threadIdx.y < half) {
      KF_LANES (s, S) totals[s] += shared[thread + half * blockDim.x][s];
    }
  }
  if (threadIdx.y > 0 || channel >= partials.channels) return;
  Lanes<double, S> values;
  KF_LANES (s, S) values[s] = totals[s].template value<double>();
  body(channel, values);
}

class Device : public Workspace {
 public:
  static constexpr Platform kPlatform = Platform::kCuda;
  using Workspace::Workspace;

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
              const Arguments&... arguments) {
    launch_in_clusters(1, kernel, grid, block, shared_bytes, arguments...);
  }

  // From Hopper on, so many neighbouring blocks can run together and share their memory.
  template <class... Parameters, class... Arguments>
  void launch_in_clusters(unsigned blocks, void (*kernel)(Parameters...), dim3 grid, dim3 block,
                          size_t shared_bytes, const Arguments&... arguments) {
    if (planning() || grid.x == 0 || grid.y == 0) return;
    if (shared_bytes > 0) {
      const int threads = block.x * block.y;
      if (resident_blocks(kernel, threads, shared_bytes) == 0) {
        throw std::runtime_error("CUDA: the GPU has no room for a block with " +
                                 std::to_string(shared_bytes) + " bytes of shared memory");
      }
    }
    cudaLaunchAttribute wishes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                    {cudaLaunchAttributeClusterDimension}};
    wishes[0].val.programmaticStreamSerializationAllowed = 1;
    wishes[1].val.clusterDim = {blocks, 1, 1};
    cudaLaunchConfig_t config = {grid, block, shared_bytes, cudaStream_t(context_.stream), wishes};
    config.numAttrs = current_gpu().code_architecture >= 90 ? 1 + (blocks > 1) : 0;
    check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  template <class Body>
  void for_each(int64_t count, const Body& body) {
    launch(each_kernel<Body>, ceil_div(count, kThreads), kThreads, 0, count, body);
  }

  template <class Body>
  void for_columns(int count, const Body& body) {
    launch(columns_kernel<Body>, ceil_div(count, Team::kTeams), kThreads, 0, count, body);
  }

  template <class T, class Body>
  void for_vectors(int64_t rows, int64_t width, bool aligned, const Body& body) {
    constexpr int V = kLanes<T>;
    const int64_t vectors = aligned && (rows == 1 || width % V == 0) ? width / V : 0;
    const int64_t rest = width - vectors * V;
    launch(vectors_kernel<V, Body>, ceil_div(rows * vectors, kThreads), kThreads, 0, rows, vectors,
           0, body);
    launch(vectors_kernel<1, Body>, ceil_div(rows * rest, kThreads), kThreads, 0, rows, rest,
           vectors * V, body);
  }

  template <class T, class Functor>
  Partials<Wide<T>> for_channels(int64_t rows, int channels, bool aligned, const Functor& functor) {
    if (aligned && channels % kLanes<T> == 0) {
      return for_channels_by<T, kLanes<T>>(rows, channels, functor);
    }
    if constexpr (sizeof(T) == 2) {
      if (aligned && channels % 2 == 0) return for_channels_by<T, 2>(rows, channels, functor);
    }
    return for_channels_by<T, 1>(rows, channels, functor);
  }

  template <class T, int V, class Functor>
  Partials<Wide<T>> for_channels_by(int64_t rows, int channels, const Functor& functor,
                                    int pixels = 1) {
    auto partials = take_partials<Wide<T>>(rows * pixels, channels, Functor::kSums);
    if (planning() || channels == 0) return partials;
    const auto kernel = channels_kernel<Wide<T>, V, Functor>;
    const int resident = resident_blocks(kernel, Blocks<Functor>::kSize, 0);
    const int across = ceil_div(channels / V, 32), width = ceil_div(channels / V, across);
    const int height = Blocks<Functor>::kSize / width;
    const int64_t filling = std::max(1, resident * current_limits().multiprocessors / across);
    partials.parts =
        std::min({ceil_div(rows, height * Functor::kRows), filling, int64_t{partials.parts}});
    launch(kernel, dim3(across, partials.parts), dim3(width, height), 0, rows, channels, functor,
           partials.data);
    return partials;
  }

  template <int S, class A, class Body>
  void finish(const Partials<A>& partials, const Body& body) {
    // Threads share a channel's parts only as far as it takes to fill the GPU.
    const int most = partials.parts > 512 ? kThreads : 64;
    int height = 1;
    while (height < most && height * 4 < partials.parts && height * partials.channels < 1 << 17)
      height *= 2;
    const int width = kThreads / height;
    launch(finish_kernel<S, A, Body>, ceil_div(partials.channels, width), dim3(width, height), 0,
           partials, body);
  }
};

}  // namespace on_cuda
}  // namespace kf
