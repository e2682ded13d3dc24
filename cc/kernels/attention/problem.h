// The operands of attention, which its three kernels share.
//
// `query`, `key` and `value` are (batch, length, heads, depth). Without the last two, `query` holds
// all three along its heads, as one GEMM writes them, and `key_heads` says how many the keys have.
#pragma once

#include "kernels/attention/dropout.h"
#include "kernels/attention/tile_mask.h"

namespace kf {
inline namespace KF_PLATFORM {

constexpr int kDeepestHead = 256;

// A masked score. It is finite, so that a row of nothing else has weights too.
constexpr float kMasked = -1e38f;

inline Kernel declare_attention(const char* name, std::vector<Operand> more,
                                std::vector<Operand> outputs) {
  std::vector<Operand> inputs = {{"query"},
                                 optional("key"),
                                 optional("value"),
                                 optional("bias", Role::kWide),
                                 optional("states", Role::kByte),
                                 optional("bits", Role::kByte),
                                 optional("seed", Role::kInt64)};
  inputs.insert(inputs.end(), more.begin(), more.end());
  return {name,
          inputs,
          outputs,
          {"key_heads", "scale", "soft_cap", "rate", "left", "right", "empty_row", "tf32"}};
}

// Any size may be kUnknown.
struct AttentionSizes {
  explicit AttentionSizes(const Call& call) {
    const Shape any(4, kUnknown);
    for (const char* name : {"query", "key", "value"}) call.expect(name, any);
    const Shape& query = call.shape("query");
    const Shape& key = call.has("key") ? call.shape("key") : query;
    batch = query[0], queries = query[1], keys = key[1], depth = query[3];
    key_heads = call.has("key") ? key[2] : call.integer("key_heads");
    require(query[2] > 0 && key_heads > 0 && key_heads < 1 << 16 && query[2] < 1 << 16,
            "The heads must be known, and from 1 to 2^16. Received: ", query[2], " and ",
            key_heads);
    heads = call.has("key") ? query[2] : query[2] - 2 * key_heads;
    value_depth = call.has("value") ? call.shape("value")[3] : depth;
  }

  Shape scores() const { return {batch, heads, queries, keys}; }
  Shape output() const { return {batch, queries, heads, value_depth}; }
  Shape statistics() const { return {batch, heads, queries, 2}; }

  int64_t batch, queries, keys, heads, key_heads, depth, value_depth;
};

inline AttentionSizes infer_attention(const Call& call) {
  const AttentionSizes sizes(call);
  require(call.has("key") == call.has("value"), "`key` and `value` must come together");
  call.expect("key", {sizes.batch, sizes.keys, sizes.key_heads, sizes.depth});
  call.expect("value", {sizes.batch, sizes.keys, sizes.key_heads, kUnknown});
  require(sizes.heads > 0 && sizes.heads % sizes.key_heads == 0,
          "The keys' heads must divide the queries'. Received: ", sizes.key_heads, " and ",
          sizes.heads);
  for (int64_t depth : {sizes.depth, sizes.value_depth}) {
    require(depth > 0 && depth <= kDeepestHead && depth % 8 == 0,
            "A head's depth must be a multiple of 8, up to 256. Received: ", depth);
  }
  const int64_t longest = std::max(sizes.queries, sizes.keys);
  require(longest < 1 << 24 && sizes.batch < Band::kLongest &&
              sizes.batch * sizes.heads < (1 << 28) / (tiles_in(longest) + 2),
          "The scores are too large. Received: shape ", sizes.scores());
  expect_broadcast(call, "bias", sizes.scores());
  require(call.has("states") == call.has("bits"), "`states` and `bits` must come together");
  if (call.has("states")) {
    call.expect("states", {kUnknown, kUnknown, tiles_in(sizes.queries), tiles_in(sizes.keys)});
    expect_broadcast(call, "states", {sizes.batch, sizes.heads, kUnknown, kUnknown});
    Shape bits = call.shape("states");
    bits.push_back(4 * TileMask::kTileWords);
    call.expect("bits", bits);
  }
  expect_dropout(call);
  return sizes;
}

// Some neighbouring heads of a tensor.
template <class T>
struct Heads {
  KF_INLINE T* row(int batch, int head, int position) const {
    return data + (int64_t{batch} * length + position) * stride + head * depth;
  }

  T* data;
  int length, count, depth, stride;
};

template <class T>
Heads<T> heads_of(const Call& call, const std::string& name, int first = 0, int count = 0) {
  const Shape& shape = call.shape(name);
  T* data = call.data<T>(name);
  return {data ? data + first * shape[3] : data, int(shape[1]), count ? count : int(shape[2]),
          int(shape[3]), int(shape[2] * shape[3])};
}

// The queries, keys and values, or with the prefix "grad_" their gradients.
template <class T>
struct Projections {
  Projections() = default;
  Projections(const Call& call, const std::string& prefix) {
    const AttentionSizes sizes(call);
    auto part = [&](const char* name, int first) {
      return call.has("key") ? heads_of<T>(call, prefix + name)
                             : heads_of<T>(call, prefix + "query", first, sizes.key_heads);
    };
    query = heads_of<T>(call, prefix + "query", 0, sizes.heads);
    key = part("key", sizes.heads);
    value = part("value", sizes.heads + sizes.key_heads);
  }

  Heads<T> query = {}, key = {}, value = {};
};

// A weight is exp((score - reference) * Logits::unit - log_sum). The two terms stay apart, since a
// huge score would swamp the second.
template <class A>
struct alignas(2 * sizeof(A)) RowStatistics {
  A reference, log_sum;
};

// Turns a product of a query and a key into a score: scaled, capped and then biased. Plain ones
// stay as they are, because the exponential takes their scale for nothing.
template <class A>
struct Logits {
  explicit Logits(const Call& call)
      : bias(call.data<A>("bias")),
        strides(call.shape("bias")),
        scale(call.real("scale")),
        cap(call.real("soft_cap")),
        is_plain(!call.has("bias") && cap == 0 && scale > 0x1p-30 && scale < 0x1p30),
        unit(is_plain ? scale : 1),
        into_cap(cap == 0 ? 0 : 2 * scale / cap) {}

  struct Score {
    A value, slope;  // of the cap
  };

  // It has no branch, so that a loop over it overlaps its steps.
  template <bool kMayCap = true>
  KF_INLINE Score modified(A product, A added) const {
    Score score = {product * scale, 1};
    if constexpr (kMayCap) {
      const A tanh = 2 * sigmoid(product * into_cap) - 1;
      score = {cap == 0 ? score.value : cap * tanh, cap == 0 ? 1 : 1 - tanh * tanh};
    }
    score.value += added;
    // Adding the lowest finite number is a common way to mask, and must differ from kMasked.
    score.value = score.value == -A(INFINITY) ? kMasked : at_least<A>(score.value, kMasked / 2);
    return score;
  }

  const A* bias;
  ScoreStrides strides;
  A scale, cap;
  bool is_plain;
  A unit, into_cap;
};

template <class T>
struct Problem : Projections<const T> {
  using A = Wide<T>;

  explicit Problem(const Call& call)
      : Projections<const T>(call, ""),
        batch(call.shape("query")[0]),
        group(this->query.count / this->key.count),
        mask(call, this->query.length, this->key.length),
        logits(call),
        dropout(call),
        out(heads_of<T>(call, "out")),
        statistics(call.data<RowStatistics<A>>("statistics")) {
    require(call.aligned(), "The operands of attention must start on 16-byte boundaries");
    const EmptyRow empty = EmptyRow(call.integer("empty_row"));
    if (this->key.length == 0 || empty == EmptyRow::kZeros) return;
    empty_weight = empty == EmptyRow::kMean ? A(1) / this->key.length : A(NAN);
  }

  KF_INLINE int64_t row_index(int batch, int head, int query) const {
    return (int64_t{batch} * this->query.count + head) * this->query.length + query;
  }

  // What a row's exponentials are multiplied by to give its weights.
  KF_INLINE A normalizer(A reference, A sum) const {
    return reference == kMasked && sum == sum ? empty_weight : 1 / sum;
  }

  int batch, group;
  TileMask mask;
  Logits<A> logits;
  AttentionDropout<A> dropout;
  Heads<T> out;
  RowStatistics<A>* statistics;
  A empty_weight = 0;
};

// What the backward pass has besides. It gives either `to` or `to_bias`, to which sample b adds as
// number b % `parts`.
template <class T>
struct Gradients {
  Heads<const T> upstream;
  Projections<T> to = {};
  Wide<T>* to_bias = nullptr;
  int parts = 0;
};

}  // namespace KF_PLATFORM
}  // namespace kf
