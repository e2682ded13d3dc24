// The backward pass of attention on a GPU.
//
// One kernel sums the queries' gradient over the keys, and another the keys' and values' over the
// queries. Both compute the scores again. That takes seven GEMMs where one kernel would take five,
// but no atomics, so results repeat bit for bit.
#pragma once

#include "kernels/attention/scores.cuh"

namespace kf {
inline namespace on_cuda {

// What a loop over the scores provides for. Each includes those before it, and a kernel has two.
enum class Form { kWhole, kMasked, kBiased, kAny };
template <Form kForm>
using FormIs = std::integral_constant<Form, kForm>;

// Computes one visit's weights after dropout, and dS. Both lack the factor 1 / `kept`.
// terms(i) gives the RowTerms of a score's query, and to_bias(i, x) takes dS before the cap.
template <class Tiling, class Pipeline, class T, class Terms, class ToBias>
KF_INLINE void differentiate_visit(Pipeline& pipeline, const Problem<T>& p, int batch, int held,
                                   const Visit& visit, const HeadDraws& draws, const Terms& terms,
                                   bool wants_bias, const ToBias& to_bias, Weights<T>& weights,
                                   Weights<T>& to_scores) {
  using Cores = typename Pipeline::Cores;
  Scores scores, grads;
  Cores::start();
  pipeline.template scores<0>(scores);
  pipeline.template scores<1>(grads);
  const ScorePlaces<T, Tiling::kByKey> places(p, batch, held, visit);
  Cores::await();
  Cores::settle(scores), Cores::settle(grads);
  const float unit = p.logits.unit * kLog2E;
  auto loop = [&](auto form) {
    constexpr Form kForm = decltype(form)::value;
    Scores bias;
    if constexpr (kForm >= Form::kBiased) places.load_bias(bias);
    specialized(p.dropout.threshold, [&](auto drops) {
      KF_LANES (i, kThreadScores) {
        const RowTerms row = terms(i);
        const bool is_seen = kForm == Form::kWhole || is_visible(places.word, i);
        const bool is_kept = !decltype(drops)::value || places.keeps(draws, i);
        Logits<float>::Score score = {scores[i], 1};
        if constexpr (kForm >= Form::kBiased)
          score = p.logits.template modified<kForm == Form::kAny>(scores[i], bias[i]);
        const float weight =
            fast_exp2(fmaf((is_seen ? score.value : kMasked) - row.reference, unit, -row.log_sum));
        const float grad = is_seen ? weight * ((is_kept ? grads[i] : 0) - row.delta) : 0;
        if constexpr (kForm == Form::kAny) to_bias(places, i, grad);
        scores[i] = is_kept ? weight : 0, grads[i] = grad * score.slope;
        if (i % 2) {
          weights.template set_pair<Tiling::kTf32>(i - 1, scores[i - 1], scores[i]);
          to_scores.template set_pair<Tiling::kTf32>(i - 1, grads[i - 1], grads[i]);
        }
      }
    });
  };
  if constexpr (Tiling::kPlain) {
    visit.state == kWhole ? loop(FormIs<Form::kWhole>()) : loop(FormIs<Form::kMasked>());
  } else if constexpr (Tiling::kDepthPanels == 1) {
    p.logits.cap == 0 && !wants_bias ? loop(FormIs<Form::kBiased>()) : loop(FormIs<Form::kAny>());
  } else {
    p.logits.is_plain ? loop(FormIs<Form::kMasked>()) : loop(FormIs<Form::kAny>());
  }
}

// The four threads of a row call this together. A query past the end gets finite terms.
template <class T>
KF_INLINE RowTerms row_terms(const Problem<T>& p, const Heads<const T>& upstream,
                             const BlockPlace& place, int query) {
  constexpr int V = kLanes<T>;
  RowStatistics<float> own = {0, INFINITY};
  float delta = 0;
  if (query < p.query.length) {
    own = p.statistics[p.row_index(place.batch, place.head, query)];
    const T *grad = upstream.row(place.batch, place.head, query),
            *out = p.out.row(place.batch, place.head, query);
    KF_UNROLL_BY(2)
    for (int column = threadIdx.x % 4 * V; column < p.out.depth; column += 4 * V) {
      const auto a = load<V>(grad + column), b = load<V>(out + column);
      KF_LANES (i, V) delta = fmaf(a[i], b[i], delta);
    }
  }
  return {own.reference, own.log_sum * kLog2E,
          across_row(delta, std::plus<float>()) * p.dropout.kept};
}

// It also writes the RowTerms for the keys' kernel.
template <class Tiling, class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocks)
    attention_queries_kernel(const __grid_constant__ Problem<T> p,
                             const __grid_constant__ Operands<T> operands,
                             const __grid_constant__ Gradients<T> grads, Grid grid) {
  if constexpr (kCompiles<Tiling>) {
    using Cores = typename Pipeline<Tiling>::Cores;
    const BlockPlace place = grid.place<false>();
    Pipeline<Tiling> pipeline(p, operands, place, place.head / p.group);
    const int tile = place.block * Tiling::kGroups + pipeline.group();
    await_previous_kernel();
    float to_queries[Tiling::kSums] = {};
    RowTerms rows[2];
    HeadDraws draws;
    auto prologue = [&] {
      const int64_t head = place.batch * p.query.count + place.head;
      KF_LANES (row, 2) {
        const int query = tile * kTile + row_of(threadIdx.x % kTileThreads, 2 * row);
        rows[row] = row_terms(p, grads.upstream, place, query);
        if (threadIdx.x % 4 == 0 && place.slice == 0 && tile < p.mask.query_tiles &&
            operands.terms) {
          operands.terms[head * p.mask.query_tiles * kTile + query] = rows[row];
        }
      }
      draws = p.dropout.draws(place.batch, place.head);
    };
    auto terms = [&](int i) { return rows[i / 2 % 2]; };
    auto to_bias = [&](const auto& places, int i, float grad) {
      if (!grads.to_bias || !places.exists(i)) return;
      const int64_t row = p.row_index(place.batch - grid.first_batch, place.head, places.query(i));
      // No other thread adds there, but an atomic needs no wait for the old value.
      atomicAdd(grads.to_bias + row * p.key.length + places.key(i),
                __fdividef(grad, p.dropout.kept));
    };
    pipeline.run(Visits<false, Tiling::kGroups>(p.mask, place, place.head, 1), prologue,
                 [&](const Visit& visit) {
                   Weights<T> weights, to_scores;
                   differentiate_visit<Tiling>(pipeline, p, place.batch, tile, visit, draws, terms,
                                               grads.to_bias, to_bias, weights, to_scores);
                   Cores::settle(to_queries);
                   Cores::start();
                   pipeline.template weigh<0>(to_queries, to_scores);
                   Cores::await();
                   Cores::settle(to_queries);
                 });
    const float factor = p.logits.scale / p.dropout.kept;
    store_panels(to_queries, {factor, factor}, pipeline.scratch(), grads.to.query,
                 {place.batch, place.head, tile}, place.slice * Tiling::kPanels);
  }
}

// Each head of its outputs sums over an equal run of the queries' heads.
template <class Tiling, class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocks)
    attention_keys_kernel(const __grid_constant__ Problem<T> p,
                          const __grid_constant__ Operands<T> operands,
                          const __grid_constant__ Gradients<T> grads, Grid grid) {
  if constexpr (kCompiles<Tiling>) {
    using Cores = typename Pipeline<Tiling>::Cores;
    const BlockPlace place = grid.place<true>();
    const int heads = p.query.count / grid.heads, first_head = place.head * heads;
    Pipeline<Tiling> pipeline(p, operands, place, first_head / p.group);
    const int tile = place.block * Tiling::kGroups + pipeline.group();
    await_previous_kernel();
    float to_keys[Tiling::kSums] = {}, to_values[Tiling::kSums] = {};
    HeadDraws draws = {};
    int drawn_head = -1;
    auto terms = [&](int i) { return pipeline.terms()[column_of(threadIdx.x, i)]; };
    pipeline.run(
        Visits<true, Tiling::kGroups>(p.mask, place, first_head, heads), [] {},
        [&](const Visit& visit) {
          if (p.dropout.threshold && visit.head != drawn_head)
            draws = p.dropout.draws(place.batch, drawn_head = visit.head);
          Weights<T> weights, to_scores;
          differentiate_visit<Tiling>(
              pipeline, p, place.batch, tile, visit, draws, terms, false,
              [](const auto&, int, float) {}, weights, to_scores);
          Cores::settle(to_keys), Cores::settle(to_values);
          Cores::start();
          pipeline.template weigh<1>(to_values, weights);
          pipeline.template weigh<0>(to_keys, to_scores);
          Cores::await();
          Cores::settle(to_keys), Cores::settle(to_values);
        });
    const float gain = 1 / p.dropout.kept, factor = p.logits.scale * gain;
    const Rows rows = {place.batch, place.head, tile};
    store_panels(to_keys, {factor, factor}, pipeline.scratch(), grads.to.key, rows,
                 place.slice * Tiling::kPanels);
    store_panels(to_values, {gain, gain}, pipeline.scratch(), grads.to.value, rows,
                 place.slice * Tiling::kPanels);
  }
}

