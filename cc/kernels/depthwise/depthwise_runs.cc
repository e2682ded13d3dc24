// A depthwise convolution with any window, and its two gradients. They have no prologue or
// epilogue. Of `x` in the data gradient and `weight` in the weight's, only the shape is read.
#include "kernels/depthwise/runs.h"

namespace kf {
namespace {

constexpr int kRunPixels = kStrip + kRunTaps - 1;

template <class T>
struct CorrelateStrip {
  using A = Wide<T>;
  static constexpr int kSums = 0, kRows = 1;

  template <int V>
  KF_INLINE int prepare(int) const {
    return 0;
  }

  template <int V>
  KF_INLINE StripStart read(int64_t index, int) const {
    return sweeps[index];
  }

  template <int V>
  KF_INLINE void apply(int64_t, int channel, int, const StripStart& at, Lanes<A, V>*) const {
    const Sweep &z = sweeps.z, &y = sweeps.y, &x = sweeps.x;
    Lanes<A, V> totals[kStrip] = {};
    for (Run plane = z.taps(at.z); plane.count > 0; plane = plane.from(1)) {
      if (!inside(plane.start, z.sources)) continue;
      for (Run row = y.taps(at.y); row.count > 0; row = row.from(1)) {
        if (!inside(row.start, y.sources)) continue;
        const T* pixels = source + sweeps.source_row(at.image, plane.start, row.start) + channel;
        const A* taps =
            weight + (plane.tap * y.size + row.tap) * x.size * sweeps.channels + channel;
        for (int phase = 0; phase < x.phases; ++phase) {
          for (Run run = x.run(at.x, phase); run.count > 0; run = run.from(kRunTaps)) {
            add_run(pixels, taps, run, totals);
          }
        }
      }
    }
    T* to = target + sweeps.target_row(at) + channel;
    KF_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      const int column = at.x + i * x.spacing;
      if (column < x.targets) store(to + int64_t{column} * sweeps.channels, totals[i]);
    }
  }

  template <int V>
  KF_INLINE void add_run(const T* row, const A* taps, const Run& run, Lanes<A, V>* totals) const {
    const auto pixels = load_pixels<kRunPixels, V>(row, sweeps.x.sources, sweeps.channels,
                                                   run.start, run.step, kStrip + run.count - 1);
    int tap = run.tap * sweeps.channels;
    auto next = load<V>(taps + tap);
    KF_UNROLL
    for (int m = 0; m < kRunTaps; ++m) {
      if (m >= run.count) break;
      const auto factor = next;
      tap += run.tap_step * sweeps.channels;
      if (m + 1 < kRunTaps && m + 1 < run.count) next = load<V>(taps + tap);
      KF_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        KF_LANES (c, V) totals[i][c] = std::fma(pixels[i + m][c], factor[c], totals[i][c]);
      }
    }
  }

  Sweeps sweeps;
  const T* source;
  const A* weight;
  T* target;
};

// Each run of the window, cut to what a thread holds, has columns of its own for its channels.
template <class T>
struct SumRun {
  using A = Wide<T>;
  static constexpr int kSums = kRunTaps, kRows = 1;

  struct Column {
    int plane, row, phase, first, channel;
  };

  KF_ANYWHERE int pieces() const {
    return ceil_div(ceil_div(sweeps.x.size, sweeps.x.stride), kRunTaps);
  }
  int columns() const {
    return sweeps.z.size * sweeps.y.size * sweeps.x.phases * pieces() * sweeps.channels;
  }

  template <int V>
  KF_INLINE Column prepare(int column) const {
    const int piece = column / sweeps.channels, run = piece / pieces(), row = run / sweeps.x.phases;
    return {row / sweeps.y.size, row % sweeps.y.size, run % sweeps.x.phases,
            piece % pieces() * kRunTaps, column % sweeps.channels};
  }

  template <int V>
  KF_INLINE StripStart read(int64_t index, int) const {
    return sweeps[index];
  }

