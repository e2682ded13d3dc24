// Batch norm, a rectifier that never falls and a max-pool in one pass, each way.
//
// The forward pass also keeps each window's winning input and its position. Batch norm's sums are
// then taken over the pooled tensor, and the backward pass here needs no search.
#include "kernels/core/window.h"
#include "kernels/norm/norm.h"

namespace kf {
namespace {

// kUsual fixes the window at 3x3 with stride 2, so that the loops unroll and their loads overlap.
template <bool kUsual>
struct Window {
  explicit Window(const Call& call) : h(call, 0), w(call, 1) {}
  KF_INLINE int size(const Axis& axis) const { return kUsual ? 3 : axis.size; }
  KF_INLINE int stride(const Axis& axis) const { return kUsual ? 2 : axis.stride; }
  Axis h, w;
};

struct Pixel {
  Pixel() = default;
  KF_INLINE Pixel(int64_t row, int height, int width) {
    const Division line = divide(row, width), picture = divide(line.quotient, height);
    image = picture.quotient, y = picture.remainder, x = line.remainder;
  }
  int64_t image;
  int y, x;
};

KF_INLINE int nearest(int i, int length) { return clamp(i, 0, length - 1); }

template <class T, bool kUsual>
struct PoolFunctor : Window<kUsual> {
  using A = Wide<T>;
  using Window<kUsual>::h, Window<kUsual>::w;
  static constexpr int kSums = 0, kRows = 1;

  explicit PoolFunctor(const Call& call)
      : Window<kUsual>(call),
        x(call.data<T>("x")),
        norm(call.data<A>("norm")),
        out(call.data<T>("out")),
        winners(call.data<T>("winners")),
        taps(call.data<uint8_t>("taps")),
        channels(call.shape("x").back()),
        rectifier(call) {}

  int64_t rows(int64_t images) const { return images * h.output * w.output; }

  template <int V>
  KF_INLINE Affine<A, V> prepare(int channel) const {
    return Affine<A, V>::of(norm, channels, channel);
  }

  template <int V>
  KF_INLINE Pixel read(int64_t row, int) const {
    return Pixel(row, h.output, w.output);
  }

  // A tap in the padding repeats the nearest pixel, which is in the window too, under its number.
  template <int V>
  KF_INLINE void apply(int64_t row, int channel, const Affine<A, V>& affine, const Pixel& pixel,
                       Lanes<A, V>*) const {
    const int top = pixel.y * this->stride(h) - h.before,
              left = pixel.x * this->stride(w) - w.before;
    const T* image = x + pixel.image * h.input * w.input * channels + channel;
    Lanes<A, V> best = {}, winner = {};
    Lanes<int, V> tap = {};
    KF_UNROLL
    for (int t = 0; t < this->size(h) * this->size(w); ++t) {
      const int y = nearest(top + t / this->size(w), h.input);
      const int column = nearest(left + t % this->size(w), w.input);
      const int number = (y - top) * this->size(w) + column - left;
      const auto input = load<V>(image + (int64_t{y} * w.input + column) * channels);
      KF_LANES (i, V) {
        const A z = affine(input[i], i);
        const bool wins = (t == 0) | (z > best[i]) | (z != z);
        best[i] = wins ? z : best[i];
        winner[i] = wins ? input[i] : winner[i];
        tap[i] = wins ? number : tap[i];
      }
    }
    const int64_t at = row * channels + channel;
    Lanes<uint8_t, V> bytes;
    KF_LANES (i, V) bytes[i] = tap[i];
    store(out + at, rectifier.forward(best));
    if (winners) store(winners + at, winner);
    if (taps) put(taps + at, bit_cast<Packed<uint8_t, V>>(bytes));
  }

  const T* x;
  const A* norm;
  T *out, *winners;
  uint8_t* taps;
  int channels;
  Rectifier<A> rectifier;
};

template <class T, bool kUsual>
struct PoolGradFunctor : Window<kUsual> {
  using A = Wide<T>;
  using Window<kUsual>::h, Window<kUsual>::w;
  static constexpr int kSums = 0, kRows = 1;

  explicit PoolGradFunctor(const Call& call)
      : Window<kUsual>(call),
        grad_z(call.data<T>("grad_z")),
        x(call.data<T>("x")),
        taps(call.data<uint8_t>("taps")),
        grad_x(call.data<T>("grad_x")),
        gradient(call, call.shape("grad_x")),
        cells_down(h.cells()),
        cells_across(w.cells()) {}

  int64_t rows(int64_t images) const { return images * cells_down * cells_across; }

  template <int V>
  KF_INLINE auto prepare(int channel) const {
    return gradient.template terms<V>(channel);
  }

  template <int V>
  KF_INLINE Pixel read(int64_t row, int) const {
    return Pixel(row, cells_down, cells_across);
  }

