// A loop that goes over each group of each sample twice: it takes sums, and then uses them.
//
// for_groups(call, device, functor) takes a functor that extends GroupFunctor. An `index` is into a
// [samples, channels] array. The functor has:
//
//   kSums, kTerms                       how many of either each channel has
//   prepare<V>(index)                   returns the constants of both passes
//   digest(at, constants, operands, sums, writes)
//                                       the first pass, for one vector of each source. It may
//                                       replace the operand before the last, for the second pass
//   channel(index)                      returns what the next three need to know of a channel
//   settle(channel, sums)               returns what it gives to its group, a Settled
//   merge(settled)                      returns the group's totals, from all its channels
//   terms(channel, settled, totals, records)
//                                       returns its terms, and may record its outputs
//   write(at, constants, terms, operands)
//                                       the second pass
#pragma once

#include "kernels/core/compensated.h"
#include "kernels/memory_bound/samples.h"

namespace kf {
inline namespace KF_PLATFORM {

// The rows of group norm's coefficients are batch norm's first five, for each channel of each
// sample.
constexpr int kGroupRows = kInvStd + 1;

// Checks x and its groups, and returns the shape of coefficients with so many rows.
inline Shape infer_groups(const Call& call, int rows) {
  const Shape shape = Samples::infer(call.shape("x"));
  const int64_t groups = call.integer("groups"), width = shape.back();
  require(groups > 0 && width != 0 && (width == kUnknown || width % groups == 0),
          "`groups` must divide the channels. Received: ", groups, " groups of ", width,
          " channels");
  return {rows, shape[0], width};
}

// It reads kCount tensors of the shape of x. Only the last may be null, or be needed by the first
// pass alone.
template <class T, int kCount>
struct GroupFunctor {
  using Element = T;
  static constexpr int kSources = kCount;
  template <int V>
  using Operands = Lanes<Packed<T, V>, kCount>;

  GroupFunctor(const Call& call, const Lanes<const T*, kCount>& sources, bool keeps_last)
      : samples(call.shape("x")),
        size(call.shape("x").back() / call.integer("groups")),
        pixel_share(1.0 / std::max<int64_t>(samples.pixels, 1)),
        channel_share(1.0 / size),
        sources(sources),
        keeps_last(keeps_last),
        coefficients(call.data<Wide<T>>("coefficients")),
        activation(call, /*has_alphas=*/false) {}

  KF_INLINE int64_t offset(int64_t pixel, int index) const {
    const auto [row, channel] = samples.locate(pixel, index);
    return row * samples.channels.divisor + channel;
  }

  KF_INLINE bool has(int source) const { return source < kCount - 1 || sources[source]; }

  template <int V>
  KF_INLINE Operands<V> read(int64_t at) const {
    Operands<V> operands = {};
    KF_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) operands[i] = fetch<V>(sources[i] + at);
    }
    return operands;
  }

  Samples samples;
  int size;  // of a group
  Wide<T> pixel_share, channel_share;
  Lanes<const T*, kCount> sources;
  bool keeps_last;
  Wide<T>* coefficients;
  AnyActivation<Wide<T>> activation;
};

// Either pass as a functor of Samples::run.
template <class Functor, bool kWrites>
struct GroupPass {
  using A = Wide<typename Functor::Element>;
  static constexpr int kSums = kWrites ? 0 : Functor::kSums, kRows = Functor::kSources > 2 ? 2 : 4;

  template <int V>
  KF_INLINE auto prepare(int index) const {
    struct {
      typename Functor::template Constants<V> own;
      Lanes<Lanes<A, V>, Functor::kTerms> terms;
    } found = {functor.template prepare<V>(index), {}};
    KF_UNROLL
    for (int i = 0; i < kWrites * Functor::kTerms; ++i) {
      found.terms[i] = load<V>(terms + i * functor.samples.count + index);
    }
    return found;
  }

  template <int V>
  KF_INLINE auto read(int64_t pixel, int index) const {
    return functor.template read<V>(functor.offset(pixel, index));
  }

  template <int V, class Constants, class Operands>
  KF_INLINE void apply(int64_t pixel, int index, const Constants& constants, Operands operands,
                       Lanes<A, V>* sums) const {
    const int64_t at = functor.offset(pixel, index);
    Lanes<A, V> unused[Functor::kSums] = {};
    functor.template digest<V>(at, constants.own, operands, kWrites ? unused : sums, kWrites);
    if constexpr (kWrites) functor.template write<V>(at, constants.own, constants.terms, operands);
  }

  Functor functor;
  const A* terms;
};

// Each pass reads memory. That serves any shape, and fills a GPU with a single sample.
template <class Functor>
void in_two_passes(const Call& call, Device& device, const Functor& functor) {
  using T = typename Functor::Element;
  const int count = functor.samples.count;
  auto* settled = device.take<typename Functor::Settled>(count);
  Wide<T>* terms = device.take<Wide<T>>(Functor::kTerms * count);
  auto settle = KF_LAMBDA(int index, const Lanes<double, Functor::kSums>& totals) {
    Lanes<Wide<T>, Functor::kSums> sums;
    for (int s = 0; s < Functor::kSums; ++s) sums[s] = totals[s];
    settled[index] = functor.settle(functor.channel(index), sums);
  };
  auto merge = KF_LAMBDA(int64_t group) {
    const int first = group * functor.size;
    const auto totals = functor.merge(settled + first);
    for (int index = first; index < first + functor.size; ++index) {
      const auto found = functor.terms(functor.channel(index), settled[index], totals, true);
      for (int i = 0; i < Functor::kTerms; ++i) terms[i * count + index] = found[i];
    }
  };
  const GroupPass<Functor, false> adding = {functor, nullptr};
  device.finish<Functor::kSums>(functor.samples.template run<T>(device, call.aligned(), adding),
                                settle);
  device.for_each(count / functor.size, merge);
  functor.samples.template run<T>(device, call.aligned(), GroupPass<Functor, true>{functor, terms});
}

}  // namespace KF_PLATFORM
}  // namespace kf

#ifdef __CUDACC__
#include "kernels/sample/groups.cuh"
#else

namespace kf {
inline namespace on_cpu {

template <class Functor>
void for_groups(const Call& call, Device& device, const Functor& functor) {
  in_two_passes(call, device, functor);
}

}  // namespace on_cpu
}  // namespace kf

#endif
