// Chooses and launches a kernel of wgrad.h.
#pragma once

#include "kernels/matrix/wgrad_mma.cuh"
#include "kernels/matrix/wgrad_wgmma.cuh"

namespace kf {
inline namespace on_cuda {

template <class Problem, class Method>
__global__ void __launch_bounds__(Method::kWarpgroups* kMatrixThreads, 2 / Method::kWarpgroups)
    wgrad_kernel(const __grid_constant__ typename Method::Maps maps, Problem wgrad,
                 WgradParts parts, int stages) {
  if constexpr (kCompiles<Method>) {
    await_previous_kernel();
    Method::run(maps, wgrad, parts, stages);
  } else {
    __trap();
  }
}

template <class Method, class Problem>
void launch_wgrad(Device& device, const Problem& wgrad, const WgradParts& parts,
                  Partials<float>& partials) {
  const int tiles = ceil_div(wgrad.left_width, 128 * Method::kWarpgroups) *
                    ceil_div(wgrad.right_width, Method::kWidth);
  const auto kernel = wgrad_kernel<Problem, Method>;
  // Where memory is the limit, a further block on each multiprocessor only adds partial tiles.
  const bool saturates = Method::kOneBlockSaturates && !kHasPrologue<Problem>;
  const Fit fit = fit_pipeline<Method>(kernel, saturates && tiles > 1 && tiles < 8 ? 1 : 2);
  const int filling = std::max(1, fit.resident * current_limits().multiprocessors / tiles);
  const int down = std::min(partials.parts, filling);
  partials.parts = down * parts.together;
  if (wgrad.rows == 0) return;
  device.launch(kernel, dim3(tiles, down), Method::kWarpgroups * kMatrixThreads, fit.shared_bytes,
                typename Method::Maps(wgrad), wgrad, parts, fit.stages);
}

// Returns how many neighbouring rows fit in one tile, within a sample.
template <class T>
int rows_together(const Call& call, const Wgrad<T>& wgrad) {
  const int64_t pixels = pixels_of(call.shape("x"));
  const int widest = std::max(wgrad.left_width, wgrad.right_width);
  int count = wgrad.right_pitch == wgrad.right_width && widest <= 32 ? kMostTogether : 1;
  while (count > 1 && (count * widest > 128 || pixels % count)) count /= 2;
  return count;
}

template <bool kShifted, class Problem>
Partials<float> sum_wgrad(const Call& call, Device& device, const Problem& narrow) {
  using T = typename Problem::Element;
  const int together = rows_together(call, narrow);
  Problem wgrad = narrow;
  if constexpr (kHasPrologue<Problem>) wgrad.prologue.widen(together);
  wgrad.rows /= together;
  wgrad.left_width *= together, wgrad.right_width *= together, wgrad.right_pitch *= together;
  // A part is worth its partial tile from 256 rows on. All the parts together stay near 20 MB.
  const int most =
      std::min({ceil_div(wgrad.rows, 256), (5 << 20) / wgrad.size() + 1, int64_t{512}});
  Partials<float> partials = {device.take<float>(most * together * narrow.size()), most,
                              narrow.size()};
  if (device.planning()) return partials;
  const WgradParts parts = {partials.data, Divisor(narrow.left_width), Divisor(narrow.right_width),
                            together};
  const bool wide = call.integer("tile")
                        ? call.integer("tile") > 64
                        : wgrad.right_width > (kShifted && together == 1 ? 128 : 64);
  const Generation generation = generation_for(call);
  constexpr bool kPairs = sizeof(T) == 2 && !kShifted;
  // A pair gains where arithmetic is the limit, unless its second warpgroup is often idle.
  const int64_t across = ceil_div(wgrad.left_width, 128);
  const bool pairs = kPairs && wgrad.right_width > 128 && (across % 2 == 0 || across > 8) &&
                     !wgrad.has_sums && wide;
  if (pairs && generation == Generation::kHopper) {
    if constexpr (kPairs)
      launch_wgrad<HopperWgrad<T, 128, false, 2>>(device, wgrad, parts, partials);
  } else if (generation == Generation::kHopper) {
    wide ? launch_wgrad<HopperWgrad<T, 128, kShifted>>(device, wgrad, parts, partials)
         : launch_wgrad<HopperWgrad<T, 64, kShifted>>(device, wgrad, parts, partials);
  } else if (generation == Generation::kAmpere) {
    wide ? launch_wgrad<MmaWgrad<T, 128, kShifted, Ampere>>(device, wgrad, parts, partials)
         : launch_wgrad<MmaWgrad<T, 64, kShifted, Ampere>>(device, wgrad, parts, partials);
  } else if constexpr (std::is_same_v<T, Half>) {
    wide ? launch_wgrad<MmaWgrad<T, 128, kShifted, Turing>>(device, wgrad, parts, partials)
         : launch_wgrad<MmaWgrad<T, 64, kShifted, Turing>>(device, wgrad, parts, partials);
  }
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
