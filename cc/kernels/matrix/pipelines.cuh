// The main loop of a product, once for each generation of GPU.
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

// A slot of shared memory holds one step's inputs, and then its weights. The 16-byte pieces of a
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
    const int own = step - prologue.first_step, lap = ceil_div(prologue.width, kStep<T>);
    if (own < 0) return;
    const int column = (own < lap ? own : own - lap) * kStep<T> + piece * kLanes<T>;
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
struct Slot {
  static constexpr int kWidth = kTileWidth, kSlotBytes = (kTileRows + kWidth) * 128;
  static constexpr int kWarpgroups = 1;
  KF_INLINE static void sync() { __syncthreads(); }
  KF_INLINE static int left() { return blockIdx.x * kWidth; }
};

// The next piece of the operands to copy.
template <class T>
struct Cursor {
  KF_INLINE bool more() const { return row < product.factors.rows; }
  KF_INLINE bool in_first() const { return step < product.factors.first.steps(); }
  // A split second factor is walked twice.
  KF_INLINE int input_column() const {
    const int later = step - product.factors.first.steps(), lap = product.factors.second.steps();
    return (later < 0 ? step : later < lap ? later : later - lap) * kStep<T>;
  }
  KF_INLINE void advance() {
    if (++step < product.steps) return;
    step = 0;
    row += gridDim.y * kTileRows;
  }

  const Product<T> product;
  int64_t row = blockIdx.y * kTileRows;
  int step = 0;
};

// `Gpu` is Ampere or Turing.
template <class T, int kWidth, class Gpu>
class MmaPipeline : public Slot<T, kWidth> {
  using Base = Slot<T, kWidth>;

 public:
  static constexpr int kFirstArchitecture = Gpu::kFirstArchitecture, kLastArchitecture = 1 << 20;
  static constexpr int kFewestSlots = 1, kMostSlots = Gpu::kMostSlots, kSpareBytes = 0;
  static constexpr bool kSharesConstants = false;
  static constexpr int kHeldRegisters = std::is_same_v<Gpu, Turing> ? Base::kSlotBytes / 512 : 0;

  struct Maps {
    Maps(const Product<T>&, bool) {}
  };

