// The epilogue that adds `addend` to a gradient, and takes the sum back through the rectifier that
// wrote `mask`.
#pragma once

#include "kernels/matrix/operand.h"
#include "kernels/norm/from_tensor.h"
#include "kernels/norm/norm.h"

namespace kf {
inline namespace KF_PLATFORM {

// A mask has a bit for each element of a rectifier's output, which says whether its gradient
// passes. A byte serves one vector. Eight rows of four vectors, what a warp holds of a GEMM at
// once, make one 32-byte sector.
template <class T>
KF_INLINE int64_t mask_index(int64_t row, int channel, int channels) {
  constexpr unsigned V = kLanes<T>;
  const unsigned vector = channel / V, sectors = (channels + 4 * V - 1) / (4 * V);
  return (row >> 3) * (sectors * 32) + (vector / 4 * 32 + vector % 4 + unsigned(row & 7) * 4);
}

inline Shape mask_shape(const Call& call, const Shape& shape) {
  if (shape.count() == kUnknown) return {kUnknown};
  const int group = call.dtype() == DType::kFloat32 ? 16 : 32;
  return {ceil_div(shape.rows(), 8) * ceil_div(shape.back(), group) * 32};
}

// The gradient of a shortcut of stride 2 holds only the image's even rows and columns.
struct Halving {
  // The addend's row that lands on `row`, or -1.
  KF_INLINE int source(int row) const {
    const int line = width.quotient(row), x = row - line * width.divisor;
    const int image = height.quotient(line), y = line - image * height.divisor;
    const int halved =
        (image * ((height.divisor + 1) / 2) + y / 2) * ((width.divisor + 1) / 2) + x / 2;
    return width.divisor == 0 ? row : (y | x) & 1 ? -1 : halved;
  }

  Divisor height, width;  // of the whole image; zero if the addend is whole too
};

template <class T>
struct AddAndMask : BareEpilogue {
  explicit AddAndMask(const Call& call)
      : addend(call.data<T>("addend")),
        mask(call.data<uint8_t>("mask")),
        grad_z(call.data<T>("grad_z")),
        channels(call.shape("grad_z").back()),
        rectifier(call) {
    const Shape& shape = call.shape("grad_z");
    if (call.integer("halved")) halved = {Divisor(shape[1]), Divisor(shape[2])};
  }

  static void infer(Call& call, const Shape& shape) {
    Shape added = shape;
    if (call.integer("halved")) {
      require(shape.rank() == 4, "A halved addend needs rank 4. Received: shape ", shape);
      for (int axis : {1, 2})
        added[axis] = shape[axis] == kUnknown ? kUnknown : ceil_div(shape[axis], 2);
    }
    call.expect("addend", added);
    call.expect("mask", mask_shape(call, shape));
    call.produce("grad_z", shape);
  }

  template <int V>
  struct Operands {
    Packed<T, V> addend;
    unsigned bits;
  };

  KF_INLINE void hint(int64_t row, int channel) const {
    if (addend && halved.width.divisor == 0) prefetch(addend + row * channels + channel);
  }

  template <int V>
  KF_INLINE Operands<V> read(int64_t row, int channel) const {
    Operands<V> operands = {{}, 0xff};
    const int64_t source = halved.source(row);
    if (addend && source >= 0) operands.addend = fetch<V>(addend + source * channels + channel);
    if (mask) operands.bits = mask[mask_index<T>(row, channel, channels)];
    return operands;
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int channel, bool, const Operands<V>& operands,
                       Lanes<float, V> g, Lanes<float, V>*) const {
    const auto extra = unpack(operands.addend);
    KF_LANES (i, V) g[i] += extra[i];
    store(grad_z + row * channels + channel, rectifier.backward(operands.bits, g));
  }

  const T* addend;
  const uint8_t* mask;
  T* grad_z;
  int channels;
  Halving halved;
  Rectifier<float> rectifier;
};

}  // namespace KF_PLATFORM
}  // namespace kf
