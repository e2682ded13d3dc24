// The kernel of a 1x1 convolution: a mainloop's products, then an epilogue on the registers.
#pragma once

#include "kernels/matrix/epilogue.cuh"
#include "kernels/norm/measure.h"

namespace kf {
inline namespace on_cuda {

// How many blocks must be able to share a multiprocessor's registers, of which every GPU has as
// many. Its shared memory may hold fewer.
template <class Mainloop, class Epilogue>
constexpr int blocks_by_registers() {
  if (Mainloop::kWarpgroups > 1) return 1;
  constexpr bool kIsLarge = Mainloop::kWidth == 128 || Mainloop::Pipeline::kHeldRegisters > 0;
  return kIsLarge || Epilogue::kSums > 2 || Epilogue::kReadsMuch ? 2 : 3;
}

// A warpgroup's walk down its tiles, with kRegisters for each thread.
template <int kRegisters, class T, class Mainloop, class Epilogue>
KF_INLINE void walk_down(Mainloop& mainloop, const GemmProblem<T>& problem,
                         const Epilogue& epilogue, float* partials) {
  using Gpu = typename Mainloop::Gpu;
  constexpr int kWidth = Mainloop::kWidth;
  constexpr bool kRescales = Epilogue::kRescales && !kHasPrologue<Epilogue>;
  const int left = mainloop.left(), stride = gridDim.y * kTileRows;
  TileEpilogue<T, Mainloop, Epilogue, kRegisters> tile_epilogue(problem, epilogue, left);
  for (int64_t top = blockIdx.y * kTileRows; top < problem.factors.rows; top += stride) {
    float acc[2][kWidth / 2] = {};
    // Without this the compiler moves the zeros among the products, which then run one by one.
    if constexpr (kHasPrologue<Epilogue>) drain<Gpu>(acc);
    tile_epilogue.start(top);
    for (int step = 0; step < problem.steps; ++step) {
      if (kRescales && problem.ratio && step == problem.factors.first.steps()) {
        drain<Gpu>(acc);
        const float* ratio = problem.ratio + left + threadIdx.x % 4 * 2;
        KF_LANES (n, kWidth / 8) {
          const auto pair = load<2>(ratio + 8 * n);
          KF_LANES (i, 8) acc[i / 4][4 * n + i % 4] *= pair[i % 2];
        }
      }
      mainloop.step(acc, epilogue, top, step);
    }
    drain<Gpu>(acc);
    tile_epilogue.finish(acc, top);
  }
  if constexpr (Epilogue::kSums > 0) tile_epilogue.write_sums(partials);
}

template <class T, class Mainloop, class Epilogue>
__global__ void __launch_bounds__(Mainloop::kThreads, (blocks_by_registers<Mainloop, Epilogue>()))
    gemm_kernel(const __grid_constant__ typename Mainloop::Source::Operands operands,
                GemmProblem<T> problem, Epilogue epilogue, float* partials, int stages) {
  if constexpr (kCompiles<typename Mainloop::Gpu>) {
    await_previous_kernel();
    Mainloop mainloop({problem, operands}, stages);
    if constexpr (Mainloop::kWarpgroups == 1) {
      constexpr int kRegisters = 510 / blocks_by_registers<Mainloop, Epilogue>();
      walk_down<kRegisters>(mainloop, problem, epilogue, partials);
    } else if (threadIdx.x < Mainloop::kConsumers) {
      Hopper::set_registers<240, true>();
      walk_down<240>(mainloop, problem, epilogue, partials);
    } else {
      Hopper::set_registers<24, false>();
      if (threadIdx.x == Mainloop::kConsumers) mainloop.produce();
    }
  } else {
    __trap();
  }
}

// Blocks that read the same rows are neighbours, so that L2 serves all but the first of them.
template <class Mainloop, class T, class Epilogue>
void launch_gemm(Device& device, const GemmProblem<T>& problem, const Epilogue& epilogue,
                 Partials<float>& partials) {
  const int across = ceil_div(problem.factors.columns, Mainloop::kWidth * Mainloop::kWarpgroups);
  const int64_t down = ceil_div(problem.factors.rows, kTileRows);
  const auto kernel = gemm_kernel<T, Mainloop, Epilogue>;
  const Fit fit = fit_pipeline<typename Mainloop::Pipeline>(
      kernel, Mainloop::kThreads, blocks_by_registers<Mainloop, Epilogue>());
  const int room = fit.resident * current_limits().multiprocessors;
  // Where two tiles share a cache line, short-lived blocks stay close enough for L2 to join it.
  const bool ragged = across > 1 && problem.factors.columns % 32 != 0;
  const int waves = ragged && down >= 4096 ? 8 : 1;
  partials.parts = std::min<int64_t>({down, std::max(1, room / across) * waves, partials.parts});
  const typename Mainloop::Source::Operands operands(problem, kHasLowPart<Epilogue>, fit.stages,
                                                     partials.parts);
  device.launch(kernel, dim3(across, partials.parts), Mainloop::kThreads, fit.shared_bytes,
                operands, problem, epilogue, partials.data, fit.stages);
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
  constexpr int kWidest = Epilogue::kSums > 2 ? 64 : 128;  // for which a third sum has no registers
  // A pair gains where the epilogue reads whole rows of a tensor of its own. It needs a shallow
  // GEMM, and a few turns to fill its pipeline.
  constexpr bool kPairs =
      sizeof(T) == 2 && !kOnlyWrites && !kHasPrologue<Epilogue> && !Epilogue::kReadsMuch;
  const bool long_enough =
      f.rows * f.columns >= int64_t{4} * 128 * 128 * current_limits().multiprocessors;
  const bool pairs = f.columns % 128 == 0 && problem.steps <= 4 && long_enough && !problem.ratio &&
                     !call.integer("tile");
  with_generation<std::is_same_v<T, Half>>(call, [&](auto gpu) {
    using Gpu = decltype(gpu);
    if constexpr (kPairs && Gpu::kAsynchronous) {
      if (pairs) return launch_gemm<Mainloop<T, Gpu, 64, 2>>(device, problem, epilogue, partials);
    }
    wide ? launch_gemm<Mainloop<T, Gpu, kWidest>>(device, problem, epilogue, partials)
         : launch_gemm<Mainloop<T, Gpu, 64>>(device, problem, epilogue, partials);
  });
  return {partials.data, partials.parts * f.together, problem.channels.divisor};
}

}  // namespace on_cuda
}  // namespace kf
