// The backward pass of depthwise_grad.cc on tensor cores.
//
// The weight's gradient is the diagonal of a product over the pixels. A large window has no
// registers for both gradients, and takes a launch for each.
#pragma once

#include "kernels/depthwise/gradient.h"
#include "kernels/depthwise/walk.cuh"

namespace kf {
inline namespace on_cuda {

template <class T, int K, int S, bool kForData, bool kForWeight>
struct DepthwiseBackward : DepthwiseGradient<T> {
  using Base = DepthwiseGradient<T>;
  using Base::activation, Base::Base, Base::channels, Base::factor;
  static constexpr bool kIsForward = false;
  static constexpr int kRegisters = K == 3 ? 168 : 255, kSums = K * K + 2;
  // A warp has kHalves times sixteen outputs. The first kOpen - 1 lie before its first cell.
  static constexpr int kHalves = 2 / S, kOpen = ceil_div(K, S), kCells = 16 * kHalves - kOpen + 1;
  static constexpr int kStages = 4;
  // A stage has the input rows of a cell, and then a row of `grad` followed by that of `y`.
  using Pipeline = Walk<S + kHalves, kStages, S + 1, (K < 7) * 2 * kHalves * 32 * sizeof(float4)>;
  using Grads = Fragments<T, 2 * kHalves>;
  using Rows = Lanes<Fragments<T, 4>, S>;
  using Row = Lanes<Lanes<float, 4>, 2>;
  using TapSums = Lanes<float, 4>[K][(K + 1) / 2];

  KF_INLINE void run(const Pipeline& walk, const Packing& packing, float* partials) const {
    const int lane = threadIdx.x % 32, left = blockIdx.y * kCells;
    const int top = packing.top() - (kOpen - 1), steps = packing.bottom() - top;
    auto input_column = [&](int at) {
      return at < kCells * S ? packing.columns.input<S>(left * S + at) : kNowhere;
    };
    auto output_column = [&](int at) {
      return packing.columns.output(left + at % (16 * kHalves) - (kOpen - 1));
    };
    const int input = input_column(walk.column) + walk.piece;
    const int output = output_column(walk.column) + walk.piece;
    RowOffsets<S, kStages> input_rows;
    RowOffsets<1, kStages> output_rows;
    auto advance = [&](int step) {
      input_rows.advance(step, [&](int row) {
        const bool is_own = row >= (kOpen - 1) * S && row < steps * S;
        return is_own ? packing.rows.input<S>(top * S + row) : kNowhere;
      });
      output_rows.advance(step, [&](int row) {
        return inside(row, steps) ? packing.rows.output(top + row) : kNowhere;
      });
    };
    auto fill = [&](int step, char* to) {
      const auto rows = input_rows.of(step);
      KF_LANES (r, S) {
        read_piece(to + r * walk.row_bytes, this->x, rows[r] + input, packing.input_size);
      }
      const int offset = output_rows.at(step, 0) + output;
      KF_LANES (half, kHalves) {
        const bool is_y = half * kTileColumns + walk.column >= 16 * kHalves;
        read_piece(to + (S + half) * walk.row_bytes, is_y ? this->y : this->grad, offset,
                   is_y && !this->y ? 0 : packing.output_size);
      }
    };
    auto drain = [&](int step, const char* from) {
      KF_LANES (r, kForData ? S : 0) {
        const int offset = input_rows.at(step, r) + input;
        write_piece(from + r * walk.row_bytes, this->grad_z, offset, packing.input_size);
      }
    };
    advance(0);
    walk.start(fill);

    const auto affine = Affine<float, 2>::of(this->x_norm, channels, walk.channel);
    const auto terms = this->gradient.template terms<2>(walk.channel);
    const auto weights = diagonals<T, K * K>(this->weight, channels, walk.first_channel);
    const Presence<4> inputs(input_column(column_of<S>(lane)), packing.input_size);
    const Presence<2 * kHalves> outputs(output_column(lane), packing.output_size);
    // For each of its pixels, a thread holds the `factor` and the `shift` of that sample.
    float4* excitations = reinterpret_cast<float4*>(walk.spare()) + lane;
    int first_sample = -1;
    auto follow_samples = [&](int row) {
      if (row == kNowhere || sample_size.quotient(row) == first_sample) return;
      first_sample = sample_size.quotient(row);
      KF_LANES (j, 2 * kHalves) {
        if (!outputs.has(row, j)) continue;
        const int64_t sample = sample_size.quotient(row + output_column(8 * j + lane / 4));
        const int64_t at = sample * channels + walk.channel;
        const auto by = load<2>(factor + at), of_mean = load<2>(this->shift + at);
        const float share = this->pixel_share;
        excitations[32 * j] = {by[0], by[1], of_mean[0] * share, of_mean[1] * share};
      }
    };
    const int output_place = S * walk.row_bytes + walk.place(lane % (16 * kHalves));
    const int input_place = walk.place(column_of<S>(lane)), to_y = walk.row_bytes / S;
    Row open[K] = {};
    Grads recent[kOpen] = {};  // the latest rows of the gradient, transposed
    TapSums tap_sums = {};
    Lanes<float, 2> sums[2] = {};

    auto compute = [&](int step, char* stage) {
      const int output_row = output_rows.at(step, 0);
      const auto rows = input_rows.of(step);
      Grads g = load_matrices<T, 2 * kHalves>(stage + output_place);
      const Grads y = load_matrices<T, 2 * kHalves>(stage + output_place + to_y);
      if (K < 7 && factor) {
        auto z = normalize(y, terms.affine);
        const auto slopes = this->later.evaluate(z);
        follow_samples(output_row);
        g = through_norm(g, y, terms, [&](int n, float value) {
          const auto own = bit_cast<Lanes<float, 4>>(excitations[n / 2 * 32]);
          return Base::excited(value, own[n % 2], own[2 + n % 2], slopes[n]);
        });
      } else if (this->gradient.norm) {
        g = through_norm(g, y, terms, [](int, float value) { return value; });
      }
      g = outputs.or_zeros(output_row, g);
      char* const own_grads = walk.own_row(S);
      store_matrices(own_grads + lane * kPieceBytes, g);
      __syncwarp();

      Rows x;
      KF_LANES (r, S) x[r] = load_matrices<T, 4>(stage + r * walk.row_bytes + input_place);
      if constexpr (kForData) {
        NonFinite<T> seen;
        seen.see(g);
        seen.any() ? scatter<false>(own_grads, weights, open)
                   : scatter<true>(own_grads, weights, open);
      }
      Lanes<Lanes<float, 8>, S> grad_z;
      KF_LANES (r, S) grad_z[r] = bit_cast<Lanes<float, 8>>(open[r]);
      const Rows activated = through_activation(x, affine, grad_z);
      KF_LANES (r, S) {
        if constexpr (kForWeight) {
          store_matrices(walk.own_row(r) + column_of<S>(lane) * kPieceBytes,
                         inputs.or_zeros(rows[r], activated[r]));
        }
        if constexpr (kForData) {
          store_matrices(stage + r * walk.row_bytes + input_place, rounded<T>(grad_z[r]));
          KF_LANES (n, 8) {
            const float centred = unpack(x[r][n / 2])[n % 2] - affine.center[n % 2];
            if (!inputs.has(rows[r], n / 2)) continue;
            sums[0][n % 2] += grad_z[r][n];
            sums[1][n % 2] = std::fma(grad_z[r][n], centred, sums[1][n % 2]);
          }
        }
      }
      if constexpr (kForWeight) {
        __syncwarp();
        KF_LANES (i, kOpen - 1) recent[kOpen - 1 - i] = recent[kOpen - 2 - i];
        recent[0] = load_matrices<T, 2 * kHalves, true>(own_grads + lane * kPieceBytes);
        KF_LANES (r, S) add_taps(walk.own_row(r), r, recent, tap_sums);
      }
    };
    walk.run(steps, advance, fill, compute, drain);

    if (walk.is_idle) return;
    KF_LANES (s, kForData ? 2 : 0)
      store_totals(partials + (K * K + s) * channels + walk.channel, sums[s]);
    if (lane / 8 != lane % 4) return;
    KF_LANES (tap, kForWeight ? K * K : 0) {
      const float* both = &tap_sums[tap / K][tap % K / 2][tap % K % 2 * 2];
      partials[tap * channels + walk.first_channel + lane / 4] = lane / 4 % 2 ? both[1] : both[0];
    }
  }

  // Returns a row of the gradient of `y`. upstream(n, value) gives that of norm(y) for an element.
  template <class Terms, class Upstream>
  KF_INLINE Grads through_norm(const Grads& grads, const Grads& y, const Terms& terms,
                               const Upstream& upstream) const {
    Grads found;
    KF_LANES (j, 2 * kHalves) {
      auto g = unpack(grads[j]);
      KF_LANES (i, 2) g[i] = upstream(2 * j + i, g[i]);
      found[j] = pack<T>(this->gradient.template operator()<true>(terms, unpack(y[j]), g));
    }
    return found;
  }

  // Returns the activated inputs, and takes their gradient back through the activation.
  KF_INLINE Rows through_activation(const Rows& x, const Affine<float, 2>& affine,
                                    Lanes<Lanes<float, 8>, S>& g) const {
    auto z = normalize(bit_cast<Fragments<T, 4 * S>>(x), affine);
    if (activation.only_clamps()) {
      const Rectifier<float>& rectifier = activation.rectifier;
      KF_LANES (n, 8 * S) g[n / 8][n % 8] = rectifier.passes(z[n]) ? g[n / 8][n % 8] : 0;
      return bit_cast<Rows>(rectify(pack<T>(z), rectifier.ceiling));
    }
    if (!activation.is_identity()) {
      const auto slopes = activation.evaluate(z);
      KF_LANES (n, 8 * S) g[n / 8][n % 8] *= slopes[n];
    }
    return bit_cast<Rows>(pack<T>(z));
  }

  // open[d] becomes the gradient of the input row that is d below this cell's first, as far as it
  // is summed. Its two parts are the halves of the tile, or with a stride the even and odd columns.
  template <bool kAreFinite>
  KF_INLINE static void scatter(const char* row, const Lanes<uint32_t, K * K>& weights,
                                Row (&open)[K]) {
    KF_LANES (half, kHalves) {
      const Shifts<T, kOpen, 1> grads(row + half * 16 * kPieceBytes);
      KF_LANES (n, K * S) {
        const int down = n / S, parity = n % S, part = half + parity;
        open[down][part] = down + S < K ? open[min(down + S, K - 1)][part] : Lanes<float, 4>{};
        grads.template add_to<kAreFinite>(open[down][part], parity, [&](int offset) {
          return weights[down * K + (kOpen - 1 - offset) * S + parity];
        });
      }
    }
  }

  // Multiplies an activated input row, at two offsets at a time, by each row of the gradient that
  // it reaches. `p` is its place in the cell.
  KF_INLINE static void add_taps(const char* row, int p, const Grads (&recent)[kOpen],
                                 TapSums& sums) {
    const int lane = threadIdx.x % 32;
    const char* own =
        row + ((lane / 16 * 8 + lane % 8 - (kOpen - 1)) * S + lane / 8 % 2) * kPieceBytes;
    KF_LANES (n, kHalves * ((K + 1) / 2)) {
      const int half = n / ((K + 1) / 2), pair = n % ((K + 1) / 2);
      const auto a = bit_cast<Lanes<uint32_t, 4>>(
          load_matrices<T, 4, true>(own + (16 * half + 2 * pair) * kPieceBytes));
      KF_LANES (d, kOpen) {
        if (d * S + p >= K) continue;
        Ampere::mma<T>(&sums[d * S + p][pair][0], a.lane, recent[d][2 * half].unit[0],
                       recent[d][2 * half + 1].unit[0]);
      }
    }
  }

  Divisor sample_size{int(int64_t{this->h.output} * this->w.output * channels / kPieceChannels)};
};

}  // namespace on_cuda
}  // namespace kf
