// Writes out_rectifier(weighting(upsampled(view)) + x2), as a tensor or as a slice of one.
//
// A concatenation is a call for each part. The first makes a tensor of `width` channels, and leaves
// the other parts' channels unset. Each later one is given that tensor as `into`.
//
// `moments` are those of what it writes. With a `seed`, the view goes through an RReLU.
//
// `dithers` makes the rounding to 16 bits unbiased. Rounding to the nearest would drop a view that
// is far smaller than `x2` from every row, and so from any sum over the rows.
#include "kernels/memory_bound/cells.h"
#include "kernels/memory_bound/view.h"
#include "kernels/norm/measure.h"
#include "kernels/pointwise/slopes.h"

namespace kf {
namespace {

// Rounds away from zero as often as the dropped bits say. The thresholds are a Weyl sequence.
template <class T>
KF_INLINE float dithered(float z, uint32_t row, uint32_t channel) {
  constexpr int kDropped = std::is_same_v<T, Half> ? 13 : 16;
  const uint32_t threshold = (row * 0x9e3779b9u + channel * 0x6a09e667u) >> (32 - kDropped);
  const uint32_t bits = (bit_cast<uint32_t>(z) + threshold) >> kDropped << kDropped;
  return z == z ? bit_cast<float>(bits) : z;
}

template <class T, bool kMeasures>
struct ActivateFunctor {
  using A = Wide<T>;
  static constexpr int kSums = 2 * kMeasures, kRows = kMeasures ? 2 : 4;

  template <int V>
  struct Operands {
    Packed<T, V> x, x2;
    Packed<uint8_t, V> kept;
  };

  // The sums are taken about the middle row.
  template <int V>
  struct Constants {
    Affine<A, V> affine;
    Lanes<A, V> shift;
  };

  ActivateFunctor(const Call& call, const Shape& shape)
      : view(call),
        slopes(call),
        middle(shape.rows() / 2),
        x2(call, "x2"),
        out(call, "into", "out"),
        cells(call, shape),
        weighting(call, shape),
        last(call, "out_"),
        dithers(call.integer("dithers")) {}

  template <int V>
  KF_INLINE Constants<V> prepare(int channel) const {
    Constants<V> constants = {view.template prepare<V>(channel)};
    if constexpr (kMeasures) {
      const auto z = value(middle, channel, constants.affine, read<V>(middle, channel));
      constants.shift = unpack(pack<T>(z));
    }
    return constants;
  }

  KF_INLINE void hint(int64_t row, int channel) const {
    if (cells.taps == 1) view.x.hint(row, channel);
    x2.hint(row, channel);
  }

  template <int V>
  KF_INLINE Operands<V> read(int64_t row, int channel) const {
    return {fetch<V>(view.x.at(cells.locate(row).cell, channel)), x2.template read<V>(row, channel),
            weighting.template read<V>(row, channel)};
  }

  template <int V>
  KF_INLINE Lanes<A, V> value(int64_t row, int channel, const Affine<A, V>& affine,
                              const Operands<V>& operands) const {
    auto z = view(affine, operands.x, channel);
    if (slopes.seed) z = leak(slopes, row * view.channels + channel, z, z);
    z = weighting(row, channel, operands.kept, z);
    if (x2.data) {
      const auto other = unpack(operands.x2);
      KF_LANES (i, V) z[i] += other[i];
      z = last.forward(z);
    }
    return z;
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int channel, const Constants<V>& constants,
                       const Operands<V>& operands, Lanes<A, V>* sums) const {
    auto z = value(row, channel, constants.affine, operands);
    if constexpr (sizeof(T) == 2 && !kMeasures) {
      if (dithers) {
        KF_LANES (i, V) z[i] = dithered<T>(z[i], row, channel + i);
      }
    }
    T* to = out.at(row, channel);
    kMeasures ? Measure<T>::store_and_add(to, constants.shift, z, sums) : store(to, z);
  }

  View<T> view;
  Slopes<T> slopes;
  int middle;
  Slice<T> x2, out;
  Cells cells;
  Weighting<A> weighting;
  Rectifier<A> last;  // which only a sum goes through
  bool dithers;
};

struct Activate {
  static Kernel declare() {
    return {"Activate",
            {{"x"},
             {"norm", Role::kWide},
             optional("factor", Role::kWide),
             optional("keep", Role::kByte),
             optional("x2"),
             optional("into"),
             optional("seed", Role::kInt64)},
            {update_of("out", "into"), {"moments", Role::kWide}},
            View<float>::with({"size0", "size1", "size2", "boost", "x2_start", "out_slope",
                               "out_ceiling", "out_passes_zero", "into_start", "width", "lower",
                               "upper", "want_moments", "dithers"})};
  }

  static Shape written_shape(const Call& call) {
    return expect_few_rows(Cells::finer(call, View<float>::infer(call)));
  }

  static void infer(Call& call) {
    const Shape shape = written_shape(call);
    Weighting<float>::infer(call, shape);
    expect_slice(call, "x2", shape);
    call.expect("seed", {2});
    require(!(call.integer("want_moments") && call.integer("dithers")),
            "It dithers only without `moments`");
    if (call.integer("want_moments")) call.produce("moments", {kNormRows, shape.back()});
    produce_slice(call, shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape shape = written_shape(call);
    keep_the_rest<T>(call, device, "out");
    if (!call.has("moments")) {
      return void(
          for_slices<T>(call, device, shape.rows(), ActivateFunctor<T, false>(call, shape)));
    }
    const ActivateFunctor<T, true> functor(call, shape);
    const T* sample =
        functor.out.data ? functor.out.data + int64_t{functor.middle} * functor.out.pitch : nullptr;
    finish_moments(call, device, for_slices<T>(call, device, shape.rows(), functor), sample,
                   shape.rows());
  }
};

const Register<Activate> activate;

}  // namespace
}  // namespace kf
