// The sum, the mean or the largest of a view's values in each cell. `taps` says which was largest.
#include "kernels/memory_bound/cells.h"
#include "kernels/memory_bound/view.h"

namespace kf {
namespace {

template <class T>
struct CellFunctor {
  using A = Wide<T>;
  static constexpr int kSums = 0, kRows = 1, kResident = 6;
  static constexpr int kAtOnce = Device::kPlatform == Platform::kCpu ? 1 : 4;  // loads in flight

  explicit CellFunctor(const Call& call)
      : view(call),
        cells(call, call.shape("x")),
        out(call.data<T>("out")),
        taps(call.data<uint8_t>("taps")),
        largest(call.integer("largest")),
        share(call.integer("mean") ? A{1} / cells.taps : 1) {}

  template <int V>
  KF_INLINE auto prepare(int channel) const {
    return view.template prepare<V>(channel);
  }

  template <int V>
  KF_INLINE int read(int64_t cell, int) const {
    return cells.corner(cell);
  }

  template <int V>
  KF_INLINE void apply(int64_t cell, int channel, const Affine<A, V>& affine, int corner,
                       Lanes<A, V>*) const {
    Lanes<A, V> result = {};
    Lanes<int, V> winner = {};
    for (int first = 0; first < cells.taps; first += kAtOnce) {
      Packed<T, V> stored[kAtOnce];
      KF_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const int tap = first + n < cells.taps ? first + n : first;
        stored[n] = fetch<V>(view.x.at(corner + cells.offset(tap), channel));
      }
      KF_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        if (first + n < cells.taps)
          take(first + n, view(affine, stored[n], channel), result, winner);
      }
    }
    const int64_t at = cell * view.channels + channel;
    store(out + at, result);
    if (!taps) return;
    Lanes<uint8_t, V> bytes;
    KF_LANES (i, V) bytes[i] = winner[i];
    put(taps + at, bit_cast<Packed<uint8_t, V>>(bytes));
  }

  // The first of equals wins, and a NaN beats all.
  template <int V>
  KF_INLINE void take(int tap, const Lanes<A, V>& z, Lanes<A, V>& result,
                      Lanes<int, V>& winner) const {
    if (largest) {
      KF_LANES (i, V) {
        const bool wins = (tap == 0) | (z[i] > result[i]) | (z[i] != z[i]);
        result[i] = wins ? z[i] : result[i];
        winner[i] = wins ? tap : winner[i];
      }
    } else {
      KF_LANES (i, V) result[i] = std::fma(z[i], share, result[i]);
    }
  }

  View<T> view;
  Cells cells;
  T* out;
  uint8_t* taps;
  bool largest;
  A share;
};

struct Pool {
  static Kernel declare() {
    return {"Pool",
            {{"x"}, {"norm", Role::kWide}},
            {{"out"}, {"taps", Role::kByte}},
            View<float>::with({"size0", "size1", "size2", "largest", "mean", "want_taps"})};
  }

  static void infer(Call& call) {
    const Shape pooled = Cells::coarser(call, View<float>::infer(call));
    call.produce("out", pooled);
    if (call.integer("want_taps")) call.produce("taps", pooled);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    for_slices<T>(call, device, call.shape("out").rows(), CellFunctor<T>(call));
  }
};

const Register<Pool> pool;

}  // namespace
}  // namespace kf