  KF_INLINE MmaPipeline(const Product<T>& product, const Maps&, int slots)
      : ring_(Source{{product}}, slots), first_steps_(product.factors.first.steps()) {}

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue& epilogue, int top, int index) {
    auto rewrite = [&](int slot) { rewrite_inputs<T>(memory(slot), epilogue, top, index); };
    auto use = [&](int slot) {
      kHasLowPart<Epilogue>&& index < first_steps_
          ? multiply<kHasLowPart<Epilogue>>(acc, memory(slot))
          : multiply<false>(acc, memory(slot));
    };
    ring_.step(rewrite, use);
  }

  // Waits until the accumulators hold every step so far.
  KF_INLINE static void settle(float (&)[2][kWidth / 2]) {}

 private:
  KF_INLINE static char* memory(int slot) {
    return dynamic_shared_memory() + slot * Base::kSlotBytes;
  }

  // A thread copies one piece of every sixteenth row.
  struct Source : Cursor<T> {
    static constexpr int kPieces = (kTileRows + kWidth) / 16;

    KF_INLINE static void* place(int slot, int i) {
      return piece_at(memory(slot), threadIdx.x / 8, threadIdx.x % 8) + 16 * i * 128;
    }

    template <class Copy>
    KF_INLINE void next(const Copy& copy) {
      if (!this->more()) return;
      const int offset = threadIdx.x % 8 * kLanes<T>, row = threadIdx.x / 8;
      const Factors<T>& f = this->product.factors;
      const T* input = this->in_first() ? f.first.input : f.second.input;
      const int width = this->in_first() ? f.first.width : f.second.width;
      const int stride = this->in_first() ? f.first.pitch : f.second.pitch;
      const int column = this->input_column() + offset, pitch = this->product.steps * kStep<T>;
      const int rows_left = column < width ? f.rows - this->row - row : 0;
      const T* from = input + (this->row + row) * stride + column;
      KF_LANES (i, kTileRows / 16) {
        const bool exists = 16 * i < rows_left;
        copy(i, exists ? from + 16 * i * stride : input, exists);
      }
      from = this->product.weights + int64_t(blockIdx.x * kWidth + row) * pitch +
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

  typename Gpu::template Ring<Source> ring_;
  const int first_steps_;
};

template <class T, int kWidth>
class HopperPipeline : public Slot<T, kWidth> {
  using Base = Slot<T, kWidth>;
  static constexpr int kSlots = 3;

 public:
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900, kHeldRegisters = 0;
  static constexpr bool kSharesConstants = true;
  static constexpr int kFewestSlots = kSlots, kMostSlots = kSlots, kSpareBytes = kSharedSlack;

  struct Maps {
    Maps(const Product<T>& product, bool has_low_part) {
      const Factors<T>& f = product.factors;
      first =
          tensor_map(f.first.input, f.rows, f.first.width, kTileRows, f.first.pitch, !has_low_part);
      second =
          f.second.width ? tensor_map(f.second.input, f.rows, f.second.width, kTileRows) : first;
      weights =
          tensor_map(product.weights, product.padded_columns, product.steps * kStep<T>, kWidth);
    }
    CUtensorMap first, second, weights;
  };

  KF_INLINE HopperPipeline(const Product<T>& product, const Maps& maps, int)
      : cursor_{product}, maps_(maps) {
    __shared__ uint64_t arrived[kSlots];
    init_barriers<kSlots>(arrived_ = arrived);
    KF_LANES (slot, kSlots) fill(slot);
  }

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue& epilogue, int top, int index) {
    Barrier::wait(arrived_ + slot_, phase_);
    if constexpr (kHasPrologue<Epilogue>) {
      rewrite_inputs<T>(inputs(slot_), epilogue, top, index);
      publish_to_wgmma();
    }
    start_wgmma<T, cute::GMMA::Major::K, kWidth, kStep<T>>(acc, inputs(slot_), weights(slot_));
    if constexpr (kHasLowPart<Epilogue>) {
      if (index < cursor_.product.factors.first.steps()) add_low_parts(acc);
    }
    // A slot is refilled once the next step's products are under way.
    if (index > 0) {
      cute::warpgroup_wait<1>();
      __syncthreads();
      fill(slot_ == 0 ? kSlots - 1 : slot_ - 1);
    }
    if (index + 1 == cursor_.product.steps) {
      cute::warpgroup_wait<0>();
      __syncthreads();
      fill(slot_);
    }
    slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
    phase_ ^= slot_ == 0;
  }

  KF_INLINE static void settle(float (&acc)[2][kWidth / 2]) { await_wgmma(acc); }

 private:
  KF_INLINE char* inputs(int slot) const { return memory_ + slot * Base::kSlotBytes; }
  KF_INLINE char* weights(int slot) const { return inputs(slot) + kTileRows * 128; }

  // Through registers, half of the step at a time.
  KF_INLINE void add_low_parts(float (&acc)[2][kWidth / 2]) const {
    KF_LANES (half, 2) {
      Fragment low[2][2];
      KF_LANES (k, 2) load_inputs(low[k], inputs(slot_), 2 * half + k);
      KF_LANES (i, 16) low[i / 8][i / 4 % 2][i % 4] = low_part(low[i / 8][i / 4 % 2][i % 4]);
      KF_LANES (i, 16) cute::warpgroup_fence_operand(low[i / 8][i / 4 % 2][i % 4]);
      WarpgroupCores::start();
      KF_LANES (k, 2)
        WarpgroupCores::multiply<T, false>(2, acc, low[k], weights(slot_), 2 * half + k);
      WarpgroupCores::commit();
      await_wgmma(acc);
    }
  }

  KF_INLINE void fill(int slot) {
    if (cursor_.more() && is_producer()) {
      Barrier::arrive_and_expect_tx(arrived_ + slot, Base::kSlotBytes);
      copy_box(inputs(slot), cursor_.in_first() ? maps_.first : maps_.second, cursor_.row,
               cursor_.input_column(), arrived_ + slot);
      copy_box(weights(slot), maps_.weights, blockIdx.x * kWidth, cursor_.step * kStep<T>,
               arrived_ + slot);
    }
    cursor_.advance();
  }

  Cursor<T> cursor_;
  const Maps& maps_;
  char* const memory_ = shared_memory();
  uint64_t* arrived_;
  int slot_ = 0, phase_ = 0;
};

}  // namespace on_cuda
}  // namespace kf
