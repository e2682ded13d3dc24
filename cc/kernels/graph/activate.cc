// Writes out_rectifier(weighting(upsampled(view)) + x2), as a tensor or as a slice of one.
//
// A concatenation is a call for each part. The first makes a tensor of `width` channels, and leaves
// the other parts' channels unset. Each later one is given that tensor as `into`.
#include "kernels/graph/cells.h"
#include "kernels/graph/view.h"

namespace kf {
namespace {

template <class T>
struct ActivateStage {
  using A = Wide<T>;
  static constexpr int kSums = 0, kRows = 4;

  template <int V>
  struct Operands {
    Packed<T, V> x, x2;
    Packed<uint8_t, V> kept;
  };

  ActivateStage(const Call& call, const Shape& shape)
      : view(call),
        x2(call, "x2"),
        out(call, "into", "out"),
        cells(call, shape),
        weighting(call, shape),
        last(call, "out_") {}

  template <int V>
  KF_INLINE auto prepare(int channel) const {
    return view.template prepare<V>(channel);
  }

  template <int V>
  KF_INLINE Operands<V> read(int64_t row, int channel) const {
    return {fetch<V>(view.x.at(cells.locate(row).cell, channel)), x2.template read<V>(row, channel),
            weighting.template read<V>(row, channel)};
  }

  template <int V>
  KF_INLINE void apply(int64_t row, int channel, const Affine<A, V>& affine,
                       const Operands<V>& operands, Lanes<A, V>*) const {
    auto z = weighting(row, channel, operands.kept, view(affine, operands.x, channel));
    if (x2.data) {
      const auto other = unpack(operands.x2);
      KF_LANES (i, V) z[i] = last(z[i] + other[i]);
    }
    store(out.at(row, channel), z);
  }

  View<T> view;
  Slice<T> x2, out;
  Cells cells;
  Weighting<A> weighting;
  Rectifier<A> last;  // which only a sum goes through
};

struct Activate {
  static Kernel declare() {
    return {"Activate",
            {{"x"},
             {"norm", Role::kWide},
             optional("factor", Role::kWide),
             optional("keep", Role::kByte),
             optional("x2"),
             optional("into")},
            {update_of("out", "into")},
            View<float>::with({"size0", "size1", "size2", "boost", "x2_start", "out_slope",
                               "out_ceiling", "into_start", "width"})};
  }

  static Shape written_shape(const Call& call) {
    return expect_few_rows(Cells::finer(call, View<float>::infer(call)));
  }

  static void infer(Call& call) {
    const Shape shape = written_shape(call);
    Weighting<float>::infer(call, shape);
    expect_slice(call, "x2", shape);
    expect_slice(call, "into", shape);
    if (call.has("into")) return call.produce("out", call.shape("into"));
    const int64_t width = call.integer("width");
    require(width >= 0 && width < 1 << 24, "`width` cannot be ", width);
    call.produce("out", width ? shape.with_width(width) : shape);
    expect_room(call, "into", shape, call.shape("out").back());
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape shape = written_shape(call);
    keep_the_rest<T>(call, device, "out");
    for_slices<T>(call, device, shape.rows(), ActivateStage<T>(call, shape));
  }
};

const Register<Activate> activate;

}  // namespace
}  // namespace kf
