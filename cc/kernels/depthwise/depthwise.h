// What both passes of a depthwise convolution share.
//
// A cell is the S x S input pixels of one stride. A thread takes a few channels of a strip of cells
// and walks down it, with the rows that a window still needs in registers. So it loads and
// normalises each pixel once, and only the strip's edges are also read by its neighbours. In 16
// bits, some GPUs run forward.cuh and backward.cuh instead.
#pragma once

#include "kernels/core/window.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

// Checks `x`, `x_norm`, `weight` and the window, and returns the output's shape.
inline Shape depthwise_shape(const Call& call) {
  const Shape shape = windowed_shape(call);
  const Axis h(call, 0), w(call, 1);
  const bool is_known = h.size == 3 || h.size == 5 || h.size == 7;
  require(h.size == w.size && h.stride == w.stride && is_known && h.stride <= 2,
          "The window must be 3x3, 5x5 or 7x7, with strides 1 or 2. Received: ", h.size, "x",
          w.size, " with strides ", h.stride, " and ", w.stride);
  call.expect("weight", {h.size, w.size, shape[3], 1});
  expect_norm(call, "x_norm", shape[3]);
  return shape;
}

// Calls body(Width<K>, Width<S>) with the window's size and stride.
template <class Body>
void for_window(const Call& call, const Body& body) {
  auto with_stride = [&](auto size) {
    call.integer("stride_h") == 1 ? body(size, Width<1>{}) : body(size, Width<2>{});
  };
  const int size = call.integer("size_h");
  size == 3   ? with_stride(Width<3>{})
  : size == 5 ? with_stride(Width<5>{})
              : with_stride(Width<7>{});
}

struct Strip {
  int64_t image;
  int top, bottom, left;  // in cells
};

// Cuts a rectangle of cells in each image into strips.
template <int kCells>
struct Strips {
  Strips(const Shape& x, int top, int bottom, int left, int right)
      : top(top), bottom(bottom), left(left), across(ceil_div(right - left, kCells)) {
    // A long strip rereads fewer rows, and short ones give a small batch enough threads.
    const int64_t threads = x[0] * across * x[3] + 1;
    const int most = std::clamp<int64_t>(threads * (bottom - top) / (1 << 17), 7, 56);
    down = ceil_div(bottom - top, most);
    length = ceil_div(bottom - top, std::max(down, 1));
    count = x.count() ? x[0] * down * across : 0;
  }

  KF_INLINE Strip operator[](int64_t index) const {
    const Division band = divide(index, across), image = divide(band.quotient, down);
    const int first = top + int(image.remainder) * length;
    return {image.quotient, first, std::min(first + length, bottom),
            left + int(band.remainder) * kCells};
  }

  int top, bottom, left, across, down, length;
  int64_t count;
};

// N neighbouring pixels of one row, for V channels. Bit j of `present` says that pixel j exists.
template <int N, int V>
struct Line {
  KF_INLINE bool has(int j) const { return present >> j & 1; }

  template <class T>
  KF_INLINE T* start(T* tensor) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(tensor) + first * sizeof(T));
  }

  // Left to itself, nvcc keeps an offset for each pixel, in registers that the sums need.
  template <class T>
  KF_INLINE void advance(T*& pixel) const {
    auto address = reinterpret_cast<uintptr_t>(pixel);
#ifdef __CUDACC__
    asm("add.u64 %0, %0, %1;" : "+l"(address) : "l"(uint64_t{channels * unsigned{sizeof(T)}}));
    __builtin_assume(__isGlobal(reinterpret_cast<T*>(address)));
#else
    address += channels * sizeof(T);
#endif
    pixel = reinterpret_cast<T*>(address);
  }

  // Leaves the pixels that do not exist as they are.
  template <class T>
  KF_INLINE void read(const T* tensor, Lanes<Packed<T, V>, N>& pixels) const {
    const T* from = start(tensor);
    KF_UNROLL
    for (int j = 0; j < N; ++j, advance(from)) {
      if (has(j)) pixels[j] = fetch<V>(from);
    }
  }

  int64_t first;
  int channels;
  unsigned present;
};

// The same N columns of rows [top, bottom) of an image.
template <int N, int V>
class Columns {
 public:
  struct Place {
    int64_t image;
    int top, bottom, left, channel;
  };

