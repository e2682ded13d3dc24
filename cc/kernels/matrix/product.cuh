// The kernel of a 1x1 convolution: a pipeline's products, then an epilogue on the registers.
#pragma once

#include "kernels/matrix/finisher.cuh"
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
template <class Pipeline, class Epilogue>
constexpr int kBlocksByRegisters = Pipeline::kWidth == 128 || Pipeline::kHeldRegisters > 0 ||
                                           kHeavy<Epilogue> || kReadsMuch<Epilogue>
                                       ? 2
                                       : 3;

// A warpgroup's walk down its tiles, with kRegisters for each thread.
template <int kRegisters, class T, class Pipeline, class Epilogue>
KF_INLINE void multiply_tiles(Pipeline& pipeline, const Product<T>& product,
                              const Epilogue& epilogue, float* partials) {
  constexpr int kWidth = Pipeline::kWidth;
  constexpr bool kRescales = Epilogue::kRescales && !kHasPrologue<Epilogue>;
  const int left = pipeline.left(), stride = gridDim.y * kTileRows;
  TileFinisher<T, Pipeline, Epilogue, kRegisters> finisher(product, epilogue, left);
  for (int64_t top = blockIdx.y * kTileRows; top < product.factors.rows; top += stride) {
    float acc[2][kWidth / 2] = {};
    // Without this the compiler moves the zeros among the products, which then run one by one.
    if constexpr (kHasPrologue<Epilogue>) Pipeline::settle(acc);
    finisher.start(top);
    for (int step = 0; step < product.steps; ++step) {
      if (kRescales && product.ratio && step == product.factors.first.steps()) {
        Pipeline::settle(acc);
        const float* ratio = product.ratio + left + threadIdx.x % 4 * 2;
        KF_LANES (n, kWidth / 8) {
          const auto pair = load<2>(ratio + 8 * n);
          KF_LANES (i, 8) acc[i / 4][4 * n + i % 4] *= pair[i % 2];
        }
      }
      pipeline.step(acc, epilogue, top, step);
    }
    Pipeline::settle(acc);
    finisher.finish(acc, top);
  }
  if constexpr (Epilogue::kSums > 0) finisher.write_sums(partials);
}

template <class T, class Pipeline, class Epilogue>
__global__ void __launch_bounds__(kMatrixThreads, (kBlocksByRegisters<Pipeline, Epilogue>))
    product_kernel(const __grid_constant__ typename Pipeline::Maps maps, Product<T> product,
                   Epilogue epilogue, float* partials, int slots) {
  if constexpr (kCompiles<Pipeline>) {
    await_previous_kernel();
    Pipeline pipeline(product, maps, slots);
    multiply_tiles<510 / kBlocksByRegisters<Pipeline, Epilogue>>(pipeline, product, epilogue,
                                                                 partials);
  } else {
    __trap();
  }
}

