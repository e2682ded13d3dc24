// Both passes of attention on a CPU.
#pragma once

#include "kernels/attention/cpu_tiles.h"

namespace kf {
inline namespace on_cpu {

// Computes one tile of a head's output. The queries lie along the vectors, so that the softmax adds
// whole vectors.
template <class T>
void attend_tile(const Problem<T>& p, int batch, int head, int query_tile) {
  using A = Wide<T>;
  Matrix<A> queries(p.query.depth, kTile), keys(kTile, p.key.depth);
  Matrix<A> values(kTile, p.value.depth), out(kTile, p.value.depth);
  queries.template load<true>(p.query, batch, head, query_tile);
  const HeadDraws draws = p.dropout.draws(batch, head);
  const A unit = p.logits.unit;
  A reference[kTile], sum[kTile] = {}, top[kTile];
  std::fill_n(reference, kTile, kMasked);
  ScoreTile<T, true> tile(p);
  for (int key_tile = 0; key_tile < p.mask.key_tiles; ++key_tile) {
    if (!tile.move_to(batch, head, query_tile, key_tile)) continue;
    keys.load(p.key, batch, head / p.group, key_tile);
    values.load(p.value, batch, head / p.group, key_tile);
    tile.compute(keys, queries);
    std::copy_n(reference, kTile, top);
    for (int key = 0; key < tile.keys; ++key) {
      const A* row = tile.scores[key];
      KF_LANES (i, kTile) top[i] = row[i] > top[i] ? row[i] : top[i];
    }
    for (int query = 0; query < tile.queries; ++query) {
      if (top[query] == reference[query]) continue;
      const A shrink = exp_of_negative((reference[query] - top[query]) * unit);
      reference[query] = top[query], sum[query] *= shrink;
      out.store(query, shrink, out[query], out.width);
    }
    A own[kTile] = {};
    for (int key = 0; key < tile.keys; ++key) {
      A* row = tile.scores[key];
      KF_LANES (i, kTile) own[i] += row[i] = exp_of_negative((row[i] - top[i]) * unit);
      if (!draws.threshold) continue;
      KF_LANES (i, kTile)
        row[i] = draws.keeps(tile.first_query + i, tile.first_key + key) ? row[i] : 0;
    }
    KF_LANES (i, kTile) sum[i] += own[i];
    add_product<true>(out[0], tile.scores, values, tile.queries, tile.keys);
  }
  for (int i = 0, query = query_tile * kTile; i < kTile && query < p.query.length; ++i, ++query) {
    const A normalizer = p.normalizer(reference[i], sum[i]);
    out.store(i, normalizer / p.dropout.kept, p.out.row(batch, head, query), p.out.depth);
    p.statistics[p.row_index(batch, head, query)] = {reference[i], -std::log(normalizer)};
  }
}

template <class T>
void attend(const Call&, Device& device, const Problem<T>& p) {
  const int64_t tiles = p.mask.query_tiles, heads = p.query.count;
  device.for_ranges(p.batch * heads * tiles, 1, [&](int64_t task, int64_t) {
    attend_tile(p, task / tiles / heads, task / tiles % heads, task % tiles);
  });
}

// Turns a tile's scores into the weights after dropout, and dP into dS.
template <class T, class A>
void differentiate_tile(ScoreTile<T, false>& tile, Matrix<A>& grads, const A* deltas, A* to_bias) {
  const Problem<T>& p = tile.problem;
  const HeadDraws draws = p.dropout.draws(tile.batch, tile.head);
  const A unit = p.logits.unit, gain = 1 / p.dropout.kept;
  A factors[kTile];
  std::fill_n(factors, kTile, 1);
  for (int row = 0, query = tile.first_query; row < tile.queries; ++row, ++query) {
    const auto own = p.statistics[p.row_index(tile.batch, tile.head, query)];
    A *scores = tile.scores[row], *grad = grads[row];
    const A delta = deltas[query], *slopes = tile.slopes[row];
    if (draws.threshold) {
      KF_LANES (i, kTile) factors[i] = draws.keeps(query, tile.first_key + i) ? gain : 0;
    }
    KF_LANES (i, kTile) {
      const A weight = exp_of_negative((scores[i] - own.reference) * unit - own.log_sum);
      grad[i] = scores[i] == kMasked ? 0 : weight * (grad[i] * factors[i] - delta);
      scores[i] = weight * factors[i];
    }
    if (to_bias) {
      KF_LANES (i, tile.keys)
        to_bias[int64_t{query} * p.key.length + tile.first_key + i] += grad[i];
    }
    if (p.logits.cap != 0) {
      KF_LANES (i, tile.keys) grad[i] *= slopes[i];
    }
  }
}

// Computes all gradients of one head of keys, and of the heads of queries that share it.
template <class T>
void differentiate_group(const Problem<T>& p, const Gradients<T>& grads, int batch, int key_head) {
  using A = Wide<T>;
  const int depth = p.key.depth, value_depth = p.value.depth, first_head = key_head * p.group;
  const int64_t length = p.mask.query_tiles * kTile;
  Matrix<A> queries(kTile, depth), keys(kTile, depth), upstream(kTile, value_depth);
  Matrix<A> keys_across(depth, kTile), values_across(value_depth, kTile), to_scores(kTile, kTile);
  Matrix<A> to_queries(p.group * length, depth), to_keys(kTile, depth),
      to_values(kTile, value_depth);
  Matrix<A> deltas(p.group, length);
  for (int member = 0; member < p.group; ++member) {
    for (int query = 0; query < p.query.length; ++query) {
      const T* grad = grads.upstream.row(batch, first_head + member, query);
      const T* out = p.out.row(batch, first_head + member, query);
      for (int i = 0; i < value_depth; ++i) deltas[member][query] += widen(grad[i]) * widen(out[i]);
    }
  }
  auto store = [&](Matrix<A>& from, int64_t row, A factor, const Heads<T>& to, int head, int at) {
    if (at < to.length) from.store(row, factor, to.row(batch, head, at), to.depth);
  };
  ScoreTile<T, false> tile(p);
  for (int key_tile = 0; key_tile < p.mask.key_tiles; ++key_tile) {
    keys.load(p.key, batch, key_head, key_tile);
    keys_across.template load<true>(p.key, batch, key_head, key_tile);
    values_across.template load<true>(p.value, batch, key_head, key_tile);
    to_keys.clear(), to_values.clear();
    for (int i = 0; i < p.group * p.mask.query_tiles; ++i) {
      const int member = i / p.mask.query_tiles, query_tile = i % p.mask.query_tiles;
      const int head = first_head + member;
      if (!tile.move_to(batch, head, query_tile, key_tile)) continue;
      queries.load(p.query, batch, head, query_tile);
      upstream.load(grads.upstream, batch, head, query_tile);
      tile.compute(queries, keys_across);
      to_scores.clear();
      add_product<false>(to_scores[0], upstream, values_across, tile.queries, value_depth);
      A* to_bias = grads.to_bias;
      if (to_bias) to_bias += p.row_index(batch % grads.parts, head, 0) * p.key.length;
      differentiate_tile(tile, to_scores, deltas[member], to_bias);
      if (to_bias) continue;
      add_product<true>(to_values[0], tile.scores, upstream, tile.keys, tile.queries);
      add_product<true>(to_keys[0], to_scores, queries, tile.keys, tile.queries);
      add_product<false>(to_queries[int64_t{i} * kTile], to_scores, keys, tile.queries, tile.keys);
    }
    for (int i = 0; i < kTile; ++i) {
      store(to_keys, i, p.logits.scale, grads.to.key, key_head, key_tile * kTile + i);
      store(to_values, i, 1, grads.to.value, key_head, key_tile * kTile + i);
    }
  }
  for (int64_t i = 0; i < p.group * length; ++i) {
    store(to_queries, i, p.logits.scale, grads.to.query, first_head + i / length, i % length);
  }
}

// A task takes all the samples that add to one part of the bias's gradient.
template <class T>
void differentiate(const Call&, Device& device, const Problem<T>& p, const Gradients<T>& grads) {
  const int64_t parts = grads.parts ? grads.parts : p.batch, heads = p.key.count;
  device.for_ranges(parts * heads, 1, [&](int64_t task, int64_t) {
    for (int batch = task / heads; batch < p.batch; batch += parts) {
      differentiate_group(p, grads, batch, task % heads);
    }
  });
}

}  // namespace on_cpu
}  // namespace kf
