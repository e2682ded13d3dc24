// The main loop of a GEMM, once for each generation of GPU.
//
// A block walks down one column of 128 x kWidth tiles. Copies run ahead across tiles, so they stay
// in flight during an epilogue. All generations leave the same accumulators: acc[m][4 * n + 2 * h
// + e] is row 64 * m + 16 * warp + 8 * h + lane / 4, packed column 8 * n + 2 * (lane % 4) + e.
#pragma once

#include "kernels/matrix/cores.cuh"
#include "kernels/matrix/prologue.h"
#include "kernels/matrix/sm90.cuh"
#include "kernels/matrix/weights.h"

namespace kf {
inline namespace on_cuda {

constexpr int kTileRows = 128;

// A stage of shared memory holds one step's inputs, and then its weights. The 16-byte pieces of a
// row are permuted, so that ldmatrix meets no bank conflict.
KF_INLINE char* piece_at(char* tile, int row, int piece) {
  return tile + row * 128 + (piece ^ (row & 7)) * 16;
}

// Applies the epilogue's prologue, if it has one, to this thread's pieces of the inputs.
template <class T, class Epilogue>
KF_INLINE void rewrite_inputs(char* inputs, const Epilogue& epilogue, int top, int step) {
  if constexpr (kHasPrologue<Epilogue>) {
    const auto& prologue = epilogue.prologue;
    const int piece = threadIdx.x % 8, row = threadIdx.x / 8;
    const int own = step - prologue.first_step, phase = ceil_div(prologue.width, kStep<T>);
    if (own < 0) return;
    const int column = (own < phase ? own : own - phase) * kStep<T> + piece * kLanes<T>;
    prologue.template rewrite<kTileRows / 16, 16>(piece_at(inputs, row, piece), 16 * 128,
                                                  prologue.prepare(column), top + row);
  }
}

// Loads the k-th 32 bytes of depth of this warp's two blocks of 16 rows.
KF_INLINE void load_inputs(uint32_t (&to)[2][4], char* inputs, int k) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  KF_LANES (m, 2) {
    const int row = 64 * m + 16 * warp + lane % 16;
    load_fragments<cute::SM75_U32x4_LDSM_N>(to[m], piece_at(inputs, row, 2 * k + lane / 16));
  }
}

// Adding half of the last place makes the tensor cores' truncation a rounding.
KF_INLINE uint32_t low_part(uint32_t bits) {
  return __float_as_uint(dropped_part(__uint_as_float(bits))) + 0x1000;
}

template <class T, int kTileWidth>
struct Stage {
  static constexpr int kWidth = kTileWidth, kStageBytes = (kTileRows + kWidth) * 128;
  static constexpr int kWarpgroups = 1;
  KF_INLINE static void sync() { __syncthreads(); }
  KF_INLINE static int left() { return blockIdx.x * kWidth; }
};

// The next piece of the operands to copy.
template <class T>
struct Cursor {
  KF_INLINE bool more() const { return row < problem.factors.rows; }
  KF_INLINE bool in_first() const { return step < problem.factors.first.steps(); }
  // A split second factor is walked twice.
  KF_INLINE int input_column() const {
    const int later = step - problem.factors.first.steps(), phase = problem.factors.second.steps();
    return (later < 0 ? step : later < phase ? later : later - phase) * kStep<T>;
  }
  KF_INLINE void advance() {
    if (++step < problem.steps) return;
    step = 0;
    row += gridDim.y * kTileRows;
  }

  const GemmProblem<T> problem;
  int64_t row = blockIdx.y * kTileRows;
  int step = 0;
};

// `Gpu` is Ampere or Turing.
template <class T, int kWidth, class Gpu>
class MmaMainloop : public Stage<T, kWidth> {
  using Base = Stage<T, kWidth>;

 public:
  static constexpr int kFirstArchitecture = Gpu::kFirstArchitecture, kLastArchitecture = 1 << 20;
  static constexpr int kFewestStages = 1, kMostStages = Gpu::kMostStages, kSpareBytes = 0;
  static constexpr bool kSharesConstants = false;
  static constexpr int kHeldRegisters = std::is_same_v<Gpu, Turing> ? Base::kStageBytes / 512 : 0;

