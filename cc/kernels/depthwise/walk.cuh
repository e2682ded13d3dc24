// The pipeline in which a block walks down its tile of a packing, a few rows in each step.
//
// A thread copies the same piece of the same column in every row, so the block reads and writes
// runs of whole sectors. A warp then takes its own channels from there, and puts its results back.
#pragma once

#include <optional>

#include "kernels/depthwise/fragments.cuh"
#include "kernels/depthwise/packing.cuh"

namespace kf {
inline namespace on_cuda {

// A stage has kRows rows, whose pieces are swizzled. Each warp also has kOwnRows of its own pieces,
// with zeros between them for the windows at the ends to read, and then kSpareBytes.
template <int kRows, int kStages, int kOwnRows, int kSpareBytes = 0>
class Walk {
  static constexpr int kColumnsBytes = kTileColumns * kPieceBytes, kMargin = 8 * kPieceBytes;
  static constexpr int kAhead = kStages - 1;

 public:
  static constexpr int kOwnRowBytes = kColumnsBytes + kMargin;
  static constexpr int kOwnBytes = kMargin + kOwnRows * kOwnRowBytes + kSpareBytes;
  static constexpr int kWarpBytes = kStages * kRows * kColumnsBytes + kOwnBytes;

  KF_INLINE explicit Walk(const Packing& packing)
      : warps(packing.warps),
        row_bytes(warps * kColumnsBytes),
        column(threadIdx.x / warps),
        piece(piece_of(packing, threadIdx.x % warps)),
        is_idle(piece_of(packing, threadIdx.x / 32) == kNowhere),
        first_channel(is_idle ? 0 : piece_of(packing, threadIdx.x / 32) * kPieceChannels),
        channel(first_channel + threadIdx.x % 4 * 2),
        own_(kStages * kRows * row_bytes + threadIdx.x / 32 * kOwnBytes + kMargin) {
    auto* own = reinterpret_cast<uint4*>(own_row(0) - kMargin);
    for (int i = threadIdx.x % 32; i < kOwnBytes / kPieceBytes; i += 32) own[i] = {};
  }

  // Where the warp's piece of a column is in a stage's row.
  KF_INLINE int place(int at) const { return swizzled(at * warps + threadIdx.x / 32); }
  KF_INLINE char* own_row(int row) const {
    return dynamic_shared_memory() + own_ + row * kOwnRowBytes;
  }
  KF_INLINE char* spare() const { return own_row(kOwnRows); }

  // fill(step, piece) starts this thread's copies to the first row of a stage and those after it.
  template <class Fill>
  KF_INLINE void start(const Fill& fill) const {
    KF_LANES (step, kAhead) {
      fill(step, dynamic_shared_memory() + swizzled(threadIdx.x) + step * kRows * row_bytes);
      cute::cp_async_fence();
    }
  }

  // Each step calls advance(step), then drain(step - 1, piece) for the results of that one, and
  // then compute(step, stage).
  template <class Advance, class Fill, class Compute, class Drain>
  KF_INLINE void run(int steps, const Advance& advance, const Fill& fill, const Compute& compute,
                     const Drain& drain) const {
    char* copied = dynamic_shared_memory() + swizzled(threadIdx.x);
    const int stage_bytes = kRows * row_bytes, last = kAhead * stage_bytes;
    int stage = 0, earlier = last;
    KF_UNROLL_BY(1)
    for (int step = 0; step < steps; ++step) {
      advance(step);
      cute::cp_async_wait<kAhead - 1>();
      __syncthreads();
      drain(step - 1, copied + earlier);
      fill(step + kAhead, copied + earlier);
      cute::cp_async_fence();
      compute(step, dynamic_shared_memory() + stage);
      earlier = stage;
      stage = stage == last ? 0 : stage + stage_bytes;
    }
    cute::cp_async_wait<0>();
    __syncthreads();
    drain(steps - 1, copied + earlier);
  }

  const int warps, row_bytes;
  const int column, piece;           // that the thread copies
  const bool is_idle;                // whether the warp's channels are past the last
  const int first_channel, channel;  // of the warp, and of the thread in a fragment

 private:
  KF_INLINE int piece_of(const Packing& packing, int index) const {
    const int found = blockIdx.x * warps + index;
    return found < packing.pieces ? found : kNowhere;
  }
  KF_INLINE int swizzled(int at) const { return (at ^ (at / 8 & (warps - 1))) * kPieceBytes; }

  const int own_;
};

// The offsets of the rows around a step, of which there are kRows in each. Each lane works out one
// of them, every few steps.
template <int kRows, int kStages>
class RowOffsets {
  static constexpr int kPeriod = kRows > 2 ? 4 : 8;
  static_assert((kPeriod + kStages) * kRows <= 32);

 public:
  template <class Offset>
  KF_INLINE void advance(int step, const Offset& offset) {
    if (step % kPeriod) return;
    const int first = (step - 1) * kRows;
    own_ = offset(first + int((threadIdx.x - first) % 32));
  }

  KF_INLINE int at(int step, int row) const { return __shfl_sync(~0u, own_, step * kRows + row); }
  KF_INLINE Lanes<int, kRows> of(int step) const {
    Lanes<int, kRows> rows;
    KF_LANES (r, kRows) rows[r] = at(step, r);
    return rows;
  }

 private:
  int own_;
};

template <class T>
KF_INLINE void read_piece(char* to, const T* tensor, int offset, int size) {
  copy_async(to, tensor + int64_t{offset} * kPieceChannels, offset < size);
}

template <class T>
KF_INLINE void write_piece(const char* from, T* tensor, int offset, int size) {
  const auto piece = fetch<kPieceChannels>(reinterpret_cast<const T*>(from));
  if (offset < size) put(tensor + int64_t{offset} * kPieceChannels, piece);
}

template <class Pass>
__global__ void __maxnreg__(Pass::kRegisters)
    depthwise_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Packing packing,
                     float* partials) {
#if __CUDA_ARCH__ >= 800
  const typename Pass::Pipeline walk(packing);
  await_previous_kernel();
  const int64_t part = blockIdx.z * gridDim.y + blockIdx.y;
  pass.run(walk, packing, partials + part * Pass::kSums * pass.channels);
#else
  __trap();
#endif
}

// Only in a data centre's GPU are the tensor cores and the memory so much faster than the FMAs.
inline bool suits_tensor_cores(const Call& call, const Device& device) {
  const Shape &x = call.shape("x"), out = depthwise_shape(call);
  const int64_t largest = std::max(x.count(), out.count()) / kPieceChannels;
  const bool fits = x.count() > 0 && x[3] % kPieceChannels == 0 && largest < kNowhere;
  if (device.planning() || !fits || !call.aligned()) return false;
  const Gpu& gpu = current_gpu();
  return gpu.code_architecture >= 80 &&
         (gpu.capability == 80 || (gpu.capability >= 90 && gpu.capability < 110));
}

// Runs some passes in the place of a functor's strips, if they can. They take the same workspace,
// since a planning run does not know the GPU.
template <class Functor, class... Passes>
std::optional<Partials<float>> on_tensor_cores(const Call& call, Device& device,
                                               const Functor& functor, const Passes&... passes) {
  using Pass = std::tuple_element_t<0, std::tuple<Passes...>>;
  constexpr int kWarpBytes = Pass::Pipeline::kWarpBytes;
  if (!suits_tensor_cores(call, device)) return std::nullopt;
  auto partials = Workspace(device).take_partials<float>(
      functor.strips.count * pixels_of_a_strip(functor), functor.channels, Pass::kSums);
  auto packing_for = [&](int warps) {
    const int resident =
        std::min({resident_blocks(depthwise_kernel<Passes>, 32 * warps, warps * kWarpBytes)...});
    const int room = std::max(resident, 1) * current_limits().multiprocessors;
    return best_packing(call, Pass::kIsForward, warps, room, resident ? partials.parts : 0);
  };
  // Two warps leave fewer idle, but read runs of only 32 bytes, which must then be whole sectors.
  const Packing wide = packing_for(4), narrow = packing_for(2);
  const double penalty = functor.channels % 16 ? 1.25 : 1.08;
  const Packing& packing = narrow.cost * penalty < wide.cost ? narrow : wide;
  if (packing.cost == INFINITY) return std::nullopt;
  (device.launch(depthwise_kernel<Passes>, packing.grid, 32 * packing.warps,
                 packing.warps * kWarpBytes, passes, packing, partials.data),
   ...);
  partials.parts = packing.parts();
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