  template <int V>
  KF_INLINE void apply(int64_t, int, const Column& own, const StripStart& at,
                       Lanes<A, V>* sums) const {
    const Sweep &z = sweeps.z, &y = sweeps.y, &x = sweeps.x;
    const int plane = z.taps(at.z).from(own.plane).start, row = y.taps(at.y).from(own.row).start;
    if (!inside(plane, z.sources) || !inside(row, y.sources)) return;
    const Run run = x.run(at.x, own.phase).from(own.first);
    const auto grads = load_pixels<kStrip, V>(grad + sweeps.target_row(at) + own.channel, x.targets,
                                              sweeps.channels, at.x, x.spacing, kStrip);
    const auto pixels = load_pixels<kRunPixels, V>(
        input + sweeps.source_row(at.image, plane, row) + own.channel, x.sources, sweeps.channels,
        run.start, run.step, kStrip + run.count - 1);
    KF_UNROLL
    for (int m = 0; m < kRunTaps; ++m) {
      if (m >= run.count) break;
      // In 32 bits, one running sum over all strips would round more than its terms do.
      Lanes<A, V> total = sizeof(T) == 2 ? sums[m] : Lanes<A, V>{};
      KF_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        if (at.x + i * x.spacing >= x.targets) continue;  // whose zero would spread a NaN
        KF_LANES (c, V) total[c] = std::fma(pixels[i + m][c], grads[i][c], total[c]);
      }
      KF_LANES (c, V) sums[m][c] = sizeof(T) == 2 ? total[c] : sums[m][c] + total[c];
    }
  }

  Sweeps sweeps;
  const T *input, *grad;
};

template <bool kBackward>
struct DepthwiseCorrelation {
  static Kernel declare() {
    const Operand weight = {"weight", Role::kWide};
    if (!kBackward) return {"DepthwiseFprop", {{"x"}, weight}, {{"out"}}, Sweeps::attributes()};
    return {"DepthwiseDgrad", {{"grad"}, weight, {"x"}}, {{"out"}}, Sweeps::attributes()};
  }

  static void infer(Call& call) {
    const Shape shape = convolved_shape(call);
    if (kBackward) call.expect("grad", shape);
    call.produce("out", kBackward ? call.shape("x") : shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const CorrelateStrip<T> functor = {Sweeps(call, kBackward),
                                       call.data<T>(kBackward ? "grad" : "x"),
                                       call.data<Wide<T>>("weight"), call.data<T>("out")};
    for_runs<T>(call, device, functor.sweeps.channels, functor);
  }
};

struct DepthwiseWgrad {
  static Kernel declare() {
    return {"DepthwiseWgrad",
            {{"x"}, {"grad"}, {"weight", Role::kWide}},
            {{"grad_weight", Role::kWide}},
            Sweeps::attributes()};
  }

  static void infer(Call& call) {
    call.expect("grad", convolved_shape(call));
    call.produce("grad_weight", call.shape("weight"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const SumRun<T> functor = {Sweeps(call, false), call.data<T>("x"), call.data<T>("grad")};
    const int columns = functor.columns();
    auto partials = for_runs<T>(call, device, columns, functor);
    partials.channels *= kRunTaps;  // each sum is finished by itself
    Wide<T>* grad_weight = call.data<Wide<T>>("grad_weight");
    auto write = KF_LAMBDA(int64_t at, const Lanes<double, 1>& total) {
      const Sweeps& sweeps = functor.sweeps;
      const auto own = functor.template prepare<1>(at % columns);
      const Run run = sweeps.x.run(0, own.phase).from(own.first + at / columns);
      const int tap = (own.plane * sweeps.y.size + own.row) * sweeps.x.size + run.tap;
      if (run.count > 0) grad_weight[tap * sweeps.channels + own.channel] = total[0];
    };
    device.finish<1>(partials, write);
  }
};

const Register<DepthwiseCorrelation<false>> depthwise_fprop;
const Register<DepthwiseCorrelation<true>> depthwise_dgrad;
const Register<DepthwiseWgrad> depthwise_wgrad;

}  // namespace
}  // namespace kf
