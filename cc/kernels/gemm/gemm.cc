// rectifier(norm(x @ weight) + shortcut) as one GEMM, so that x @ weight is never written. The
// shortcut is x2, or norm2(x2 @ weight2). Every part but x @ weight is optional.
//
// It either has a prologue for x, or gives the `moments` of its output for a later batch norm.
#include "kernels/matrix/gemm.h"
#include "kernels/gemm/rectifier_grad.h"
#include "kernels/norm/measure.h"

namespace kf {
namespace {

// With kMeasures it has no rectifier, and takes the sums of Measure about the row `sample`.
template <class T, bool kMeasures>
struct AddAndRectify : BareEpilogue {
  static constexpr int kSums = 2 * kMeasures;
  static constexpr bool kRescales = true;

  explicit AddAndRectify(const Call& call, const T* sample = nullptr)
      : residual(call.has("weight2") ? nullptr : call.data<T>("x2")),
        sample(sample),
        out(call.data<T>("out")),
        mask(call.data<uint8_t>("mask")),
        channels(call.shape("out").back()),
        rectifier(call) {}

  template <int V>
  KF_INLINE auto prepare(int channel) const {
    Lanes<float, kMeasures ? V : 1> shift = {};
    if constexpr (kMeasures) shift = load<V>(sample + channel);
    return shift;
  }

  KF_INLINE void hint(int64_t row, int channel) const {
    if (residual) prefetch(residual + row * channels + channel);
  }

  template <int V>
  KF_INLINE Packed<T, V> read(int64_t row, int channel) const {
    return residual ? fetch<V>(residual + row * channels + channel) : Packed<T, V>{};
  }

  template <int V, class Shift>
  KF_INLINE void apply(int64_t row, int channel, const Shift& shift, const Packed<T, V>& shortcut,
                       Lanes<float, V> z, Lanes<float, V>* sums) const {
    const auto extra = unpack(shortcut);
    KF_LANES (i, V) z[i] += extra[i];
    T* to = out + row * channels + channel;
    if constexpr (kMeasures) {
      Measure<T>::store_and_add(to, shift, z, sums);
    } else {
      store(to, rectifier.forward(z));
      if (mask) mask[mask_index<T>(row, channel, channels)] = rectifier.passing(z);
    }
  }

  const T *residual, *sample;
  T* out;
  uint8_t* mask;
  int channels;
  Rectifier<float> rectifier;
};

struct Gemm {
  static Kernel declare() {
    return Prologue<float>::added_to(
        {"Gemm",
         {{"x"},
          {"weight", Role::kWide},
          optional("norm", Role::kWide),
          optional("x2"),
          optional("weight2", Role::kWide),
          optional("norm2", Role::kWide)},
         {{"out"}, {"mask", Role::kByte}, {"moments", Role::kWide}},
         with_tiling({"slope", "ceiling", "passes_zero", "want_mask", "want_moments"})});
  }

  static void infer(Call& call) {
    const Shape shape = gemm_shape(call, "x", "weight", false, Prologue<float>::infer(call));
    require(call.has("x2") >= call.has("weight2") && call.has("weight2") >= call.has("norm2"),
            "`norm2` needs `weight2`, which needs `x2`");
    if (call.has("weight2")) {
      require(!call.has("x_norm"), "A GEMM with two terms has no prologue");
      const Shape other = gemm_shape(call, "x2", "weight2", false);
      require(other.compatible(shape), "The two GEMMs have shapes ", shape, " and ", other);
    } else {
      call.expect("x2", shape);
    }
    expect_norm(call, "norm", shape.back());
    expect_norm(call, "norm2", shape.back());
    call.produce("out", shape);
    require(!(call.integer("want_mask") && call.integer("mixes")), "A mask cannot mix its rows");
    if (call.integer("want_mask")) call.produce("mask", mask_shape(call, shape));
    if (!call.integer("want_moments")) return;
    const bool is_linear = call.real("slope") == 1 && call.real("ceiling") == INFINITY;
    require(is_linear && !call.has("mask") && !call.has("x_norm"),
            "`moments` comes with no rectifier, mask or prologue");
    call.produce("moments", {kNormRows, shape.back()});
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const int channels = call.shape("out").back();
    Factors<T> factors = {first_factor<T>(call), factor<T>(call, "x2", "weight2"),
                          call.shape("x").rows(), channels, false};
    factors.first.norm = call.data<float>("norm");
    factors.second.norm = call.data<float>("norm2");
    if (!call.has("moments")) {
      return void(multiply_with_any_prologue(call, device, factors, AddAndRectify<T, false>(call)));
    }
    factors.sample = device.take<T>(channels);
    const AddAndRectify<T, true> epilogue(call, factors.sample);
    factors.addend = epilogue.residual;
    const auto partials = multiply(call, device, factors, epilogue);
    finish_moments(call, device, partials, factors.sample, factors.rows);
  }
};

const Register<Gemm, 4> gemm;

}  // namespace
}  // namespace kf