  struct Maps {
    Maps(const GemmProblem<T>&, bool) {}
  };

  KF_INLINE MmaMainloop(const GemmProblem<T>& problem, const Maps&, int stages)
      : pipeline_(Source{{problem}}, stages), first_steps_(problem.factors.first.steps()) {}

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue& epilogue, int top, int index) {
    auto rewrite = [&](int stage) { rewrite_inputs<T>(memory(stage), epilogue, top, index); };
    auto use = [&](int stage) {
      kHasLowPart<Epilogue>&& index < first_steps_
          ? multiply<kHasLowPart<Epilogue>>(acc, memory(stage))
          : multiply<false>(acc, memory(stage));
    };
    pipeline_.step(rewrite, use);
  }

  // Waits until the accumulators hold every step so far.
  KF_INLINE static void settle(float (&)[2][kWidth / 2]) {}

 private:
  KF_INLINE static char* memory(int stage) {
    return dynamic_shared_memory() + stage * Base::kStageBytes;
  }

  // A thread copies one piece of every sixteenth row.
  struct Source : Cursor<T> {
    static constexpr int kPieces = (kTileRows + kWidth) / 16;

    KF_INLINE static void* place(int stage, int i) {
      return piece_at(memory(stage), threadIdx.x / 8, threadIdx.x % 8) + 16 * i * 128;
    }

    template <class Copy>
    KF_INLINE void next(const Copy& copy) {
      if (!this->more()) return;
      const int offset = threadIdx.x % 8 * kLanes<T>, row = threadIdx.x / 8;
      const Factors<T>& f = this->problem.factors;
      const T* input = this->in_first() ? f.first.input : f.second.input;
      const int width = this->in_first() ? f.first.width : f.second.width;
      const int stride = this->in_first() ? f.first.pitch : f.second.pitch;
      const int column = this->input_column() + offset, pitch = this->problem.steps * kStep<T>;
      const int rows_left = column < width ? f.rows - this->row - row : 0;
      const T* from = input + (this->row + row) * stride + column;
      KF_LANES (i, kTileRows / 16) {
        const bool exists = 16 * i < rows_left;
        copy(i, exists ? from + 16 * i * stride : input, exists);
      }
      from = this->problem.weights + int64_t(blockIdx.x * kWidth + row) * pitch +
             this->step * kStep<T> + offset;
      KF_LANES (i, kWidth / 16) copy(kTileRows / 16 + i, from + 16 * i * pitch, true);
      this->advance();
    }
  };

  template <bool kSplit>
  KF_INLINE static void multiply(float (&acc)[2][kWidth / 2], char* inputs) {
    const int lane = threadIdx.x % 32;
    char* weights = inputs + kTileRows * 128;
    KF_LANES (k, 4) {
      uint32_t a[1 + kSplit][2][4], b[4];
      load_inputs(a[0], inputs, k);
      KF_LANES (i, sizeof(T) == 4 ? 8 : 0) {
        const uint32_t bits = a[0][i / 4][i % 4];
        a[kSplit][i / 4][i % 4] = kSplit ? low_part(bits) : round_tf32(bits);
      }
      KF_LANES (n, kWidth / 16) {
        const int row = 16 * n + lane / 16 * 8 + lane % 8;
        load_fragments<cute::SM75_U32x4_LDSM_N>(b, piece_at(weights, row, 2 * k + lane / 8 % 2));
        KF_LANES (i, 2 + 2 * kSplit) {
          Gpu::template mma<T>(&acc[i % 2][8 * n], a[i / 2][i % 2], b[0], b[1]);
          Gpu::template mma<T>(&acc[i % 2][8 * n + 4], a[i / 2][i % 2], b[2], b[3]);
        }
      }
    }
  }

  typename Gpu::template Pipeline<Source> pipeline_;
  const int first_steps_;
};