  KF_INLINE Columns(int height, int width, int channels, const Place& at)
      : first_((at.image * height * width + at.left) * channels + at.channel),
        pitch_(int64_t{width} * channels),
        channels_(channels),
        top_(std::max(at.top, 0)),
        bottom_(std::min(at.bottom, height)) {
    KF_UNROLL
    for (int j = 0; j < N; ++j) present_ |= unsigned{inside(at.left + j, width)} << j;
  }

  KF_INLINE Line<N, V> operator[](int row) const {
    return {first_ + row * pitch_, channels_, row >= top_ && row < bottom_ ? present_ : 0};
  }

 private:
  int64_t first_, pitch_;
  int channels_, top_, bottom_;
  unsigned present_ = 0;
};

// Lane i of pixel j becomes element j * V + i.
template <class Pixel, int N, class A, int V>
KF_INLINE Lanes<A, N * V> normalize(const Lanes<Pixel, N>& pixels, const Affine<A, V>& affine) {
  Lanes<A, N * V> values;
  KF_UNROLL
  for (int j = 0; j < N; ++j) {
    const auto pixel = unpack(pixels[j]);
    KF_LANES (i, V) values[j * V + i] = affine(pixel[i], i);
  }
  return values;
}

// The convolution's input: activation(x_norm(x)), which is never stored.
template <class T>
struct DepthwiseInput {
  using A = Wide<T>;

  explicit DepthwiseInput(const Call& call)
      : h(call, 0),
        w(call, 1),
        x(call.data<T>("x")),
        x_norm(call.data<A>("x_norm")),
        weight(call.data<A>("weight")),
        channels(call.shape("x").back()),
        activation(call) {}

  template <int K, int V>
  struct Constants {
    Affine<A, V> affine;
    Lanes<A, V> weights[K * K];
  };

  template <int K, int V>
  KF_INLINE Constants<K, V> constants(int channel) const {
    Constants<K, V> found = {Affine<A, V>::of(x_norm, channels, channel), {}};
    KF_UNROLL
    for (int t = 0; t < K * K; ++t) found.weights[t] = load<V>(weight + t * channels + channel);
    return found;
  }

  // Activates a normalised line in place, with zeros where no pixel exists. Returns the slopes.
  template <int N, int V>
  KF_INLINE Lanes<A, N * V> activate(Lanes<A, N * V>& values, const Line<N, V>& line) const {
    const auto slopes = activation.evaluate(values);
    KF_UNROLL
    for (int j = 0; j < N; ++j) {
      const bool exists = line.has(j);
      KF_LANES (i, V) values[j * V + i] = exists ? values[j * V + i] : 0;
    }
    return slopes;
  }

  // One output from the middle of the first image, for the statistics to be taken about.
  template <int K>
  KF_INLINE T middle_output(int channel, bool exists) const {
    const auto own = constants<K, 1>(channel);
    const int top = h.output / 2 * h.stride - h.before, left = w.output / 2 * w.stride - w.before;
    const Columns<K, 1> inputs(h.input, w.input, channels,
                               {0, 0, exists ? h.input : 0, left, channel});
    Lanes<Packed<T, 1>, K> pixels[K] = {};
    KF_UNROLL
    for (int k = 0; k < K; ++k) inputs[top + k].read(x, pixels[k]);
    A total = 0;
    KF_UNROLL
    for (int k = 0; k < K; ++k) {
      auto input = normalize(pixels[k], own.affine);
      activate(input, inputs[top + k]);
      KF_UNROLL
      for (int j = 0; j < K; ++j) total += input[j] * own.weights[k * K + j][0];
    }
    return narrow<T>(total);
  }

  Axis h, w;
  const T* x;
  const A *x_norm, *weight;
  int channels;
  Activation<A> activation;
};

template <class Functor>
int pixels_of_a_strip(const Functor& functor) {
  return Functor::kCells * std::max(functor.strips.length, 1);
}

// Runs a functor over its strips. A GPU thread has registers for `kGpuLanes` channels.
template <class T, int kGpuLanes, class Functor>
auto for_strips(const Call& call, Device& device, const Functor& functor) {
  constexpr bool kOnCpu = Device::kPlatform == Platform::kCpu;
  constexpr int V = kOnCpu ? 16 : sizeof(T) == 2 ? kGpuLanes : 1;
  const int channels = functor.channels, pixels = pixels_of_a_strip(functor);
  if (kOnCpu ? channels >= V : channels % V == 0 && call.aligned()) {
    return device.for_channels_by<T, V>(functor.strips.count, channels, functor, pixels);
  }
  return device.for_channels_by<T, 1>(functor.strips.count, channels, functor, pixels);
}

}  // namespace KF_PLATFORM
}  // namespace kf
