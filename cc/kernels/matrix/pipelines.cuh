// The main loop of a product, once for each generation of GPU.
//
// A block walks down one column of 128 x kWidth tiles. Copies run ahead across tiles, so they stay
// in flight during an epilogue. Both generations leave the same accumulators: acc[m][4 * n + 2 * h
// + e] is row 64 * m + 16 * warp + 8 * h + lane / 4, packed column 8 * n + 2 * (lane % 4) + e.
#pragma once

#include "kernels/matrix/prologue.h"
#include "kernels/matrix/sm90.cuh"
#include "kernels/matrix/weights.h"

namespace kf {
inline namespace on_cuda {

constexpr int kTileRows = 128;

// A ring of shared-memory slots, and the next piece of the operands to copy into it.
template <class T, int kTileWidth>
class Ring {
 public:
  static constexpr int kWidth = kTileWidth, kSlots = 3;
  static constexpr int kSlotBytes = (kTileRows + kWidth) * 128;
  static constexpr int kSharedBytes = kSlots * kSlotBytes + kSharedSlack;

 protected:
  KF_INLINE explicit Ring(const Product<T>& product) : product_(product) {}

  KF_INLINE char* inputs(int slot) const { return memory_ + slot * kSlotBytes; }
  KF_INLINE char* weights(int slot) const { return inputs(slot) + kTileRows * 128; }
  KF_INLINE static int next(int slot) { return slot + 1 == kSlots ? 0 : slot + 1; }

  KF_INLINE bool more() const { return row_ < product_.factors.rows; }
  KF_INLINE bool in_first() const { return step_ < product_.factors.first.steps(); }
  // A split second factor is walked twice.
  KF_INLINE int input_column() const {
    const int step = step_ - product_.factors.first.steps(), lap = product_.factors.second.steps();
    return (step < 0 ? step_ : step < lap ? step : step - lap) * kStep<T>;
  }
  KF_INLINE void advance() {
    if (++step_ < product_.steps) return;
    step_ = 0;
    row_ += gridDim.y * kTileRows;
  }

  // Applies the epilogue's prologue, if it has one, to this thread's pieces of the current inputs.
  template <class Epilogue>
  KF_INLINE void rewrite(const Epilogue& epilogue, int step) const {
    if constexpr (kHasPrologue<Epilogue>) {
      const int piece = threadIdx.x % 8, row = threadIdx.x / 8;
      const auto affine = epilogue.prologue.prepare(step * kStep<T> + piece * kLanes<T>);
      epilogue.prologue.template rewrite<kTileRows / 16>(at(inputs(slot_), row, piece), 16 * 128,
                                                         affine);
    }
  }

  // The 16-byte pieces of a row are permuted, so that ldmatrix meets no bank conflict.
  KF_INLINE static char* at(char* tile, int row, int piece) {
    return tile + row * 128 + (piece ^ (row & 7)) * 16;
  }

  const Product<T> product_;
  char* const memory_ = shared_memory();
  int64_t row_ = blockIdx.y * kTileRows;
  int step_ = 0, slot_ = 0;
};

template <class T, int kWidth>
class Sm80Pipeline : public Ring<T, kWidth> {
  using Base = Ring<T, kWidth>;
  using Base::at, Base::kSlots, Base::product_, Base::row_, Base::slot_, Base::step_;

 public:
  static constexpr int kFirstArchitecture = 800, kLastArchitecture = 1 << 20;

  struct Maps {
    explicit Maps(const Product<T>&) {}
  };

  KF_INLINE Sm80Pipeline(const Product<T>& product, const Maps&) : Base(product) {
    KF_LANES (slot, kSlots - 1) fill(slot);
  }

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue& epilogue, int index) {
    cute::cp_async_wait<kSlots - 2>();
    this->rewrite(epilogue, index);  // the pieces that this thread copied
    __syncthreads();
    fill(slot_ == 0 ? kSlots - 1 : slot_ - 1);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    KF_LANES (k, 4) {
      uint32_t a[2][4], b[4];
      KF_LANES (m, 2) {
        const int row = 64 * m + 16 * warp + lane % 16;
        load_fragments<cute::SM75_U32x4_LDSM_N>(a[m],
                                                at(this->inputs(slot_), row, 2 * k + lane / 16));
        if constexpr (sizeof(T) == 4) {
          KF_LANES (i, 4) a[m][i] = round_tf32(a[m][i]);
        }
      }
      KF_LANES (n, kWidth / 16) {
        const int row = 16 * n + lane / 16 * 8 + lane % 8;
        load_fragments<cute::SM75_U32x4_LDSM_N>(
            b, at(this->weights(slot_), row, 2 * k + lane / 8 % 2));
        KF_LANES (m, 2) {
          mma<T>(&acc[m][8 * n], a[m], b[0], b[1]);
          mma<T>(&acc[m][8 * n + 4], a[m], b[2], b[3]);
        }
      }
    }
    slot_ = this->next(slot_);
  }

 private:
  KF_INLINE void fill(int slot) {
    if (this->more()) {
      const int piece = threadIdx.x % 8, row = threadIdx.x / 8;
      const Factors<T>& f = product_.factors;
      const T* input = this->in_first() ? f.first.input : f.second.input;
      const int width = this->in_first() ? f.first.width : f.second.width;
      const int column = this->input_column() + piece * kLanes<T>,
                pitch = product_.steps * kStep<T>;
      const int rows_left = column < width ? f.rows - row_ - row : 0;
      const T* from = input + (row_ + row) * width + column;
      KF_LANES (i, kTileRows / 16) {
        const bool exists = 16 * i < rows_left;
        copy_async(at(this->inputs(slot), row, piece) + 16 * i * 128,
                   exists ? from + 16 * i * width : input, exists);
      }
      from = product_.weights + int64_t(blockIdx.x * kWidth + row) * pitch + step_ * kStep<T> +
             piece * kLanes<T>;
      KF_LANES (i, kWidth / 16) {
        copy_async(at(this->weights(slot), row, piece) + 16 * i * 128, from + 16 * i * pitch, true);
      }
      this->advance();
    }
    cute::cp_async_fence();
  }
};

template <class T, int kWidth>
class Sm90Pipeline : public Ring<T, kWidth> {
  using Base = Ring<T, kWidth>;
  using Base::kSlots, Base::row_, Base::slot_, Base::step_;