template <class T, int kWidth>
class HopperMainloop : public Stage<T, kWidth> {
  using Base = Stage<T, kWidth>;
  static constexpr int kStages = 3;

 public:
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900, kHeldRegisters = 0;
  static constexpr bool kSharesConstants = true;
  static constexpr int kFewestStages = kStages, kMostStages = kStages, kSpareBytes = kSharedSlack;

  struct Maps {
    Maps(const GemmProblem<T>& problem, bool has_low_part) {
      const Factors<T>& f = problem.factors;
      first =
          tensor_map(f.first.input, f.rows, f.first.width, kTileRows, f.first.pitch, !has_low_part);
      second =
          f.second.width ? tensor_map(f.second.input, f.rows, f.second.width, kTileRows) : first;
      weights =
          tensor_map(problem.weights, problem.padded_columns, problem.steps * kStep<T>, kWidth);
    }
    CUtensorMap first, second, weights;
  };

  KF_INLINE HopperMainloop(const GemmProblem<T>& problem, const Maps& maps, int)
      : cursor_{problem}, maps_(maps) {
    __shared__ uint64_t arrived[kStages];
    init_barriers<kStages>(arrived_ = arrived);
    KF_LANES (stage, kStages) fill(stage);
  }

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue& epilogue, int top, int index) {
    Barrier::wait(arrived_ + stage_, phase_);
    if constexpr (kHasPrologue<Epilogue>) {
      rewrite_inputs<T>(inputs(stage_), epilogue, top, index);
      publish_to_wgmma();
    }
    start_wgmma<T, cute::GMMA::Major::K, kWidth, kStep<T>>(acc, inputs(stage_), weights(stage_));
    if constexpr (kHasLowPart<Epilogue>) {
      if (index < cursor_.problem.factors.first.steps()) add_low_parts(acc);
    }
    // A stage is refilled once the next step's products are under way.
    if (index > 0) {
      cute::warpgroup_wait<1>();
      __syncthreads();
      fill(stage_ == 0 ? kStages - 1 : stage_ - 1);
    }
    if (index + 1 == cursor_.problem.steps) {
      cute::warpgroup_wait<0>();
      __syncthreads();
      fill(stage_);
    }
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    phase_ ^= stage_ == 0;
  }

  KF_INLINE static void settle(float (&acc)[2][kWidth / 2]) { await_wgmma(acc); }

 private:
  KF_INLINE char* inputs(int stage) const { return memory_ + stage * Base::kStageBytes; }
  KF_INLINE char* weights(int stage) const { return inputs(stage) + kTileRows * 128; }

  // Through registers, half of the step at a time.
  KF_INLINE void add_low_parts(float (&acc)[2][kWidth / 2]) const {
    KF_LANES (half, 2) {
      Fragment low[2][2];
      KF_LANES (k, 2) load_inputs(low[k], inputs(stage_), 2 * half + k);
      KF_LANES (i, 16) low[i / 8][i / 4 % 2][i % 4] = low_part(low[i / 8][i / 4 % 2][i % 4]);
      KF_LANES (i, 16) cute::warpgroup_fence_operand(low[i / 8][i / 4 % 2][i % 4]);
      WarpgroupCores::start();
      KF_LANES (k, 2)
        WarpgroupCores::multiply<T, false>(2, acc, low[k], weights(stage_), 2 * half + k);
      WarpgroupCores::commit();
      await_wgmma(acc);
    }
  }

  KF_INLINE void fill(int stage) {
    if (cursor_.more() && is_producer()) {
      Barrier::arrive_and_expect_tx(arrived_ + stage, Base::kStageBytes);
      copy_box(inputs(stage), cursor_.in_first() ? maps_.first : maps_.second, cursor_.row,
               cursor_.input_column(), arrived_ + stage);
      copy_box(weights(stage), maps_.weights, blockIdx.x * kWidth, cursor_.step * kStep<T>,
               arrived_ + stage);
    }
    cursor_.advance();
  }

  Cursor<T> cursor_;
  const Maps& maps_;
  char* const memory_ = shared_memory();
  uint64_t* arrived_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace on_cuda
}  // namespace kf
