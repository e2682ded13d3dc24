// Chooses and launches a kernel of wgrad.h.
#pragma once

#include "kernels/matrix/wgrad_loops.cuh"

namespace kf {
inline namespace on_cuda {

template <class Problem, class Source>
__global__ void __launch_bounds__(Source::kHeight, 2 / Source::kWarpgroups)
    wgrad_kernel(const __grid_constant__ typename Source::Operands operands, Problem wgrad,
                 WgradParts parts, int stages) {
  if constexpr (kCompiles<typename Source::Gpu>) {
    using Loop = std::conditional_t<sizeof(*wgrad.left) == 2, NarrowWgradLoop<Source, Problem>,
                                    WideWgradLoop<Source, Problem>>;
    await_previous_kernel();
    const Source source(wgrad, operands);
    WgradPipeline<Source> pipeline(source, stages);
    Loop::run(source, pipeline, wgrad, parts);
  } else {
    __trap();
  }
}

template <class Source, class Problem>
void launch_wgrad(Device& device, const Problem& wgrad, const WgradParts& parts,
                  Partials<float>& partials) {
  const int tiles =
      ceil_div(wgrad.left_width, Source::kHeight) * ceil_div(wgrad.right_width, Source::kWidth);
  const auto kernel = wgrad_kernel<Problem, Source>;
  // Where memory is the limit, a further block on each multiprocessor only adds partial tiles.
  constexpr bool kSaturates = Source::Gpu::kAsynchronous && sizeof(*wgrad.left) == 2 &&
                              !Source::kShifted && !kHasPrologue<Problem>;
  const int blocks = kSaturates && tiles > 1 && tiles < 8 ? 1 : 2;
  const Fit fit = fit_pipeline<WgradPipeline<Source>>(kernel, Source::kHeight, blocks);
  const int filling = std::max(1, fit.resident * current_limits().multiprocessors / tiles);
  const int down = std::min(partials.parts, filling);
  partials.parts = down * parts.together;
  if (wgrad.rows == 0) return;
  device.launch(kernel, dim3(tiles, down), Source::kHeight, fit.shared_bytes,
                typename Source::Operands(wgrad), wgrad, parts, fit.stages);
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
  // A pair gains where arithmetic is the limit, unless its second warpgroup is often idle.
  const int64_t across = ceil_div(wgrad.left_width, 128);
  const bool pairs =
      wgrad.right_width > 128 && (across % 2 == 0 || across > 8) && !wgrad.has_sums && wide;
  with_generation<std::is_same_v<T, Half>>(call, [&](auto gpu) {
    using Gpu = decltype(gpu);
    if constexpr (Gpu::kAsynchronous && sizeof(T) == 2 && !kShifted) {
      if (pairs)
        return launch_wgrad<WgradSource<T, Gpu, 128, false, 2>>(device, wgrad, parts, partials);
    }
    wide ? launch_wgrad<WgradSource<T, Gpu, 128, kShifted>>(device, wgrad, parts, partials)
         : launch_wgrad<WgradSource<T, Gpu, 64, kShifted>>(device, wgrad, parts, partials);
  });
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
