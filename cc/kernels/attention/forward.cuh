// The forward pass of attention on a GPU.
#pragma once

#include "kernels/attention/scores.cuh"

namespace kf {
inline namespace on_cuda {

// The softmax of a thread's two rows, over the tiles so far.
struct OnlineSoftmax {
  // A row's reference follows its largest score only when that is ahead by so many powers of two.
  // Most tiles then leave the sums as they are.
  static constexpr float kSlack = 4;

  // Turns scores into exponentials.
  template <int kCount>
  KF_INLINE void add(Scores& scores, float (&out)[kCount]) {
    float top[2] = {reference[0], reference[1]};
    KF_LANES (i, kThreadScores) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
    if (__any_sync(~0u, fmaxf(top[0] - reference[0], top[1] - reference[1]) * unit > kSlack)) {
      float shrink[2];
      KF_LANES (row, 2) {
        top[row] = across_row(top[row], [](float a, float b) { return fmaxf(a, b); });
        shrink[row] = fast_exp2((reference[row] - top[row]) * unit);
        reference[row] = top[row], sum[row] *= shrink[row];
      }
      KF_LANES (i, kCount) out[i] *= shrink[i / 2 % 2];
    }
    KF_LANES (i, kThreadScores) {
      scores[i] = fast_exp2((scores[i] - reference[i / 2 % 2]) * unit);
      sum[i / 2 % 2] += scores[i];
    }
  }

  const float unit;
  float reference[2] = {kMasked, kMasked}, sum[2] = {};
};

template <class Tiling, class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocks)
    attention_kernel(const __grid_constant__ Problem<T> p,
                     const __grid_constant__ Operands<T> operands, Grid grid) {
  if constexpr (kCompiles<Tiling>) {
    using Cores = typename Pipeline<Tiling>::Cores;
    const BlockPlace place = grid.place<false>();
    Pipeline<Tiling> pipeline(p, operands, place, place.head / p.group);
    const int tile = place.block * Tiling::kGroups + pipeline.group();
    await_previous_kernel();
    float out[Tiling::kSums] = {};
    OnlineSoftmax softmax = {p.logits.unit * kLog2E};
    HeadDraws draws;
    auto prologue = [&] { draws = p.dropout.draws(place.batch, place.head); };
    pipeline.run(
        Visits<false, Tiling::kGroups>(p.mask, place, place.head, 1), prologue,
        [&](const Visit& visit) {
          Scores scores;
          Cores::start();
          pipeline.template scores<0>(scores);
          const ScorePlaces<T, false> places(p, place.batch, tile, visit);
          Cores::await();
          Cores::settle(scores);
          if (!Tiling::kPlain && !p.logits.is_plain) {
            Scores bias;
            places.load_bias(bias);
            specialized(p.logits.cap != 0, [&](auto caps) {
              KF_LANES (i, kThreadScores)
                scores[i] =
                    p.logits.template modified<decltype(caps)::value>(scores[i], bias[i]).value;
            });
          }
          if (visit.state == kPartial) {
            KF_LANES (i, kThreadScores)
              scores[i] = is_visible(places.word, i) ? scores[i] : kMasked;
          }
          softmax.add(scores, out);
          if (p.dropout.threshold) {
            KF_LANES (i, kThreadScores) scores[i] = places.keeps(draws, i) ? scores[i] : 0;
          }
          Weights<T> weights;
          KF_LANES (i, kThreadScores / 2)
            weights.template set_pair<Tiling::kTf32>(2 * i, scores[2 * i], scores[2 * i + 1]);
          Cores::settle(out);
          Cores::start();
          pipeline.template weigh<1>(out, weights);
          Cores::await();
          Cores::settle(out);
        });
    float factors[2];
    KF_LANES (row, 2) {
      const float sum = across_row(softmax.sum[row], std::plus<float>());
      const float normalizer = p.normalizer(softmax.reference[row], sum);
      const int query = tile * kTile + row_of(threadIdx.x % kTileThreads, 2 * row);
      factors[row] = normalizer / p.dropout.kept;
      if (threadIdx.x % 4 == 0 && place.slice == 0 && query < p.query.length) {
        p.statistics[p.row_index(place.batch, place.head, query)] = {softmax.reference[row],
                                                                     -logf(normalizer)};
      }
    }
    store_panels(out, factors, pipeline.scratch(), p.out, {place.batch, place.head, tile},
                 place.slice * Tiling::kPanels);
  }
}

template <class T>
void attend(const Call& call, Device& device, const Problem<T>& p) {
  if (device.planning()) return;
  with_tiling<Pass::kForward>(call, p, [&](auto tiling) {
    using Tiling = decltype(tiling);
    auto source = [&](const Heads<const T>& heads) {
      return Source<T>(heads, p.batch, Tiling::kTf32);
    };
    const Source<T> query = source(p.query);
    const Operands<T> operands = {{query, query}, {source(p.key), source(p.value)}, nullptr};
    const Grid grid(0, p.batch, p.query.count, ceil_div(p.mask.query_tiles, Tiling::kGroups),
                    ceil_div(p.value.depth, Tiling::kColumns), streamed_bytes(operands) / p.group);
    device.launch(attention_kernel<Tiling, T>, grid.size(), Tiling::kThreads, kSharedBytes<Tiling>,
                  p, operands, grid);
  });
}

}  // namespace on_cuda
}  // namespace kf
