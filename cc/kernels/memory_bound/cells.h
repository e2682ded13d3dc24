// Boxes of pixels that tile an image of any rank: a pool's windows, or upsampling's copies.
#pragma once

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

// The attributes size0 to size2 give a cell's sides. Without them, a cell is one pixel. Pixels and
// cells are numbered through the whole batch, and a "tap" is a pixel's number within its cell.
class Cells {
 public:
  static constexpr int kMostTaps = 64;

  struct Place {
    int cell, tap;  // the cell is -1 for a pixel that is left over at an edge
  };

  static Shape coarser(const Call& call, const Shape& shape) { return scaled(call, shape, false); }
  static Shape finer(const Call& call, const Shape& shape) { return scaled(call, shape, true); }

  Cells(const Call& call, const Shape& fine) {
    for (int i = 0; i < 3; ++i) {
      const int axis = fine.rank() - 2 - i;
      const bool exists = call.integer("size0") && axis >= 1;
      const int length = exists ? fine[axis] : 1, size = exists ? side(call, axis) : 1;
      lengths_[i] = Divisor(length), sizes_[i] = Divisor(size), counts_[i] = Divisor(length / size);
      taps *= size;
    }
  }

  KF_INLINE Place locate(int pixel) const {
    if (taps == 1) return {pixel, 0};
    Place place = {};
    int cell_stride = 1, tap_stride = 1;
    bool inside = true;
    KF_UNROLL
    for (int i = 0; i < 3; ++i) {
      if (lengths_[i].divisor == 1 && sizes_[i].divisor == 1) continue;
      const int at = split(pixel, lengths_[i]), cell = sizes_[i].quotient(at);
      inside &= cell < counts_[i].divisor;
      place.cell += cell * cell_stride;
      place.tap += (at - cell * sizes_[i].divisor) * tap_stride;
      cell_stride *= counts_[i].divisor, tap_stride *= sizes_[i].divisor;
    }
    place.cell = inside ? place.cell + pixel * cell_stride : -1;
    return place;
  }

  // A cell's first pixel.
  KF_INLINE int corner(int cell) const {
    int pixel = 0, stride = 1;
    KF_UNROLL
    for (int i = 0; i < 3; ++i) {
      pixel += split(cell, counts_[i]) * sizes_[i].divisor * stride;
      stride *= lengths_[i].divisor;
    }
    return pixel + cell * stride;
  }

  // How many pixels a tap lies after its cell's first.
  KF_INLINE int offset(int tap) const {
    const int across = split(tap, sizes_[0]), down = split(tap, sizes_[1]);
    return (tap * lengths_[1].divisor + down) * lengths_[0].divisor + across;
  }

  int taps = 1;

 private:
  static int64_t side(const Call& call, int axis) {
    return call.integer("size" + std::to_string(axis - 1));
  }

  static Shape scaled(const Call& call, Shape shape, bool up) {
    if (!call.integer("size0")) return shape;
    require(shape.rank() >= 3 && shape.rank() <= 5, "Cells need rank 3 to 5. Received: shape ",
            shape);
    for (int axis = 1, room = kMostTaps; axis < shape.rank() - 1; ++axis) {
      const int64_t size = side(call, axis);
      require(size >= 1 && size <= room, "A cell holds 1 to ", kMostTaps,
              " pixels. Received: a side of ", size);
      room /= size;
      if (shape[axis] != kUnknown) shape[axis] = up ? shape[axis] * size : shape[axis] / size;
    }
    return shape;
  }

  // Leaves the quotient in `index`, and returns the remainder.
  KF_INLINE static int split(int& index, const Divisor& by) {
    const int quotient = by.quotient(index), remainder = index - quotient * by.divisor;
    index = quotient;
    return remainder;
  }

  Divisor lengths_[3], sizes_[3], counts_[3];  // from the last spatial axis to the first
};

}  // namespace KF_PLATFORM
}  // namespace kf