template <class T, class Epilogue, class Pipeline = PairedPipeline<T>>
__global__ void __launch_bounds__(Pipeline::kConsumers + kMatrixThreads, 1)
    paired_kernel(const __grid_constant__ typename Pipeline::Maps maps, Product<T> product,
                  Epilogue epilogue, float* partials) {
  if constexpr (kCompiles<Pipeline>) {
    Pipeline pipeline(product.steps);
    await_previous_kernel();
    if (threadIdx.x < Pipeline::kConsumers) {
      cutlass::arch::warpgroup_reg_alloc<240>();
      multiply_tiles<240>(pipeline, product, epilogue, partials);
    } else {
      cutlass::arch::warpgroup_reg_dealloc<24>();
      if (threadIdx.x == Pipeline::kConsumers) pipeline.produce(product, maps);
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
void launch_paired(Device& device, const Product<T>& product, const Epilogue& epilogue,
                   Partials<float>& partials) {
  using Pipeline = PairedPipeline<T>;
  const int across = ceil_div(product.factors.columns, 128);
  const int filling = std::max(1, current_limits().multiprocessors / across);
  partials.parts =
      std::min<int64_t>({ceil_div(product.factors.rows, kTileRows), filling, partials.parts});
  device.launch(
      paired_kernel<T, Epilogue>, dim3(across, partials.parts),
      Pipeline::kConsumers + kMatrixThreads, Pipeline::kSlots * Pipeline::kSlotBytes + kSharedSlack,
      typename Pipeline::Maps(product, kHasLowPart<Epilogue>), product, epilogue, partials.data);
}

// Blocks that read the same rows are neighbours, so that L2 serves all but the first of them.
template <class Pipeline, class T, class Epilogue>
void launch_product(Device& device, const Product<T>& product, const Epilogue& epilogue,
                    Partials<float>& partials) {
  const int across = ceil_div(product.factors.columns, Pipeline::kWidth);
  const int64_t down = ceil_div(product.factors.rows, kTileRows);
  const auto kernel = product_kernel<T, Pipeline, Epilogue>;
  const Fit fit = fit_ring<Pipeline>(kernel, kBlocksByRegisters<Pipeline, Epilogue>);
  const int room = fit.resident * current_limits().multiprocessors;
  // Where two tiles share a cache line, short-lived blocks stay close enough for L2 to join it.
  const bool ragged = across > 1 && product.factors.columns % 32 != 0;
  const int waves = ragged && down >= 4096 ? 8 : 1;
  partials.parts = std::min<int64_t>({down, std::max(1, room / across) * waves, partials.parts});
  device.launch(kernel, dim3(across, partials.parts), kMatrixThreads, fit.shared_bytes,
                typename Pipeline::Maps(product, kHasLowPart<Epilogue>), product, epilogue,
                partials.data, fit.slots);
}

template <class T, class Epilogue>
Partials<float> multiply_packed(const Call& call, Device& device, const Product<T>& product,
                                const Epilogue& epilogue) {
  const Factors<T>& f = product.factors;
  auto partials = device.take_partials<float>(f.rows, f.columns, Epilogue::kSums);
  if (device.planning() || f.rows == 0) return {partials.data, 0, product.channels.divisor};
  // Narrow tiles keep more blocks resident, which wins until the products outweigh the epilogue.
  const bool deep = f.columns > 64 && product.steps >= (f.columns >= 1024 ? 12 : 16);
  // A product that only writes is faster for writing its rows whole.
  const bool whole = f.columns > 64 && f.columns <= 128 && product.steps == 1;
  // Each tile of a row would repeat a prologue.
  const bool rewrites = kHasPrologue<Epilogue> && f.columns > 64 && f.columns <= 128;
  const bool wide = call.integer("tile") ? call.integer("tile") > 64 : deep || whole || rewrites;
  constexpr int kWidest = kHeavy<Epilogue> ? 64 : 128;
  const Generation generation = generation_for(call);
  // A pair needs a shallow product, and a few turns to fill its ring.
  const bool long_enough =
      f.rows * f.columns >= int64_t{4} * 128 * 128 * current_limits().multiprocessors;
  const bool pairs = f.columns % 128 == 0 && product.steps <= 4 && long_enough && !product.ratio &&
                     !call.integer("tile");
  if (kPairs<T, Epilogue> && pairs && generation == Generation::kHopper) {
    if constexpr (kPairs<T, Epilogue>) launch_paired(device, product, epilogue, partials);
  } else if (generation == Generation::kHopper) {
    wide ? launch_product<HopperPipeline<T, kWidest>>(device, product, epilogue, partials)
         : launch_product<HopperPipeline<T, 64>>(device, product, epilogue, partials);
  } else if (generation == Generation::kAmpere) {
    wide ? launch_product<MmaPipeline<T, kWidest, Ampere>>(device, product, epilogue, partials)
         : launch_product<MmaPipeline<T, 64, Ampere>>(device, product, epilogue, partials);
  } else if constexpr (std::is_same_v<T, Half>) {
    wide ? launch_product<MmaPipeline<T, kWidest, Turing>>(device, product, epilogue, partials)
         : launch_product<MmaPipeline<T, 64, Turing>>(device, product, epilogue, partials);
  }
  return {partials.data, partials.parts * f.together, product.channels.divisor};
}

}  // namespace on_cuda
}  // namespace kf
