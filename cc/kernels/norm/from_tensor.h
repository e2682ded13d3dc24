// Runs an epilogue on the values of a tensor.
//
// An epilogue is a functor (see device.h) whose apply() is also handed the values, and which has
// hint(row, channel) to prefetch what read() will want.
#pragma once

#include "kernels/core/device.h"

namespace kf {
inline namespace KF_PLATFORM {

// The base of an epilogue, with the parts that it may do without.
struct BareEpilogue {
  static constexpr int kSums = 0, kRows = 4;
  static constexpr bool kRescales = false;  // whether a GEMM's two terms can have their own scales
  static constexpr bool kReadsMuch =
      false;  // whether it wants the registers to read two tensors ahead

  template <int V>
  KF_INLINE bool prepare(int) const {
    return true;
  }
  KF_INLINE void hint(int64_t, int) const {}
  template <int V>
  KF_INLINE bool read(int64_t, int) const {
    return true;
  }
};

template <class T, class Epilogue>
struct FromTensor {
  static constexpr int kSums = Epilogue::kSums, kRows = Epilogue::kRows;

  template <class Rest, int V>
  struct Operands {
    Packed<T, V> values;
    Rest rest;
  };

  template <int V>
  KF_INLINE auto prepare(int channel) const {
    return epilogue.template prepare<V>(channel);
  }
  template <int V>
  KF_INLINE auto read(int64_t row, int channel) const {
    const auto rest = epilogue.template read<V>(row, channel);
    return Operands<std::decay_t<decltype(rest)>, V>{fetch<V>(values + row * pitch + channel),
                                                     rest};
  }
  template <int V, class Constants, class Read>
  KF_INLINE void apply(int64_t row, int channel, const Constants& constants, const Read& operands,
                       Lanes<Wide<T>, V>* sums) const {
    epilogue.template apply<V>(row, channel, constants, operands.rest, unpack(operands.values),
                               sums);
  }

  const T* values;
  int pitch;
  Epilogue epilogue;
};

}  // namespace KF_PLATFORM
}  // namespace kf
