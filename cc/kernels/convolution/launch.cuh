// Sizes the kernel of convolve.cuh for a walk and a GPU, and launches it.
#pragma once

#include "kernels/convolution/convolve.cuh"

namespace kf {
inline namespace on_cuda {

constexpr int kStreamStages = 6;  // more weights in flight gain nothing

// The fastest chunks that leave room for two stages of pixels and three of weights. Tiles are cut
// short only if nothing else fits, as for an image much smaller than its window.
template <class T>
ConvolveJob size_job(const Walk& walk, int width, int rows_bytes, bool in_place) {
  const int vectors = walk.widths.vectors<T>(width);
  std::vector<Steps> choices;
  for (int log_planes = 3; log_planes >= 0; --log_planes) {
    const Steps steps(walk, vectors, log_planes);
    if (steps.of_chunk() <= kMostSteps) choices.push_back(steps);
  }
  std::stable_sort(choices.begin(), choices.end(),
                   [](const Steps& a, const Steps& b) { return a.cost() < b.cost(); });
  for (int rows = kTilePositions; rows > 0; rows /= 2) {
    for (const Steps& steps : choices) {
      const int fewest = std::min(steps.of_tile(), 3), stage = width * 128;
      const int fixed = kWarps * rows_bytes + 2 * ConvolveJob::kPositionBytes +
                        sizeof(ConvolveBarriers) + fewest * stage;
      const int room = Staging::room(shared_room() - fixed, 2, steps.log_planes);
      const auto tiling = Tiling::best(walk, rows, room, in_place);
      if (!tiling) continue;
      ConvolveJob job = {{*tiling, walk.widths, steps.log_planes}, steps, 2, 0};
      auto spare = [&] { return shared_room() - job.lay_out(width, rows_bytes); };
      const bool all_fit = steps.of_tile() <= std::min(spare() / stage, kLongestPipeline);
      job.weight_stages = all_fit ? steps.of_tile() : std::min(spare() / stage, kStreamStages);
      job.stages += spare() >= job.stage_bytes && (steps.phases == 1 || steps.chunks > 2);
      job.staged_phases = job.stages % steps.chunks ? steps.phases : job.stages / steps.chunks;
      job.list_pairs(walk);
      return job;
    }
  }
  throw std::runtime_error("CUDA: the GPU's shared memory has no room for this window");
}

// Wide tiles stage each pixel less often, and narrow ones fill the GPU sooner.
inline int choose_width(const Call& call, const Walk& walk, int widest) {
  if (call.integer("tile")) return std::min<int>(call.integer("tile"), widest);
  const Widths& widths = walk.widths;
  if (widths.group_columns <= 32 || widest == 32) return 32;
  auto time = [&](int width) {
    const int across = ceil_div(widths.columns, width);
    const int down = std::max(1, current_limits().multiprocessors / across);
    return ceil_div(walk.positions(), kTilePositions * down) * (width + 24);
  };
  return widest > 64 && widths.group_columns > 64 && time(128) <= time(64) ? 128 : 64;
}

// Room for the packed weights, however they are going to be cut.
template <class T>
int64_t most_packed(const Walk& walk) {
  int64_t most = 0;
  for (int width : {32, 64, 128}) {
    const int vectors = walk.widths.vectors<T>(width);
    for (int log_planes = 0; log_planes <= 3; ++log_planes) {
      const int64_t columns = ceil_div(walk.widths.columns, width) * width;
      most = std::max(most, columns * Steps(walk, vectors, log_planes).of_tile() * kStep<T>);
    }
  }
  return most;
}

template <class T, class Prologue, class Epilogue>
Partials<double> convolve(const Call& call, Device& device, const Walk& walk,
                          const Prologue& prologue, const Epilogue& epilogue) {
  const int columns = walk.widths.columns;
  T* packed = device.take<T>(most_packed<T>(walk));
  const int most = std::clamp(kMostBlocks * 128 / columns, 1, kMostBlocks);
  auto* totals = device.take<double>(most * kWarps * Epilogue::kSums * columns);
  Partials<double> partials = {totals, 0, columns};
  if (device.planning() || walk.positions() == 0) return partials;

  auto launch = [&](auto gpu, auto tile) {
    constexpr int kWidth = decltype(tile)::value;
    using Block = ConvolveBlock<T, decltype(gpu), kWidth, Prologue, Epilogue>;
    ConvolveJob job = size_job<T>(walk, kWidth, sizeof(WarpRows<T, kWidth>), Block::kMayBeInPlace);
    const int bytes = job.lay_out(kWidth, sizeof(WarpRows<T, kWidth>)) + kSharedSlack;
    const PackPiece<T> pack(walk, job.steps, kWidth, call.data<float>("weight"), packed);
    device.for_each(pack.count(), pack);
    const int across = ceil_div(columns, kWidth);
    const int filling = std::max(1, current_limits().multiprocessors / across);
    const int down = std::min({filling, most, job.staging.tiling.tiles});
    partials.parts = down * kWarps;
    job.weights = reinterpret_cast<const char*>(packed), job.partials = totals;
    job.tiles_each = job.staging.tiling.tiles / down;
    job.tiles_over = job.staging.tiling.tiles % down;
    job.has_zero_weights =
        walk.convolution.groups > 1 || walk.convolution.halved_axis >= 0 || job.steps.has_fillers();
    auto members =
        cute::make_tuple(job, prologue, epilogue, Direct<T>(walk, call.data<float>("weight")));
    device.launch(convolution_kernel<Block, decltype(members)>, dim3(across, down), Block::kThreads,
                  bytes, members);
  };
  with_generation</*kHasTuring=*/false>(call, [&](auto gpu) {
    // A third sum needs the registers that a wide tile would take.
    constexpr bool kWidens = decltype(gpu)::kAsynchronous && sizeof(T) == 2 && Epilogue::kSums <= 2;
    int widest = kWidens ? 128 : 64;
    // The warps' rows may take a third of the shared memory.
    while (widest > 32 && 3 * kTilePositions * widest * int{sizeof(T)} > shared_room()) widest /= 2;
    const int width = choose_width(call, walk, widest);
    if constexpr (kWidens) {
      if (width > 64) return launch(gpu, Width<128>{});
    }
    width > 32 ? launch(gpu, Width<64>{}) : launch(gpu, Width<32>{});
  });
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
