// The tensor cores of two generations, behind one interface.
//
// A warp multiplies 16 rows of the left operand at a time, from registers: ldmatrix takes an
// address for each row, which lets a tap be any offset. The right operand is a tile in shared
// memory, with swizzled rows of 128 bytes. Those are its columns, or with kByDepth its depth.
//
// multiply() adds 32 bytes of depth, the k-th of the tile. Its products may still run until a later
// await<kRunning>() leaves no more than that many of the batches that start() and commit() enclose.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>

#include "kernels/matrix/pipeline.cuh"

namespace kf {
inline namespace on_cuda {

using Fragment = uint32_t[4];

// Products from registers are issued in beats, and a beat's registers are loaded one beat early.
constexpr int kBeats = 4;

KF_ANYWHERE int swizzled(int row, int piece) { return row * 128 + (piece ^ (row & 7)) * 16; }

// mma.sync, which has nothing to wait for.
struct WarpCores {
  static constexpr int kFirstArchitecture = 800, kLastArchitecture = 1 << 20;
  static constexpr bool kAsynchronous = false;

  template <class T, bool kByDepth, int kCount>
  KF_INLINE static void multiply(int blocks, float (*acc)[kCount], const Fragment* left,
                                 const char* right, int k) {
    const int lane = threadIdx.x % 32, far = lane / 16, near = lane / 8 % 2;
    KF_LANES (n, kCount / 8) {
      Fragment b;
      if constexpr (kByDepth) {
        const int at = swizzled(8 * near + lane % 8, 2 * n + far);
        load_fragments<cute::SM75_U16x8_LDSM_T>(b, right + 16 * k * 128 + at);
      } else {
        const int at = swizzled(8 * far + lane % 8, 2 * k + near);
        load_fragments<cute::SM75_U32x4_LDSM_N>(b, right + 16 * n * 128 + at);
      }
      KF_LANES (m, blocks) {
        Ampere::mma<T>(&acc[m][8 * n], left[m], b[0], b[1]);
        Ampere::mma<T>(&acc[m][8 * n + 4], left[m], b[2], b[3]);
      }
    }
  }

  KF_INLINE static void start() {}
  KF_INLINE static void commit() {}
  template <int kRunning>
  KF_INLINE static void await() {}
  template <class Accumulators>
  KF_INLINE static void settle(Accumulators&) {}
  KF_INLINE static void see_writes() {}
  template <int kRegisters, bool kGrows>
  KF_INLINE static void set_registers() {}

  // A warp starts to fill a stage with a copy of contiguous memory.
  template <int kBytes>
  KF_INLINE static void fill(const PipelineState&, char* to, const char* from) {
    KF_LANES (i, kBytes / 512) {
      const int at = (32 * i + threadIdx.x % 32) * 16;
      copy_async(to + at, from + at, true);
    }
    cute::cp_async_fence();
  }
  // It then completes every stage that it has started, from `first` up to `end`.
  KF_INLINE static void complete(PipelineState& first, const PipelineState& end) {
    cute::cp_async_wait<0>();
    while (first.stage != end.stage || first.phase != end.phase)
      first.mark_filled(), first.advance();
  }
};

// wgmma, for which four warps act together.
struct WarpgroupCores {
  template <class T, int kCount>
  using Size = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::Int<2 * kLanes<T>>>;
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900;
  static constexpr bool kAsynchronous = true;

  template <class T, bool kByDepth, int kCount>
  KF_INLINE static void multiply(int blocks, float (*acc)[kCount], const Fragment* left,
                                 const char* right, int k) {
    using cute::SM90::GMMA::Major;
    using Atom =
        decltype(cute::SM90::GMMA::rs_op_selector<Element<T>, Element<T>, float, Size<T, kCount>,
                                                  Major::K, kByDepth ? Major::MN : Major::K>());
    const uint64_t descriptor = describe(right + k * (kByDepth ? 16 * 128 : 32));
    KF_LANES (m, blocks) {
      const Fragment& a = left[m];
      issue<Atom>(acc[m], std::make_index_sequence<kCount>(), a[0], a[1], a[2], a[3], descriptor);
    }
  }

  // The same for 64 rows that lie in shared memory as eight runs of eight 16-byte pieces. In such
  // units, `left` has the address of the first, and in its upper half the distance to the second
  // piece of the depth. The runs are `pitch` apart.
  template <class T, int kCount>
  KF_INLINE static void multiply_in_place(float (&acc)[kCount], uint32_t left, uint32_t pitch,
                                          const char* right, int k) {
    using Atom = decltype(cute::SM90::GMMA::ss_op_selector<Element<T>, Element<T>, float,
                                                           Size<T, kCount>>());
    const uint64_t a = uint64_t{pitch} << 32 | left, b = describe(right + k * 32);
    issue<Atom>(acc, std::make_index_sequence<kCount>(), a, b);
  }

  KF_INLINE static void start() { cute::warpgroup_arrive(); }
  KF_INLINE static void commit() { cute::warpgroup_commit_batch(); }
  template <int kRunning>
  KF_INLINE static void await() {
    cute::warpgroup_wait<kRunning>();
  }
  // Keeps the compiler from moving a use of the accumulators across this point.
  template <int kBlocks, int kCount>
  KF_INLINE static void settle(float (&acc)[kBlocks][kCount]) {
    KF_LANES (i, kBlocks * kCount) cute::warpgroup_fence_operand(acc[i / kCount][i % kCount]);
  }
  // Lets wgmma read what threads wrote to shared memory.
  KF_INLINE static void see_writes() { cutlass::arch::fence_view_async_shared(); }

  template <int kRegisters, bool kGrows>
  KF_INLINE static void set_registers() {
    if constexpr (kGrows) {
      cutlass::arch::warpgroup_reg_alloc<kRegisters>();
    } else {
      cutlass::arch::warpgroup_reg_dealloc<kRegisters>();
    }
  }

  template <int kBytes>
  KF_INLINE static void fill(const PipelineState& state, char* to, const char* from) {
    if (!cute::elect_one_sync()) return state.mark_filled();
    uint64_t* filled = &state.barriers[state.stage].filled;
    cutlass::arch::ClusterTransactionBarrier::arrive_and_expect_tx(filled, kBytes);
    cute::SM90_BULK_COPY_G2S::copy(from, filled, to, kBytes);
  }
  // Such a copy marks the stage itself.
  KF_INLINE static void complete(PipelineState&, const PipelineState&) {}

 private:
  // The start in units of 16 bytes, 1024 bytes from eight rows to the next, and the swizzle.
  KF_INLINE static uint64_t describe(const char* right) {
    return uint64_t{64 | 1 << 30} << 32 | cute::cast_smem_ptr_to_uint(right) / 16;
  }

  template <class Atom, size_t... kIndices, class... Operands>
  KF_INLINE static void issue(float* acc, std::index_sequence<kIndices...>, Operands... operands) {
    Atom::fma(operands..., acc[kIndices]...);
  }
};

}  // namespace on_cuda
}  // namespace kf