// Few heads of keys would leave the GPU idle, so each is split among so many blocks.
template <class T>
int key_splits(const Problem<T>& p) {
  constexpr int64_t kEnoughBlocks = 1024;
  const int64_t blocks = int64_t{p.batch} * p.key.count * p.mask.key_tiles;
  int splits = 1;
  while (splits < p.group && (p.group % splits || blocks * splits < kEnoughBlocks)) ++splits;
  return splits;
}

template <class T>
void sum_splits(Device& device, int batch, const Heads<T>& from, const Heads<T>& to) {
  const int splits = from.count / to.count;
  auto body = KF_LAMBDA(auto width, int64_t row, int64_t column) {
    constexpr int V = decltype(width)::value;
    const int head = int(column) / to.depth;
    const T* first = from.data + row * from.stride + head * (splits - 1) * to.depth + column;
    Lanes<Wide<T>, V> sum = {};
    for (int split = 0; split < splits; ++split) {
      const auto term = load<V>(first + split * to.depth);
      KF_LANES (i, V) sum[i] += term[i];
    }
    store(to.data + row * to.stride + column, sum);
  };
  device.for_vectors<T>(int64_t{batch} * to.length, to.count * to.depth, true, body);
}

template <Pass kPass, class T>
void launch_gradient(const Call& call, Device& device, const Problem<T>& p,
                     const Gradients<T>& grads, RowTerms* terms, int first_batch, int batches) {
  with_tiling<kPass>(call, p, [&](auto tiling) {
    using Tiling = decltype(tiling);
    auto source = [&](const Heads<const T>& heads) {
      return Source<T>(heads, p.batch, Tiling::kTf32);
    };
    Operands<T> operands = {
        {source(p.query), source(grads.upstream)}, {source(p.key), source(p.value)}, terms};
    auto launch = [&](auto kernel, int heads, int tiles, int columns) {
      const int64_t bytes = streamed_bytes(operands) * operands.streamed[0].heads.count / heads;
      const Grid grid(first_batch, batches, heads, ceil_div(tiles, Tiling::kGroups),
                      ceil_div(columns, Tiling::kColumns), bytes);
      device.launch(kernel, grid.size(), Tiling::kThreads, kSharedBytes<Tiling>, p, operands, grads,
                    grid);
    };
    if constexpr (Tiling::kByKey) {
      std::swap(operands.held, operands.streamed);
      launch(attention_keys_kernel<Tiling, T>, grads.to.key.count, p.mask.key_tiles,
             std::max(p.key.depth, p.value.depth));
    } else {
      launch(attention_queries_kernel<Tiling, T>, p.query.count, p.mask.query_tiles,
             grads.to_bias ? 1 : p.key.depth);
    }
  });
}

