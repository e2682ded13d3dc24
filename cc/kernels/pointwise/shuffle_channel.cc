// Reads a tensor as [outer, groups, size, inner] and swaps the two middle axes. The gradient is the
// same with `groups` and `size` exchanged.
#include "kernels/core/device.h"

namespace kf {
namespace {

struct Axes {
  int64_t outer, groups, size, inner;
};

#ifdef __CUDACC__

// Each thread gathers one vector of the output. Its neighbours read the rest of the same cache
// lines.
template <class T>
void transpose(Device& device, const T* x, T* out, Axes axes, bool aligned) {
  const bool contiguous = axes.inner % kLanes<T> == 0;
  const int64_t channels = axes.groups * axes.size;
  auto body = KF_LAMBDA(auto width, int64_t, int64_t at) {
    constexpr int V = decltype(width)::value;
    const auto [plane, offset] = axes.inner == 1 ? Division{at, 0} : divide(at, axes.inner);
    const auto [row, channel] = divide(plane, channels);
    const auto [first_member, first_group] = divide(channel, axes.groups);
    const int groups = axes.groups, size = axes.size;
    int group = first_group, member = first_member;
    const T* from = x + (row * channels + group * size + member) * axes.inner + offset;
    if (contiguous) return put(out + at, fetch<V>(from));
    Lanes<T, V> gathered;
    int64_t left = axes.inner - offset;
    int step = 0;
    KF_LANES (i, V) {
      if (axes.inner == 1) {
        gathered[i] = from[step];
      } else {
        gathered[i] = from[step * axes.inner];
        if (++from; --left) continue;
        from -= left = axes.inner;
      }
      if (++group < groups) {
        step += size;
      } else if (group = 0; ++member < size) {
        step += 1 - (groups - 1) * size;
      } else {
        member = 0;
        step += 1;
      }
    }
    put(out + at, bit_cast<Packed<T, V>>(gathered));
  };
  device.for_vectors<T>(1, axes.outer * channels * axes.inner, aligned, body);
}

#else

// A constant 2 on either side lets the compiler interleave whole vectors.
template <int kGroups, int kSize, class T>
KF_INLINE void transpose_row(const T* __restrict x, T* __restrict out, const Axes& axes) {
  const int64_t groups = kGroups ? kGroups : axes.groups, size = kSize ? kSize : axes.size;
  if constexpr (kSize != 0) {
    for (int64_t i = 0; i < groups; ++i) {
      for (int64_t j = 0; j < size; ++j) out[j * groups + i] = x[i * size + j];
    }
  } else {
    for (int64_t j = 0; j < size; ++j) {
      for (int64_t i = 0; i < groups; ++i) out[j * groups + i] = x[i * size + j];
    }
  }
}

template <class T>
void transpose(Device& device, const T* x, T* out, Axes axes, bool /*aligned*/) {
  const int64_t channels = axes.groups * axes.size;
  const int64_t run = axes.inner == 1 ? channels : axes.inner;
  const int64_t runs = axes.outer * channels * axes.inner / run;
  device.for_ranges(runs, ceil_div(Device::kGrain, run), [=](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      if (axes.inner > 1) {
        const int64_t channel = i % channels;
        const int64_t source = channel % axes.groups * axes.size + channel / axes.groups;
        std::copy_n(x + (i - channel + source) * run, run, out + i * run);
      } else if (axes.groups == 2) {
        transpose_row<2, 0>(x + i * run, out + i * run, axes);
      } else if (axes.size == 2) {
        transpose_row<0, 2>(x + i * run, out + i * run, axes);
      } else {
        transpose_row<0, 0>(x + i * run, out + i * run, axes);
      }
    }
  });
}

#endif

template <bool kInverse>
struct ShuffleChannel {
  static Kernel declare() {
    return {
        kInverse ? "ShuffleChannelGrad" : "ShuffleChannel", {{"x"}}, {{"out"}}, {"groups", "axis"}};
  }

  static void infer(Call& call) {
    const Shape& shape = call.shape("x");
    const int64_t groups = call.integer("groups"), axis = call.integer("axis");
    require(axis >= 0 && axis < shape.rank() && shape[axis] < (1 << 30), "`x` must have an axis ",
            axis, " of fewer than 2**30 channels. Received: shape ", shape);
    require(groups > 0 && (shape[axis] == kUnknown || shape[axis] % groups == 0),
            "`groups` must divide the ", shape[axis], " channels. Received: groups=", groups);
    call.produce("out", shape);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape& shape = call.shape("x");
    if (shape.count() == 0) return;
    const int64_t groups = call.integer("groups"), axis = call.integer("axis");
    Axes axes = {shape.count(0, axis), groups, shape[axis] / groups,
                 shape.count(axis + 1, shape.rank())};
    if (kInverse) std::swap(axes.groups, axes.size);
    transpose(device, call.data<T>("x"), call.data<T>("out"), axes, call.aligned());
  }
};

const Register<ShuffleChannel<false>> shuffle_channel;
const Register<ShuffleChannel<true>> shuffle_channel_grad;

}  // namespace
}  // namespace kf
