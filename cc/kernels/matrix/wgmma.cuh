// Hopper's tensor cores, for which four warps act together. mma_sync.cuh describes the interface.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/tensor.hpp>

#include <cute/atom/mma_atom.hpp>

#include "kernels/matrix/mma_sync.cuh"

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"  // which CuTe makes an error
#if __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "Compile for sm_90a, not sm_90"
#endif

namespace kf {
inline namespace on_cuda {

template <class T>
using Element =
    std::conditional_t<std::is_same_v<T, float>, cute::tfloat32_t,
                       std::conditional_t<std::is_same_v<T, Half>, cute::half_t, cute::bfloat16_t>>;

struct Hopper {
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900;
  static constexpr bool kAsynchronous = true;

  template <class T, int kCount>
  using Size = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::Int<2 * kLanes<T>>>;
  template <bool kByDepth>
  static constexpr auto kMajor = kByDepth ? cute::GMMA::Major::MN : cute::GMMA::Major::K;

  template <class T, bool kByDepth, int kCount>
  KF_INLINE static void multiply(int blocks, float (*acc)[kCount], const Fragment* left,
                                 const char* right, int k) {
    using Atom = decltype(cute::GMMA::rs_op_selector<Element<T>, Element<T>, float, Size<T, kCount>,
                                                     kMajor<false>, kMajor<kByDepth>>());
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
    using Atom =
        decltype(cute::GMMA::ss_op_selector<Element<T>, Element<T>, float, Size<T, kCount>>());
    const uint64_t a = uint64_t{pitch} << 32 | left, b = describe(right + k * 32);
    issue<Atom>(acc, std::make_index_sequence<kCount>(), a, b);
  }

  template <class T, bool kByDepth, bool kRightByDepth = kByDepth, int kCount>
  KF_INLINE static void multiply_tiles(float (&acc)[2][kCount], char* left, char* right) {
    using namespace cute;
    auto atom = make_tiled_mma(GMMA::ss_op_selector<Element<T>, Element<T>, float, Size<T, kCount>,
                                                    kMajor<kByDepth>, kMajor<kRightByDepth>>());
    auto slice = atom.get_slice(0);
    auto a = slice.partition_fragment_A(tile<T, 128, kByDepth>(left));
    auto b = slice.partition_fragment_B(tile<T, 2 * kCount, kRightByDepth>(right));
    const auto sums = partition_fragment_C(atom, cute::Shape<_128, Int<2 * kCount>>{}).layout();
    auto result = make_tensor(make_rmem_ptr(&acc[0][0]), sums);
    settle(acc);
    start();
    KF_LANES (k, 4) gemm(atom, a(_, _, k), b(_, _, k), result);
    commit();
  }

  KF_INLINE static void start() { cute::warpgroup_arrive(); }
  KF_INLINE static void commit() { cute::warpgroup_commit_batch(); }
  template <int kRunning>
  KF_INLINE static void await() {
    cute::warpgroup_wait<kRunning>();
  }
  // Keeps the compiler from moving a use of some registers across this point.
  template <class Word, int kBlocks, int kCount>
  KF_INLINE static void settle(Word (&words)[kBlocks][kCount]) {
    KF_LANES (i, kBlocks * kCount) cute::warpgroup_fence_operand(words[i / kCount][i % kCount]);
  }
  // Lets wgmma read what threads wrote to shared memory.
  KF_INLINE static void see_writes() { cutlass::arch::fence_view_async_shared(); }

  template <int kRegisters, bool kGrows>
  KF_INLINE static void set_registers() {
    if constexpr (kGrows) cutlass::arch::warpgroup_reg_alloc<kRegisters>();
    if constexpr (!kGrows) cutlass::arch::warpgroup_reg_dealloc<kRegisters>();
  }

 private:
  template <class T, int kRows, bool kByDepth>
  KF_INLINE static auto tile(char* data) {
    using namespace cute;
    using Atom = std::conditional_t<kByDepth, GMMA::Layout_MN_SW128_Atom<Element<T>>,
                                    GMMA::Layout_K_SW128_Atom<Element<T>>>;
    using Order = std::conditional_t<kByDepth, Step<_2, _1>, Step<_1, _2>>;
    return make_tensor(make_smem_ptr(reinterpret_cast<Element<T>*>(data)),
                       tile_to_shape(Atom{}, cute::Shape<Int<kRows>, Int<kStep<T>>>{}, Order{}));
  }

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
