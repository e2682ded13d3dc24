// activation(group_norm(x + x2 + shift) + shortcut). `shift`, `gamma` and `beta` have a number for
// each channel, of all samples or of each.
//
// The output `total` is the sum that was normalised, which `x2` implies. The coefficients are for
// that, or else for x, so that a shift alone costs no pass.
#include "kernels/norm/measure.h"
#include "kernels/sample/groups.h"

namespace kf {
namespace {

template <class A>
struct PerChannel {
  PerChannel(const Call& call, const char* name)
      : data(call.data<A>(name)), varies(call.shape(name).rank() == 2) {}

  template <int V>
  KF_INLINE Lanes<A, V> at(const Samples& samples, int index) const {
    if (!data) return {};
    return load<V>(data + (varies ? index : samples.locate(0, index).channel));
  }

  const A* data;
  bool varies;
};

// The sums are those of Measure, about each sample's middle pixel.
template <class T>
struct NormalizeGroups : GroupFunctor<T, 2> {
  using A = Wide<T>;
  // The mean has more bits than a value, so that the difference of two is accurate.
  struct Settled {
    CompensatedSum<A> mean;
    A variance;
  };
  static constexpr int kSums = 2, kTerms = 3;

  explicit NormalizeGroups(const Call& call)
      : GroupFunctor<T, 2>(call,
                           {call.data<T>("x"), call.data<T>(call.has("x2") ? "x2" : "shortcut")},
                           call.has("shortcut")),
        shift(call, "shift"),
        gamma(call, "gamma"),
        beta(call, "beta"),
        out(call.data<T>("out")),
        total(call.data<T>("total")),
        epsilon(call.real("epsilon")) {}

  template <int V>
  struct Constants {
    Lanes<A, V> shift, middle;
  };

  template <int V>
  KF_INLINE Constants<V> prepare(int index) const {
    Constants<V> constants = {shift.template at<V>(this->samples, index), {}};
    const auto middle = this->template read<V>(this->offset(this->samples.pixels / 2, index));
    constants.middle = unpack(input(constants, middle));
    return constants;
  }

  template <int V>
  KF_INLINE Packed<T, V> input(const Constants<V>& constants,
                               const Lanes<Packed<T, V>, 2>& operands) const {
    if (!total) return operands[0];
    auto sum = unpack(operands[0]);
    const auto other = unpack(operands[1]);
    KF_LANES (i, V) sum[i] = sum[i] + constants.shift[i] + other[i];
    return pack<T>(sum);
  }

  template <int V>
  KF_INLINE void digest(int64_t at, const Constants<V>& constants, Lanes<Packed<T, V>, 2>& operands,
                        Lanes<A, V>* sums, bool writes) const {
    operands[0] = input(constants, operands);
    if (total && writes) put(total + at, operands[0]);
    Measure<T>::add(constants.middle, unpack(operands[0]), sums);
  }

  // `pending` is what the tensor that the coefficients are for still lacks.
  struct Channel {
    int index;
    A middle, pending, gamma, beta;
  };

  KF_INLINE Channel channel(int index) const {
    auto of = [&](const PerChannel<A>& x) { return x.template at<1>(this->samples, index)[0]; };
    const A middle = this->samples.pixels ? prepare<1>(index).middle[0] : 0;
    return {index, middle, total ? 0 : of(shift), of(gamma), of(beta)};
  }

  KF_INLINE Settled settle(const Channel& channel, const Lanes<A, 2>& sums) const {
    const A drift = sums[0] * this->pixel_share;
    Settled own = {{channel.middle}, sums[1] * this->pixel_share - drift * drift};
    own.mean += channel.pending, own.mean += drift;
    return own;
  }

  // Taken about the first channel's, the mean of a constant group is exact.
  KF_INLINE Settled merge(const Settled* channels) const {
    CompensatedSum<A> drift = {}, squares = {}, mean = channels[0].mean;
    for (int i = 1; i < this->size; ++i) drift += channels[i].mean - mean;
    mean += drift.value() * this->channel_share;
    for (int i = 0; i < this->size; ++i) {
      const A moved = channels[i].mean - mean;
      squares += channels[i].variance + moved * moved;
    }
    return {mean, squares.value() * this->channel_share};
  }

  KF_INLINE Lanes<A, 3> terms(const Channel& channel, const Settled& own, const Settled& group,
                              bool records) const {
    const A inv_std = 1 / std::sqrt(at_least<A>(group.variance, 0) + epsilon);
    const A scale = channel.gamma * inv_std, offset = channel.beta;
    const A center = group.mean - CompensatedSum<A>{channel.pending}, drift = own.mean - group.mean;
    const A rows[kGroupRows] = {center, scale, offset, drift, inv_std};
    KF_UNROLL
    for (int row = 0; row < kGroupRows; ++row) {
      if (records) this->coefficients[row * this->samples.count + channel.index] = rows[row];
    }
    return {center, scale, offset};
  }

  template <int V>
  KF_INLINE void write(int64_t at, const Constants<V>&, const Lanes<Lanes<A, V>, 3>& terms,
                       const Lanes<Packed<T, V>, 2>& operands) const {
    auto z = View<T>::normalized(Affine<A, V>{terms[0], terms[1], terms[2]}, unpack(operands[0]));
    if (this->keeps_last) {
      const auto other = unpack(operands[1]);
      KF_LANES (i, V) z[i] += other[i];
    }
    store(out + at, this->activation.forward(z, 0));
  }

  PerChannel<A> shift, gamma, beta;
  T *out, *total;
  A epsilon;
};

struct GroupNorm {
  static Kernel declare() {
    return {"GroupNorm",
            {{"x"},
             optional("x2"),
             optional("shift", Role::kWide),
             {"gamma", Role::kWide},
             {"beta", Role::kWide},
             optional("shortcut")},
            {{"out"}, {"total"}, {"coefficients", Role::kWide}},
            {"groups", "epsilon", "activation", "slope", "ceiling", "passes_zero", "want_total"}};
  }

  static void infer(Call& call) {
    call.produce("coefficients", infer_groups(call, kGroupRows));
    const Shape& x = call.shape("x");
    for (const char* name : {"shift", "gamma", "beta"}) {
      call.expect(name, call.shape(name).rank() == 2 ? Shape{x[0], x.back()} : Shape{x.back()});
    }
    for (const char* name : {"x2", "shortcut"}) call.expect(name, x);
    call.produce("out", x);
    if (!call.has("x2") && !call.integer("want_total")) return;
    require(!call.has("shortcut"), "`shortcut` comes with neither `x2` nor `total`");
    call.produce("total", x);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    for_groups(call, device, NormalizeGroups<T>(call));
  }
};

const Register<GroupNorm> group_norm;

}  // namespace
}  // namespace kf