 public:
  static constexpr int kFirstArchitecture = 900, kLastArchitecture = 900;

  struct Maps {
    explicit Maps(const Product<T>& product) {
      const Factors<T>& f = product.factors;
      first = tensor_map(f.first.input, f.rows, f.first.width, kTileRows);
      second =
          f.second.width ? tensor_map(f.second.input, f.rows, f.second.width, kTileRows) : first;
      weights =
          tensor_map(product.weights, product.padded_columns, product.steps * kStep<T>, kWidth);
    }
    CUtensorMap first, second, weights;
  };

  KF_INLINE Sm90Pipeline(const Product<T>& product, const Maps& maps) : Base(product), maps_(maps) {
    __shared__ uint64_t arrived[kSlots];
    init_barriers<kSlots>(arrived_ = arrived);
    KF_LANES (slot, kSlots) fill(slot);
  }

  template <class Epilogue>
  KF_INLINE void step(float (&acc)[2][kWidth / 2], const Epilogue& epilogue, int index) {
    Barrier::wait(arrived_ + slot_, phase_);
    if constexpr (kHasPrologue<Epilogue>) {
      this->rewrite(epilogue, index);
      publish_to_wgmma();
    }
    start_wgmma<T, cute::GMMA::Major::K, kWidth, kStep<T>>(acc, this->inputs(slot_),
                                                           this->weights(slot_));
    await_wgmma(acc);
    __syncthreads();
    fill(slot_);
    slot_ = this->next(slot_);
    phase_ ^= slot_ == 0;
  }

 private:
  KF_INLINE void fill(int slot) {
    if (this->more() && is_producer()) {
      Barrier::arrive_and_expect_tx(arrived_ + slot, Base::kSlotBytes);
      copy_box(this->inputs(slot), this->in_first() ? maps_.first : maps_.second, row_,
               this->input_column(), arrived_ + slot);
      copy_box(this->weights(slot), maps_.weights, blockIdx.x * kWidth, step_ * kStep<T>,
               arrived_ + slot);
    }
    this->advance();
  }

  const Maps& maps_;
  uint64_t* arrived_;
  int phase_ = 0;
};

}  // namespace on_cuda
}  // namespace kf
