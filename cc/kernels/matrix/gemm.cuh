// The kernel of a 1x1 convolution: a mainloop's products, then an epilogue on the registers.
#pragma once

#include "kernels/matrix/epilogue.cuh"
#include "kernels/matrix/paired.cuh"
#include "kernels/norm/measure.h"

namespace kf {
inline namespace on_cuda {

// The heaviest epilogue needs the registers of a wide tile for a narrow one.
template <class Epilogue>
constexpr bool kHeavy = Epilogue::kSums > 2;
// One that reads two tensors may ask for the registers to read both ahead.
template <class Epilogue, class = void>
constexpr bool kReadsMuch = false;
template <class Epilogue>
constexpr bool kReadsMuch<Epilogue, std::enable_if_t<Epilogue::kReadsMuch>> = true;
// How many blocks must be able to share a multiprocessor's registers, of which every GPU has as
// many. Its shared memory may hold fewer.
template <class Mainloop, class Epilogue>
constexpr int kBlocksByRegisters = Mainloop::kWidth == 128 || Mainloop::kHeldRegisters > 0 ||
                                           kHeavy<Epilogue> || kReadsMuch<Epilogue>
                                       ? 2
                                       : 3;

// A warpgroup's walk down its tiles, with kRegisters for each thread.
template <int kRegisters, class T, class Mainloop, class Epilogue>
KF_INLINE void multiply_tiles(Mainloop& mainloop, const GemmProblem<T>& problem,
                              const Epilogue& epilogue, float* partials) {
  constexpr int kWidth = Mainloop::kWidth;
  constexpr bool kRescales = Epilogue::kRescales && !kHasPrologue<Epilogue>;
  const int left = mainloop.left(), stride = gridDim.y * kTileRows;
  TileEpilogue<T, Mainloop, Epilogue, kRegisters> tile_epilogue(problem, epilogue, left);
  for (int64_t top = blockIdx.y * kTileRows; top < problem.factors.rows; top += stride) {
    float acc[2][kWidth / 2] = {};
    // Without this the compiler moves the zeros among the products, which then run one by one.
    if constexpr (kHasPrologue<Epilogue>) Mainloop::settle(acc);
    tile_epilogue.start(top);
    for (int step = 0; step < problem.steps; ++step) {
      if (kRescales && problem.ratio && step == problem.factors.first.steps()) {
        Mainloop::settle(acc);
        const float* ratio = problem.ratio + left + threadIdx.x % 4 * 2;
        KF_LANES (n, kWidth / 8) {
          const auto pair = load<2>(ratio + 8 * n);
          KF_LANES (i, 8) acc[i / 4][4 * n + i % 4] *= pair[i % 2];
        }
      }
      mainloop.step(acc, epilogue, top, step);
    }
    Mainloop::settle(acc);
    tile_epilogue.finish(acc, top);
  }
  if constexpr (Epilogue::kSums > 0) tile_epilogue.write_sums(partials);
}

template <class T, class Mainloop, class Epilogue>
__global__ void __launch_bounds__(kMatrixThreads, (kBlocksByRegisters<Mainloop, Epilogue>))
    gemm_kernel(const __grid_constant__ typename Mainloop::Maps maps, GemmProblem<T> problem,
                Epilogue epilogue, float* partials, int stages) {
  if constexpr (kCompiles<Mainloop>) {
    await_previous_kernel();
    Mainloop mainloop(problem, maps, stages);
    multiply_tiles<510 / kBlocksByRegisters<Mainloop, Epilogue>>(mainloop, problem, epilogue,
                                                                 partials);
  } else {
    __trap();
  }
}

template <class T, class Epilogue, class Mainloop = PairedMainloop<T>>
__global__ void __launch_bounds__(Mainloop::kConsumers + kMatrixThreads, 1)
    paired_kernel(const __grid_constant__ typename Mainloop::Maps maps, GemmProblem<T> problem,
                  Epilogue epilogue, float* partials) {
  if constexpr (kCompiles<Mainloop>) {
    Mainloop mainloop(problem.steps);
    await_previous_kernel();
    if (threadIdx.x < Mainloop::kConsumers) {
      cutlass::arch::warpgroup_reg_alloc<240>();
      multiply_tiles<240>(mainloop, problem, epilogue, partials);
    } else {
      cutlass::arch::warpgroup_reg_dealloc<24>();
      if (threadIdx.x == Mainloop::kConsumers) mainloop.produce(problem, maps);
    }
  } else {
    __trap();
  }
}

// Pairs gain where the epilogue reads a tensor of its own, and whole rows of it.
template <class T, class Epilogue>
constexpr bool kPairs = sizeof(T) == 2 && !std::is_base_of_v<Measure<T>, Epilogue> &&
                        !kHasPrologue<Epilogue> && !kReadsMuch<Epilogue>;

template <class T, class Epilogue>
void launch_paired(Device& device, const GemmProblem<T>& problem, const Epilogue& epilogue,
                   Partials<float>& partials) {
  using Mainloop = PairedMainloop<T>;
  const int across = ceil_div(problem.factors.columns, 128);
  const int filling = std::max(1, current_limits().multiprocessors / across);
  partials.parts =
      std::min<int64_t>({ceil_div(problem.factors.rows, kTileRows), filling, partials.parts});
  device.launch(paired_kernel<T, Epilogue>, dim3(across, partials.parts),
                Mainloop::kConsumers + kMatrixThreads,
                Mainloop::kStages * Mainloop::kStageBytes + kSharedSlack,
                typename Mainloop::Maps(problem, kHasLowPart<Epilogue>), problem, epilogue,
                partials.data);
}

// Blocks that read the same rows are neighbours, so that L2 serves all but the first of them.
template <class Mainloop, class T, class Epilogue>
void launch_gemm(Device& device, const GemmProblem<T>& problem, const Epilogue& epilogue,
                 Partials<float>& partials) {
  const int across = ceil_div(problem.factors.columns, Mainloop::kWidth);
  const int64_t down = ceil_div(problem.factors.rows, kTileRows);
  const auto kernel = gemm_kernel<T, Mainloop, Epilogue>;
  const Fit fit = fit_pipeline<Mainloop>(kernel, kBlocksByRegisters<Mainloop, Epilogue>);
  const int room = fit.resident * current_limits().multiprocessors;
  // Where two tiles share a cache line, short-lived blocks stay close enough for L2 to join it.
  const bool ragged = across > 1 && problem.factors.columns % 32 != 0;
  const int waves = ragged && down >= 4096 ? 8 : 1;
  partials.parts = std::min<int64_t>({down, std::max(1, room / across) * waves, partials.parts});
  device.launch(kernel, dim3(across, partials.parts), kMatrixThreads, fit.shared_bytes,
                typename Mainloop::Maps(problem, kHasLowPart<Epilogue>), problem, epilogue,
                partials.data, fit.stages);
}

template <class T, class Epilogue>
Partials<float> multiply_packed(const Call& call, Device& device, const GemmProblem<T>& problem,
                                const Epilogue& epilogue) {
  const Factors<T>& f = problem.factors;
  auto partials = device.take_partials<float>(f.rows, f.columns, Epilogue::kSums);
  if (device.planning() || f.rows == 0) return {partials.data, 0, problem.channels.divisor};
  // Narrow tiles keep more blocks resident, which wins until the products outweigh the epilogue.
  // They also fill the GPU sooner.
  constexpr bool kOnlyWrites = std::is_base_of_v<Measure<T>, Epilogue>;
  const int64_t tiles = ceil_div(f.rows, kTileRows) * ceil_div(f.columns, 128);
  const int fewest = kOnlyWrites && f.columns % 128 == 0 ? 4 : f.columns >= 1024 ? 12 : 16;
  const bool deep =
      f.columns > 64 && problem.steps >= fewest && tiles >= 3 * current_limits().multiprocessors;
  // A GEMM that only writes is faster for writing its rows whole.
  const bool whole = f.columns > 64 && f.columns <= 128 && problem.steps == 1;
  // Each tile of a row repeats a prologue, and reads again from L2 the sectors that two rows share.
  const bool is_ragged = f.first.pitch * sizeof(T) % 32 != 0 && problem.steps >= 4;
  const bool rereads = f.columns > 64 && (kHasPrologue<Epilogue> || is_ragged);
  const bool wide = call.integer("tile") ? call.integer("tile") > 64 : deep || whole || rereads;
  constexpr int kWidest = kHeavy<Epilogue> ? 64 : 128;
  const Generation generation = generation_for(call);
  // A pair needs a shallow GEMM, and a few turns to fill its pipeline.
  const bool long_enough =
      f.rows * f.columns >= int64_t{4} * 128 * 128 * current_limits().multiprocessors;
  const bool pairs = f.columns % 128 == 0 && problem.steps <= 4 && long_enough && !problem.ratio &&
                     !call.integer("tile");
  if (kPairs<T, Epilogue> && pairs && generation == Generation::kHopper) {
    if constexpr (kPairs<T, Epilogue>) launch_paired(device, problem, epilogue, partials);
  } else if (generation == Generation::kHopper) {
    wide ? launch_gemm<HopperMainloop<T, kWidest>>(device, problem, epilogue, partials)
         : launch_gemm<HopperMainloop<T, 64>>(device, problem, epilogue, partials);
  } else if (generation == Generation::kAmpere) {
    wide ? launch_gemm<MmaMainloop<T, kWidest, Ampere>>(device, problem, epilogue, partials)
         : launch_gemm<MmaMainloop<T, 64, Ampere>>(device, problem, epilogue, partials);
  } else if constexpr (std::is_same_v<T, Half>) {
    wide ? launch_gemm<MmaMainloop<T, kWidest, Turing>>(device, problem, epilogue, partials)
         : launch_gemm<MmaMainloop<T, 64, Turing>>(device, problem, epilogue, partials);
  }
  return {partials.data, partials.parts * f.together, problem.channels.divisor};
}

}  // namespace on_cuda
}  // namespace kf
