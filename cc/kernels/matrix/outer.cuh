// Chooses and launches a kernel of outer.h.
#pragma once

#include "kernels/matrix/outer_mma.cuh"
#include "kernels/matrix/outer_wgmma.cuh"

namespace kf {
inline namespace on_cuda {

template <class Problem, class Method>
__global__ void __launch_bounds__(kMatrixThreads, 2)
    outer_kernel(const __grid_constant__ typename Method::Maps maps, Problem outer,
                 OuterParts parts, int slots) {
  if constexpr (kCompiles<Method>) {
    await_previous_kernel();
    Method::run(maps, outer, parts, slots);
  } else {
    __trap();
  }
}

template <class Method, class Problem>
void launch_outer(Device& device, const Problem& outer, const OuterParts& parts,
                  Partials<float>& partials) {
  const int tiles = ceil_div(outer.left_width, 128) * ceil_div(outer.right_width, Method::kWidth);
  const auto kernel = outer_kernel<Problem, Method>;
  // Where memory is the limit, a further block on each multiprocessor only adds partial tiles.
  const bool saturates = Method::kOneBlockSaturates && !kHasPrologue<Problem>;
  const Fit fit = fit_ring<Method>(kernel, saturates && tiles > 1 && tiles < 8 ? 1 : 2);
  const int filling = std::max(1, fit.resident * current_limits().multiprocessors / tiles);
  const int down = std::min(partials.parts, filling);
  partials.parts = down * parts.together;
  if (outer.rows == 0) return;
  device.launch(kernel, dim3(tiles, down), kMatrixThreads, fit.shared_bytes,
                typename Method::Maps(outer), outer, parts, fit.slots);
}

// Returns how many neighbouring rows fit in one tile, within a sample.
template <class T>
int rows_together(const Call& call, const Outer<T>& outer) {
  const int64_t pixels = pixels_of(call.shape("x"));
  const int widest = std::max(outer.left_width, outer.right_width);
  int count = outer.right_pitch == outer.right_width && widest <= 32 ? kMostTogether : 1;
  while (count > 1 && (count * widest > 128 || pixels % count)) count /= 2;
  return count;
}

template <bool kShifted, class Problem>
Partials<float> sum_outer(const Call& call, Device& device, const Problem& narrow) {
  using T = typename Problem::Element;
  const int together = rows_together(call, narrow);
  Problem outer = narrow;
  if constexpr (kHasPrologue<Problem>) outer.prologue.widen(together);
  outer.rows /= together;
  outer.left_width *= together, outer.right_width *= together, outer.right_pitch *= together;
  // A part is worth its partial tile from 256 rows on. All the parts together stay near 20 MB.
  const int most =
      std::min({ceil_div(outer.rows, 256), (5 << 20) / outer.size() + 1, int64_t{512}});
  Partials<float> partials = {device.take<float>(most * together * narrow.size()), most,
                              narrow.size()};
  if (device.planning()) return partials;
  const OuterParts parts = {partials.data, Divisor(narrow.left_width), Divisor(narrow.right_width),
                            together};
  const bool wide = call.integer("tile")
                        ? call.integer("tile") > 64
                        : outer.right_width > (kShifted && together == 1 ? 128 : 64);
  const Generation generation = generation_for(call);
  if (generation == Generation::kHopper) {
    wide ? launch_outer<HopperOuter<T, 128, kShifted>>(device, outer, parts, partials)
         : launch_outer<HopperOuter<T, 64, kShifted>>(device, outer, parts, partials);
  } else if (generation == Generation::kAmpere) {
    wide ? launch_outer<MmaOuter<T, 128, kShifted, Ampere>>(device, outer, parts, partials)
         : launch_outer<MmaOuter<T, 64, kShifted, Ampere>>(device, outer, parts, partials);
  } else if constexpr (std::is_same_v<T, Half>) {
    wide ? launch_outer<MmaOuter<T, 128, kShifted, Turing>>(device, outer, parts, partials)
         : launch_outer<MmaOuter<T, 64, kShifted, Turing>>(device, outer, parts, partials);
  }
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
