// Concatenates two tensors' channels and shuffles them in two groups. That alternates the elements
// of the flat tensors, so the loop is vectorised at any width.
#include "kernels/core/device.h"

namespace kf {
namespace {

struct ConcatShuffle {
  static Kernel declare() { return {"ConcatShuffle", {{"x"}, {"y"}}, {{"out"}}, {}}; }

  static void infer(Call& call) {
    const Shape& shape = call.shape_with_channels("x");
    call.expect("y", shape);
    call.produce("out", shape.with_width(shape.back() == kUnknown ? kUnknown : 2 * shape.back()));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const T *x = call.data<T>("x"), *y = call.data<T>("y");
    T* out = call.data<T>("out");
    auto body = KF_LAMBDA(auto width, int64_t, int64_t at) {
      constexpr int V = decltype(width)::value;
      const auto even = bit_cast<Lanes<T, V>>(fetch<V>(x + at)),
                 odd = bit_cast<Lanes<T, V>>(fetch<V>(y + at));
      Lanes<T, 2 * V> both;
      KF_LANES (i, V) both[2 * i] = even[i], both[2 * i + 1] = odd[i];
      const auto halves = bit_cast<Lanes<Packed<T, V>, 2>>(both);
      put(out + 2 * at, halves[0]);
      put(out + 2 * at + V, halves[1]);
    };
    device.for_vectors<T>(1, call.shape("x").count(), call.aligned(), body);
  }
};

struct ConcatShuffleGrad {
  static Kernel declare() {
    return {"ConcatShuffleGrad", {{"grad"}}, {{"grad_x"}, {"grad_y"}}, {}};
  }

  static void infer(Call& call) {
    const Shape& shape = call.shape_with_channels("grad");
    const bool known = shape.back() != kUnknown;
    require(!known || shape.back() % 2 == 0, "`grad` must have an even width. Received: shape ",
            shape);
    call.produce("grad_x", known ? shape.with_width(shape.back() / 2) : shape);
    call.produce("grad_y", call.shape("grad_x"));
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const T* grad = call.data<T>("grad");
    T *grad_x = call.data<T>("grad_x"), *grad_y = call.data<T>("grad_y");
    auto body = KF_LAMBDA(auto width, int64_t, int64_t at) {
      constexpr int V = decltype(width)::value;
      const Lanes<Packed<T, V>, 2> halves = {fetch<V>(grad + 2 * at), fetch<V>(grad + 2 * at + V)};
      const auto both = bit_cast<Lanes<T, 2 * V>>(halves);
      Lanes<T, V> even, odd;
      KF_LANES (i, V) even[i] = both[2 * i], odd[i] = both[2 * i + 1];
      put(grad_x + at, bit_cast<Packed<T, V>>(even));
      put(grad_y + at, bit_cast<Packed<T, V>>(odd));
    };
    device.for_vectors<T>(1, call.shape("grad_x").count(), call.aligned(), body);
  }
};

const Register<ConcatShuffle> concat_shuffle;
const Register<ConcatShuffleGrad> concat_shuffle_grad;

}  // namespace
}  // namespace kf
