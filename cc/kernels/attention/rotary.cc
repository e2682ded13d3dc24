// The rotary embedding of some heads, in place: x * cos + concat(-x2, x1) * sin, where x1 and x2
// are the halves of a head. With `transposed` it is that map's transpose, and so its gradient.
#include "kernels/core/device.h"

namespace kf {
namespace {

// `x` is (batch, length, heads, depth). `cos` and `sin` broadcast to it, and have one head.
struct Rotary {
  static Kernel declare() {
    return {"Rotary",
            {{"x"}, {"cos"}, {"sin"}},
            {update_of("out", "x")},
            {"first_head", "heads", "transposed"}};
  }

  static void infer(Call& call) {
    call.expect("x", Shape(4, kUnknown));
    const Shape &x = call.shape("x"), &table = call.shape("cos");
    const int64_t first = call.integer("first_head"), heads = call.integer("heads");
    require(x[3] > 0 && x[3] % 2 == 0 && first >= 0 && heads > 0 && heads <= x[2] - first,
            "`x` must have an even depth, and ", heads, " heads from number ", first,
            " on. Received: shape ", x);
    call.expect("cos", {kUnknown, kUnknown, 1, x[3]});
    call.expect("cos", {table[0] == 1 ? 1 : x[0], table[1] == 1 ? 1 : x[1], 1, x[3]});
    call.expect("sin", table);
    call.produce("out", x);
  }

  template <class T>
  static void run(const Call& call, Device& device) {
    const Shape &shape = call.shape("x"), &table = call.shape("cos");
    const T *x = call.data<T>("x"), *cos = call.data<T>("cos"), *sin = call.data<T>("sin");
    T* out = call.data<T>("out");
    if (out != x) {
      auto copy = KF_LAMBDA(auto width, int64_t, int64_t at) {
        put(out + at, fetch<decltype(width)::value>(x + at));
      };
      device.for_vectors<T>(1, shape.count(), call.aligned(), copy);
    }
    const int64_t first = call.integer("first_head"), heads = call.integer("heads");
    const int64_t length = shape[1], all_heads = shape[2], depth = shape[3], half = depth / 2;
    const int64_t per_sample = table[0] == 1 ? 0 : table[1], per_token = table[1] != 1;
    const bool transposed = call.integer("transposed");
    auto rotate = KF_LAMBDA(auto width, int64_t row, int64_t column) {
      constexpr int V = decltype(width)::value;
      const Division token = divide(row, heads), sample = divide(token.quotient, length);
      const int64_t at = (token.quotient * all_heads + first + token.remainder) * depth + column;
      const int64_t angle =
          (sample.quotient * per_sample + sample.remainder * per_token) * depth + column;
      const auto x1 = load<V>(x + at), x2 = load<V>(x + at + half);
      const auto sin1 = load<V>(sin + angle), sin2 = load<V>(sin + angle + half);
      auto y1 = load<V>(cos + angle), y2 = load<V>(cos + angle + half);
      KF_LANES (i, V) {
        y1[i] = x1[i] * y1[i] + x2[i] * (transposed ? sin2[i] : -sin1[i]);
        y2[i] = x2[i] * y2[i] + x1[i] * (transposed ? -sin1[i] : sin2[i]);
      }
      store(out + at, y1);
      store(out + at + half, y2);
    };
    device.for_vectors<T>(shape.count(0, 2) * heads, half, call.aligned() && half % kLanes<T> == 0,
                          rotate);
  }
};

const Register<Rotary> rotary;

}  // namespace
}  // namespace kf
