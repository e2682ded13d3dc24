// The kernel of a 1x1 convolution: a pipeline's products, then an epilogue on the registers.
#pragma once

#include "kernels/matrix/pipelines.cuh"

namespace kf {
inline namespace on_cuda {

// Adds up V sums over the eight lanes that hold the same columns. Each exchange halves what a lane
// keeps, and it ends with the total of column lane / 4 * V / 8.
template <int V>
KF_INLINE float sum_over_rows(Lanes<float, V> sums) {
  KF_LANES (round, 3) {
    const int partner = 16 >> round, half = V >> (round + 1);
    const bool upper = threadIdx.x & partner;
    if (half == 0) sums[0] += __shfl_xor_sync(~0u, sums[0], partner);
    KF_LANES (i, half) {
      const float keep = upper ? sums[i + half] : sums[i], give = upper ? sums[i] : sums[i + half];
      sums[i] = keep + __shfl_xor_sync(~0u, give, partner);
    }
  }
  return sums[0];
}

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

// A thread's share of a tile: four rows of one vector, in each group of four vectors.
template <class T, class Pipeline, class Epilogue>
class TileFinisher {
  static constexpr int kWidth = Pipeline::kWidth;
  static constexpr int V = kLanes<T>, kGroups = kWidth / (4 * V), kSums = Epilogue::kSums;
  using Operands = decltype(std::declval<Epilogue>().template read<V>(0, 0));
  // Few warps are resident, so the epilogue's operands must be on their way during the products:
  // into registers where those suffice, and otherwise into L2.
  static constexpr int kRegisters =
      kWidth + Pipeline::kHeldRegisters + kGroups * sizeof(Operands) + 40 + 16 * kSums;
  static constexpr bool kReadsAhead = kRegisters * kBlocksByRegisters<Pipeline, Epilogue> <= 510;

 public:
  KF_INLINE TileFinisher(const Product<T>& product, const Epilogue& epilogue)
      : product_(product), epilogue_(epilogue) {}

  KF_INLINE void start(int top) {
    KF_LANES (r, 4) {
      const int row = top + r / 2 * 64 + threadIdx.x / 32 * 16 + r % 2 * 8 + threadIdx.x % 32 / 4;
      inside_[r] = row < product_.factors.rows;
      rows_[r] = inside_[r] ? row : top;
    }
    if constexpr (kReadsAhead) {
      KF_LANES (group, kGroups) read(group);
    } else {
      KF_LANES (i, (kGroups + 3) / 4) {
        const int group = 4 * i + threadIdx.x % 4, first = blockIdx.x * kWidth + group * 4 * V;
        if (group >= kGroups || first >= product_.factors.columns) continue;
        KF_LANES (r, 4) epilogue_.hint(rows_[r], first);
      }
    }
  }

  KF_INLINE void finish(const float (&acc)[2][kWidth / 2]) {
    KF_LANES (group, kGroups) {
      Lanes<float, V> sums[kSums + 1] = {};
      if constexpr (!kReadsAhead) read(group);
      if (const int at = column(group); at < product_.factors.columns) {
        const auto scale = load<V>(product_.scale + at), bias = load<V>(product_.bias + at);
        const auto constants = epilogue_.template prepare<V>(at);
        KF_LANES (r, 4) {
          Lanes<float, V> values;
          KF_LANES (i, V) {
            const float product = acc[r / 2][group * 2 * V + i / 2 * 4 + r % 2 * 2 + i % 2];
            values[i] = fmaf(product, scale[i], bias[i]);
          }
          if (!inside_[r]) continue;
          epilogue_.template apply<V>(rows_[r], at, constants, operands_[group][r], values, sums);
        }
      }
      KF_LANES (s, kSums) totals_[s][group] += sum_over_rows(sums[s]);
    }
  }

  // Adds the four warps' totals in the pipeline's memory, which is free by now.
  KF_INLINE void write_sums(float* partials) const {
    auto& shared = *reinterpret_cast<float (*)[4][kSums + 1][kWidth]>(dynamic_shared_memory());
    const int lane = threadIdx.x % 32, columns = product_.factors.columns;
    __syncthreads();
    KF_LANES (i, kSums * kGroups) {
      const int s = i / kGroups, group = i % kGroups;
      const int column = (4 * group + lane % 4) * V + lane / 4 * V / 8;
      if (lane / 4 * V % 8 == 0) shared[threadIdx.x / 32][s][column] = totals_[s][group];
    }
    __syncthreads();
    const int i = threadIdx.x, column = blockIdx.x * kWidth + i;
    if (i >= kWidth || column >= columns) return;
    KF_LANES (s, kSums) {
      partials[(blockIdx.y * kSums + s) * columns + column] =
          shared[0][s][i] + shared[1][s][i] + shared[2][s][i] + shared[3][s][i];
    }
  }

 private:
  KF_INLINE static int column(int group) {
    return blockIdx.x * kWidth + (4 * group + threadIdx.x % 4) * V;
  }

  KF_INLINE void read(int group) {
    const int at = min(column(group), product_.factors.columns - V);
    KF_LANES (r, 4) operands_[group][r] = epilogue_.template read<V>(rows_[r], at);
  }

  const Product<T> product_;
  const Epilogue epilogue_;
  int rows_[4];
  bool inside_[4];
  Operands operands_[kGroups][4];
  float totals_[kSums + 1][kGroups] = {};
};

template <class T, class Pipeline, class Epilogue>
__global__ void __launch_bounds__(kMatrixThreads, (kBlocksByRegisters<Pipeline, Epilogue>))
    product_kernel(const __grid_constant__ typename Pipeline::Maps maps, Product<T> product,
                   Epilogue epilogue, float* partials, int slots) {
  if constexpr (!kCompiles<Pipeline>) {
    __trap();
  } else {
    constexpr int kWidth = Pipeline::kWidth;
    await_previous_kernel();
    Pipeline pipeline(product, maps, slots);
    TileFinisher<T, Pipeline, Epilogue> finisher(product, epilogue);
    const int stride = gridDim.y * kTileRows;
    for (int64_t top = blockIdx.y * kTileRows; top < product.factors.rows; top += stride) {
      float acc[2][kWidth / 2] = {};
      finisher.start(top);
      for (int step = 0; step < product.steps; ++step) {
        if (Epilogue::kRescales && product.ratio && step == product.factors.first.steps()) {
          Pipeline::settle(acc);
          const float* ratio = product.ratio + blockIdx.x * kWidth + threadIdx.x % 4 * 2;
          KF_LANES (n, kWidth / 8) {
            const auto pair = load<2>(ratio + 8 * n);
            KF_LANES (i, 8) acc[i / 4][4 * n + i % 4] *= pair[i % 2];
          }
        }
        pipeline.step(acc, epilogue, step);
      }
      Pipeline::settle(acc);
      finisher.finish(acc);
    }
    if constexpr (Epilogue::kSums > 0) finisher.write_sums(partials);
  }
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
  if (down == 0) return;
  device.launch(kernel, dim3(across, partials.parts), kMatrixThreads, fit.shared_bytes,
                typename Pipeline::Maps(product), product, epilogue, partials.data, fit.slots);
}

template <class T, class Epilogue>
Partials<float> multiply(const Call& call, Device& device, const Product<T>& product,
                         const Epilogue& epilogue) {
  const Factors<T>& f = product.factors;
  auto partials = device.take_partials<float>(f.rows, f.columns, Epilogue::kSums);
  if (device.planning()) return partials;
  // Narrow tiles keep more blocks resident, which wins until the products outweigh the epilogue.
  const bool deep = f.columns > 64 && product.steps >= (f.columns >= 1024 ? 12 : 16);
  // A product that only writes is faster for writing its rows whole.
  const bool whole = f.columns > 64 && f.columns <= 128 && product.steps == 1;
  // Each tile of a row would repeat a prologue.
  const bool rewrites = kHasPrologue<Epilogue> && f.columns > 64 && f.columns <= 128;
  const bool wide = call.integer("tile") ? call.integer("tile") > 64 : deep || whole || rewrites;
  constexpr int kWidest = kHeavy<Epilogue> ? 64 : 128;
  const Generation generation = generation_for(call);
  if (generation == Generation::kHopper) {
    wide ? launch_product<HopperPipeline<T, kWidest>>(device, product, epilogue, partials)
         : launch_product<HopperPipeline<T, 64>>(device, product, epilogue, partials);
  } else if (generation == Generation::kAmpere) {
    wide ? launch_product<MmaPipeline<T, kWidest, Ampere>>(device, product, epilogue, partials)
         : launch_product<MmaPipeline<T, 64, Ampere>>(device, product, epilogue, partials);
  } else if constexpr (std::is_same_v<T, Half>) {
    wide ? launch_product<MmaPipeline<T, kWidest, Turing>>(device, product, epilogue, partials)
         : launch_product<MmaPipeline<T, 64, Turing>>(device, product, epilogue, partials);
  }
  return partials;
}

}  // namespace on_cuda
}  // namespace kf
