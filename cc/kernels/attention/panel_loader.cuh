// Copies panels between global and shared memory. What lies outside a head arrives as zeros.
//
// A loader has one batch of copies in flight: start(bytes, copies) calls copies(), which uses
// panel() and contiguous(). await() lets the whole block read them.
#pragma once

#include "kernels/attention/panel_cores.cuh"
#include "kernels/attention/problem.h"
#include "kernels/matrix/generation.cuh"
#include "kernels/matrix/tma.cuh"

namespace kf {
inline namespace on_cuda {

template <class T>
struct Source {
  Source(const Heads<const T>& heads, int batch, bool tf32) : heads(heads) {
    if (current_gpu().code_architecture != 90 || batch == 0 || heads.length == 0) return;
    const cuuint64_t row = heads.stride * sizeof(T);
    const cuuint64_t sizes[] = {cuuint64_t(heads.depth), cuuint64_t(heads.count),
                                cuuint64_t(heads.length), cuuint64_t(batch)};
    const cuuint64_t strides[] = {heads.depth * sizeof(T), row, row * heads.length};
    const cuuint32_t box[] = {kPanelColumns<T>, 1, kTile, 1};
    map = encode_tensor_map(heads.data, 4, sizes, strides, box, tf32);
  }

  CUtensorMap map = {};
  Heads<const T> heads;
};

// One tile of one head.
struct Rows {
  int batch, head, tile;
};

class TmaLoader {
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  KF_INLINE explicit TmaLoader(char* barrier) : barrier_(reinterpret_cast<uint64_t*>(barrier)) {
    if (threadIdx.x == 0) {
      Barrier::init(barrier_, 1);
      cutlass::arch::fence_barrier_init();
      Hopper::see_writes();
    }
    __syncthreads();
  }

  template <class Copies>
  KF_INLINE void start(int bytes, const Copies& copies) {
    if (!is_producer()) return;
    Barrier::arrive_and_expect_tx(barrier_, bytes);
    copies();
  }

  template <class T>
  KF_INLINE void panel(char* to, const Source<T>& from, const Rows& rows, int panel) {
    cute::SM90_TMA_LOAD_4D::copy(
        &from.map, barrier_, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), to,
        panel * kPanelColumns<T>, rows.head, rows.tile * kTile, rows.batch);
  }

  KF_INLINE void contiguous(char* to, const void* from, int bytes) {
    cute::SM90_BULK_COPY_G2S::copy(from, barrier_, to, bytes);
  }

  // TMA has rounded to TF32 already.
  template <bool kTf32>
  KF_INLINE void await(char*, int) {
    Barrier::wait(barrier_, phase_);
    phase_ ^= 1;
    __syncthreads();
  }

 private:
  uint64_t* barrier_;
  int phase_ = 0;
};

// cp.async, or on a T4 plain loads, during which other blocks compute.
template <int kBlockThreads>
class ThreadLoader {
 public:
  KF_INLINE explicit ThreadLoader(char*) {}

  template <class Copies>
  KF_INLINE void start(int, const Copies& copies) {
    copies();
    cute::cp_async_fence();
  }

  template <class T>
  KF_INLINE void panel(char* to, const Source<T>& from, const Rows& rows, int panel) {
    const int first = rows.tile * kTile + threadIdx.x / 8;
    const int column = panel * kPanelColumns<T> + threadIdx.x % 8 * kLanes<T>;
    const int count = column < from.heads.depth ? from.heads.length - first : 0;
    const T* source = from.heads.row(rows.batch, rows.head, first) + column;
    KF_LANES (i, kTile / kRowsAtOnce) {
      copy(own_piece(to, i), source + i * kRowsAtOnce * from.heads.stride, i * kRowsAtOnce < count);
    }
  }

  KF_INLINE void contiguous(char* to, const void* from, int bytes) {
    const int at = threadIdx.x * 16;
    if (at < bytes) copy(to + at, static_cast<const char*>(from) + at, true);
  }

  // Each thread rounds its own pieces of some neighbouring panels.
  template <bool kTf32>
  KF_INLINE void await(char* first, int panels) {
    cute::cp_async_wait<0>();
    if constexpr (kTf32) round(first, panels);
    __syncthreads();
  }

  KF_INLINE static void round(char* first, int panels) {
    for (int i = 0; i < panels * kTile / kRowsAtOnce; ++i) {
      uint4& x = *reinterpret_cast<uint4*>(own_piece(first, i));
      x = {round_tf32(x.x), round_tf32(x.y), round_tf32(x.z), round_tf32(x.w)};
    }
  }

 private:
  static constexpr int kRowsAtOnce = kBlockThreads / 8;

  KF_INLINE static char* own_piece(char* panel, int i) {
    return panel + swizzled(threadIdx.x / 8, threadIdx.x % 8) + i * kRowsAtOnce * 128;
  }

  KF_INLINE static void copy(void* to, const void* from, bool exists) {
    if constexpr (kArchitecture >= 800) {
      copy_async(to, from, exists);
    } else {
      *static_cast<uint4*>(to) = exists ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
    }
  }
};

// Writes a warpgroup's sums, each row times its factor. They pass through the panel `scratch`, so
// that each thread stores 16 bytes at once.
template <class T, int kCount>
KF_INLINE void store_panels(const float (&acc)[kCount], const float (&factors)[2], char* scratch,
                            const Heads<T>& to, const Rows& rows, int first_panel) {
  const int thread = threadIdx.x % kTileThreads;
  KF_LANES (panel, kCount / kPanelSums<T>) {
    __syncwarp();
    KF_LANES (pair, kPanelSums<T> / 2) {
      const int i = 2 * pair, byte = column_of(thread, i) * sizeof(T);
      const float *sums = acc + panel * kPanelSums<T> + i, factor = factors[pair % 2];
      char* at = scratch + swizzled(row_of(thread, i), byte / 16) + byte % 16;
      store(reinterpret_cast<T*>(at), Lanes<float, 2>{sums[0] * factor, sums[1] * factor});
    }
    __syncwarp();
    const int column = (first_panel + panel) * kPanelColumns<T> + thread % 8 * kLanes<T>;
    KF_LANES (i, 4) {
      const int row = thread / 32 * 16 + 4 * i + thread % 32 / 8,
                position = rows.tile * kTile + row;
      const auto piece =
          fetch<kLanes<T>>(reinterpret_cast<T*>(scratch + swizzled(row, thread % 8)));
      if (position < to.length && column < to.depth) {
        put(to.row(rows.batch, rows.head, position) + column, piece);
      }
    }
  }
}

}  // namespace on_cuda
}  // namespace kf
