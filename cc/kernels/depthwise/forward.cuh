// The forward pass of depthwise.cc on tensor cores.
#pragma once

#include "kernels/depthwise/walk.cuh"
#include "kernels/norm/measure.h"

namespace kf {
inline namespace on_cuda {

template <class T, int K, int S>
struct DepthwiseForward : DepthwiseInput<T> {
  using Input = DepthwiseInput<T>;
  using Input::activation, Input::channels;
  static constexpr bool kIsForward = true;
  static constexpr int kRegisters = K == 3 ? 96 : K == 7 ? 255 : S == 1 ? 168 : 128, kSums = 2;
  // A warp has kHalves times sixteen outputs, of which the last kOpen - 1 lack some of their
  // inputs.
  static constexpr int kHalves = 2 / S, kOpen = ceil_div(K, S), kOutputs = 16 * kHalves - kOpen + 1;
  static constexpr int kInputRows = K > 3 && S == 1 ? 4 : 2, kOutputRows = kInputRows / S;
  static constexpr int kStages = kInputRows == 4 ? 3 : 4;
  using Pipeline = Walk<kInputRows, kStages, kInputRows>;
  using Rows = Lanes<Fragments<T, 4>, kInputRows>;
  using Sums = Lanes<Lanes<float, 4>, kHalves>[kOpen];

  DepthwiseForward(const Call& call, T* sample)
      : Input(call), out(call.data<T>("out")), sample(call.has("norm") ? sample : nullptr) {}

  KF_INLINE void run(const Pipeline& walk, const Packing& packing, float* partials) const {
    const int lane = threadIdx.x % 32, left = blockIdx.y * kOutputs;
    const int top = packing.top(), cells = packing.bottom() - top + kOpen - 1;
    auto input_column = [&](int at) { return packing.columns.input<S>(left * S + at); };
    auto output_column = [&](int at) {
      return at < kOutputs ? packing.columns.output(left + at) : kNowhere;
    };
    const int input = input_column(walk.column) + walk.piece;
    const int output = output_column(walk.column) + walk.piece;
    RowOffsets<kInputRows, kStages> input_rows;
    RowOffsets<kOutputRows, kStages> output_rows;
    auto advance = [&](int step) {
      input_rows.advance(step, [&](int row) {
        return inside(row, cells * S) ? packing.rows.input<S>(top * S + row) : kNowhere;
      });
      output_rows.advance(step, [&](int row) {
        const bool is_own = row >= kOpen - 1 && row < cells;
        return is_own ? packing.rows.output(top + row - (kOpen - 1)) : kNowhere;
      });
    };
    auto fill = [&](int step, char* to) {
      const auto rows = input_rows.of(step);
      KF_LANES (r, kInputRows) {
        read_piece(to + r * walk.row_bytes, this->x, rows[r] + input, packing.input_size);
      }
    };
    auto drain = [&](int step, const char* from) {
      const auto rows = output_rows.of(step);
      KF_LANES (r, kOutputRows) {
        write_piece(from + r * walk.row_bytes, out, rows[r] + output, packing.output_size);
      }
    };
    advance(0);
    walk.start(fill);

    const auto shift = sample ? sampled(walk) : Lanes<float, 2>{};
    const auto affine = Affine<float, 2>::of(this->x_norm, channels, walk.channel);
    const auto weights = diagonals<T, K * K>(this->weight, channels, walk.first_channel);
    const Presence<4> inputs(input_column(lane), packing.input_size);
    const Presence<2 * kHalves> outputs(output_column(lane), packing.output_size);
    const int place = walk.place(lane);
    Lanes<float, 2> sums[kSums] = {};
    Sums open = {};
    auto compute = [&](int step, char* stage) {
      const auto offsets = input_rows.of(step);
      Rows rows;
      KF_LANES (r, kInputRows) rows[r] = load_matrices<T, 4>(stage + r * walk.row_bytes + place);
      if (this->x_norm || !activation.is_identity()) rows = activate(rows, affine);
      NonFinite<T> seen;
      KF_LANES (r, kInputRows) {
        rows[r] = inputs.or_zeros(offsets[r], rows[r]);
        store_matrices(walk.own_row(r) + lane * kPieceBytes, rows[r]);
        seen.see(rows[r]);
      }
      __syncwarp();
      auto finish_row = [&](auto is_finite, int r) {
        const int row = output_rows.at(step, r);
        convolve<decltype(is_finite)::value>(walk.own_row(r * S), weights, open);
        const auto done = rounded<T>(bit_cast<Lanes<float, 4 * kHalves>>(open[kOpen - 1]));
        store_matrices(stage + r * walk.row_bytes + place, done);
        KF_LANES (j, 2 * kHalves) {
          if (outputs.has(row, j)) Measure<T>::add(shift, unpack(done[j]), sums);
        }
      };
      if (seen.any()) {
        KF_UNROLL_BY(1)
        for (int r = 0; r < kOutputRows; ++r) finish_row(std::false_type{}, r);
      } else {
        KF_LANES (r, kOutputRows) finish_row(std::true_type{}, r);
      }
    };
    walk.run(ceil_div(cells, kOutputRows), advance, fill, compute, drain);
    if (walk.is_idle) return;
    KF_LANES (s, kSums) store_totals(partials + s * channels + walk.channel, sums[s]);
  }

  // Without its centre the norm is one FMA, whose error is far below the rounding to 16 bits.
  KF_INLINE Rows activate(const Rows& rows, const Affine<float, 2>& affine) const {
    auto z = unpack(bit_cast<Packed<T, 8 * kInputRows>>(rows));
    KF_LANES (n, 8 * kInputRows) z[n] = std::fma(z[n], affine.scale[n % 2], affine(0, n % 2));
    if (activation.only_clamps()) {
      return bit_cast<Rows>(rectify(pack<T>(z), activation.rectifier.ceiling));
    }
    activation.evaluate(z);
    return bit_cast<Rows>(pack<T>(z));
  }

  // Every block works out the sample for itself, which saves a launch.
  KF_INLINE Lanes<float, 2> sampled(const Pipeline& walk) const {
    const int channel = walk.first_channel + threadIdx.x % kPieceChannels;
    const T own = this->template middle_output<K>(channel, true);
    const bool is_first = blockIdx.y == 0 && blockIdx.z == 0 && !walk.is_idle;
    if (is_first && threadIdx.x % 32 < kPieceChannels) sample[channel] = own;
    Lanes<float, 2> shift;
    KF_LANES (i, 2) shift[i] = __shfl_sync(~0u, widen(own), threadIdx.x % 4 * 2 + i);
    return shift;
  }

  // open[d] becomes the output row that is d above this row of cells, as far as it is summed.
  template <bool kAreFinite>
  KF_INLINE static void convolve(const char* rows, const Lanes<uint32_t, K * K>& weights,
                                 Sums& open) {
    KF_LANES (half, kHalves) {
      KF_LANES (p, S) {
        const Shifts<T, K, S> pixels(rows + p * Pipeline::kOwnRowBytes + half * 16 * kPieceBytes);
        KF_LANES (i, kOpen) {
          const int d = kOpen - 1 - i, down = d * S + p;
          if (p == 0) open[d][half] = d > 0 ? open[max(d - 1, 0)][half] : Lanes<float, 4>{};
          if (down >= K) continue;
          pixels.template add_to<kAreFinite>(
              open[d][half], 0, [&](int across) { return weights[down * K + across]; });
        }
      }
    }
  }

  T *out, *sample;
};

}  // namespace on_cuda
}  // namespace kf
