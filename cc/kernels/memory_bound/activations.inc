// The table of activations, which Python reads too. A row has a functor's name, a key and a body.
//
// The body activates z, of type A, in place, and returns its slope there. `a` and `b` are the
// call's `slope` and `ceiling`. If the key names a function of `keras.activations`, then `fuse`
// takes that function wherever it finds it, and uses it as the reference.

KF_ACTIVATION(Gelu, "gelu", {
  const A bell = exp_of_negative(A(-0.5) * z * z), tail = normal_tail(std::abs(z), bell);
  const A below = z < 0 ? tail : 1 - tail, slope = below + z * bell * A(0.3989422804014327);
  z *= below;
  return slope;
})

KF_ACTIVATION(GeluByTanh, "tanh_gelu", {
  constexpr A kLinear = 1.5957691216057308, kCubic = 0.044715 * 1.5957691216057308;
  const A square = z * z, share = sigmoid(z * (kLinear + kCubic * square));
  z *= share;
  return share + z * (1 - share) * (kLinear + 3 * kCubic * square);
})

// `a` is its alpha.
KF_ACTIVATION(Elu, "elu", {
  const A negative = z > 0 ? 0 : z;
  const A value = a * exp_minus_one(negative), slope = a * exp_of_negative(negative);
  const bool positive = z > 0;
  z = positive ? z : value;
  return positive ? 1 : slope;
})

// Backends differ on which side's slope it has at zero. It is the right side's unless `a` is zero.
KF_ACTIVATION(Selu, "selu", {
  constexpr A kScale = 1.0507009873554805;
  const bool passes = (z == 0) & (a != 0);
  const A slope = Elu::apply(z, A(1.6732632423543772), A{});
  z *= kScale;
  return passes ? kScale : slope * kScale;
})

// z * tanh(softplus(z)), where the tanh is a ratio of polynomials in exp(-|z|).
KF_ACTIVATION(Mish, "mish", {
  const A e = exp_of_negative(-std::abs(z));
  const A above = z > 0 ? 1 + 2 * e : e * (e + 2), rest = z > 0 ? 2 * e * e : 2;
  const A inverse = reciprocal(above + rest), share = above * inverse;
  const A rise = (z > 0 ? 1 : e) * reciprocal(1 + e);
  const A slope = share + z * (rest * inverse) * (1 + share) * rise;
  z *= share;
  return slope;
})

KF_ACTIVATION(Sigmoid, "sigmoid", {
  const A e = exp_of_negative(-std::abs(z)), inverse = reciprocal(1 + e);
  z = (z < 0 ? e : 1) * inverse;
  return e * inverse * inverse;
})

KF_ACTIVATION(Tanh, "tanh", {
  const A doubled = -2 * std::abs(z), less = exp_minus_one(doubled), inverse = reciprocal(2 + less);
  z = (z < 0 ? less : -less) * inverse;
  return 4 * exp_of_negative(doubled) * inverse * inverse;
})

KF_ACTIVATION(HardSigmoid, "hard_sigmoid", {
  const A slope = std::abs(z) < 3 ? A(1. / 6) : 0;
  z = z >= 3 ? 1 : z <= -3 ? 0 : (z + 3) * A(1. / 6);
  return slope;
})

// Clips to [a, b], and passes the gradient at those bounds.
KF_ACTIVATION(ClosedClip, "clip", {
  const bool stops = (z < a) | (z > b);
  z = clamp(z, a, b);
  return stops ? 0 : 1;
})

KF_ACTIVATION(OpenClip, "open_clip", {
  const bool stops = (z <= a) | (z >= b);
  z = clamp(z, a, b);
  return stops ? 0 : 1;
})

// An RReLU outside training, with the slope `a` below zero and 1 at zero.
KF_ACTIVATION(MeanRrelu, "mean_rrelu", {
  const A slope = z < 0 ? a : 1;
  z *= slope;
  return slope;
})

// A ReLU and then a clip at `b`. Its slope there, which differs by backend, is `a`.
KF_ACTIVATION(ClippedRelu, "clipped_relu", {
  const A slope = z == b ? a : (z > 0) & (z < b);
  z = clamp<A>(z, 0, b);
  return slope;
})