  // A row of this functor is a cell of stride x stride pixels, which share their windows. Each
  // pixel gathers from those that hold it, so that no two threads write one element.
  template <int V, class Constants>
  KF_INLINE void apply(int64_t, int channel, const Constants& terms, const Pixel& cell,
                       Lanes<A, V>*) const {
    const int high = this->stride(h), wide = this->stride(w), channels = gradient.channels;
    const int64_t pooled = cell.image * h.output * w.output * channels + channel;
    const int64_t image = cell.image * h.input * w.input * channels + channel;
    auto offset = [&](int y, int column, int height, int width) {
      return (int64_t{nearest(y, height)} * width + nearest(column, width)) * channels;
    };
    KF_UNROLL
    for (int pixel = 0; pixel < high * wide; ++pixel) {
      const int y = cell.y * high + pixel / wide - h.before,
                column = cell.x * wide + pixel % wide - w.before;
      const int64_t at = image + offset(y, column, h.input, w.input);
      const auto input = unpack(gradient.grad_beta ? fetch<V>(x + at) : Packed<T, V>{});
      Lanes<A, V> g = {};
      KF_UNROLL
      for (int tap_y = pixel / wide; tap_y < this->size(h); tap_y += high) {
        KF_UNROLL
        for (int tap_x = pixel % wide; tap_x < this->size(w); tap_x += wide) {
          const int out_y = cell.y - tap_y / high, out_x = cell.x - tap_x / wide;
          const int number = inside(out_y, h.output) & inside(out_x, w.output)
                                 ? tap_y * this->size(w) + tap_x
                                 : -1;
          const int64_t window = pooled + offset(out_y, out_x, h.output, w.output);
          const auto tap = bit_cast<Lanes<uint8_t, V>>(fetch<V>(taps + window));
          const auto share = load<V>(grad_z + window);
          KF_LANES (i, V) g[i] += tap[i] == number ? share[i] : 0;
        }
      }
      const auto result = pack<T>(gradient(terms, input, g));
      if (inside(y, h.input) & inside(column, w.input)) put(grad_x + at, result);
    }
  }

  const T *grad_z, *x;
  const uint8_t* taps;
  T* grad_x;
  NormGradient<A> gradient;
  int cells_down, cells_across;
};

template <class T, template <class, bool> class Functor>
void run_functor(const Call& call, Device& device, const Shape& shape) {
  auto run = [&](const auto& functor) {
    device.for_channels<T>(functor.rows(shape[0]), shape[3], call.aligned(), functor);
  };
  const Axis h(call, 0), w(call, 1);
  const bool usual = h.size == 3 && w.size == 3 && h.stride == 2 && w.stride == 2;
  if (shape.count() > 0) usual ? run(Functor<T, true>(call)) : run(Functor<T, false>(call));
}

struct NormalizePool {
  static Kernel declare() {
    return {"NormalizePool",
            {{"x"}, {"norm", Role::kWide}},
            {{"out"}, {"winners"}, {"taps", Role::kByte}},
            with_window({"slope", "ceiling", "passes_zero", "want_winners", "want_taps"})};
  }

  static void infer(Call& call) {
    const Shape pooled = windowed_shape(call);
    expect_norm(call, "norm", pooled.back());
    call.produce("out", pooled);
    if (call.integer("want_winners")) call.produce("winners", pooled);
    if (call.integer("want_taps")) call.produce("taps", pooled);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    run_functor<T, PoolFunctor>(call, device, call.shape("x"));
  }
};

// `grad_z` is the gradient of the pooled output, taken back through the rectifier. Without sums, x
// only gives the rows, and may have no channels.
struct NormalizePoolGrad {
  static Kernel declare() {
    return {"NormalizePoolGrad",
            {{"grad_z"},
             {"taps", Role::kByte},
             {"x"},
             {"norm", Role::kWide},
             optional("grad_beta", Role::kWide),
             optional("grad_gamma", Role::kWide)},
            {{"grad_x"}},
            kWindowAttributes};
  }

  static void infer(Call& call) {
    const Shape& x = call.shape_with_channels("x");
    const int64_t width =
        call.has("grad_beta") ? x.back() : call.shape_with_channels("grad_z").back();
    const Shape pooled = windowed_shape(call).with_width(width);
    call.expect("grad_z", pooled);
    call.expect("taps", pooled);
    NormGradient<float>::expect(call, width);
    call.produce("grad_x", x.with_width(width));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    run_functor<T, PoolGradFunctor>(call, device, call.shape("grad_x"));
  }
};

const Register<NormalizePool> normalize_pool;
const Register<NormalizePoolGrad> normalize_pool_grad;

}  // namespace
}  // namespace kf