template <class T>
void differentiate(const Call& call, Device& device, const Problem<T>& p,
                   const Gradients<T>& grads) {
  if (grads.parts) {
    for (int first = 0; first < p.batch && !device.planning(); first += grads.parts) {
      launch_gradient<Pass::kQueries>(call, device, p, grads, nullptr, first,
                                      std::min(grads.parts, p.batch - first));
    }
    return;
  }
  auto* terms =
      device.take<RowTerms>(int64_t{p.batch} * p.query.count * p.mask.query_tiles * kTile);
  const int splits = key_splits(p);
  Gradients<T> split = grads;
  for (Heads<T>* heads : {&split.to.key, &split.to.value}) {
    if (splits == 1) break;
    heads->count *= splits, heads->stride = heads->count * heads->depth;
    heads->data = device.take<T>(int64_t{p.batch} * heads->length * heads->stride);
  }
  if (device.planning()) return;
  launch_gradient<Pass::kQueries>(call, device, p, grads, terms, 0, p.batch);
  launch_gradient<Pass::kKeys>(call, device, p, split, terms, 0, p.batch);
  if (splits == 1) return;
  sum_splits(device, p.batch, split.to.key, grads.to.key);
  sum_splits(device, p.batch, split.to.value, grads.to.value);
}

}  // namespace on_cuda
}  // namespace kf
