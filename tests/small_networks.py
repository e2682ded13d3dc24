"""Small networks around each memory-bound op, for 6x8 pixels, and the kernels that they run."""

from keras import layers, ops
from samples import conv_norm

import keras_fused as kf


class LayerScale(layers.Layer):
    def build(self, shape):
        self.gamma = self.add_weight(shape[-1:], "random_normal")

    def call(self, x):
        return x * self.gamma


def norm(x, **kwargs):
    return layers.BatchNormalization(momentum=0.5, **kwargs)(x)


def conv_block(x, filters=8, size=1, activation="silu"):
    return layers.Activation(activation)(conv_norm(x, filters, size))


def conv(x, filters=8, size=3, **kwargs):
    return layers.Conv2D(filters, size, padding="same", **kwargs)(x)


def dense_block(x, depth, as_list=False, activation="relu"):
    parts = [x]
    for _ in range(depth):
        y = conv_block(layers.Activation(activation)(norm(x)), 16)
        parts.append(conv(y, use_bias=False))
        x = layers.Concatenate()(parts if as_list else [x, parts[-1]])
    return x


def dense(x):
    x = ops.relu(norm(dense_block(conv_block(x), 3), epsilon=0.1))
    x = layers.AveragePooling2D(2)(conv(x, 16, 1, use_bias=False))
    return layers.GlobalAveragePooling2D()(ops.relu(norm(dense_block(x, 2))))


def dense_list(x):
    return norm(dense_block(conv_block(x), 3, as_list=True, activation="tanh"), trainable=False)


def dense_without_bottlenecks(x):
    x = conv_block(x, 16)
    for frozen in (False, False, True, False):
        x = layers.Concatenate()([conv(ops.silu(norm(x, trainable=not frozen))), x])
    return conv_block(x)


def u_net(x):
    skip = conv_block(conv_block(x, 16, 3), 16, 3)
    y = conv_block(layers.MaxPooling2D()(skip), 16, 3)
    y = layers.Concatenate()([layers.Conv2DTranspose(8, 2, 2)(y), skip, layers.UpSampling2D()(y)])
    return conv(conv_block(y, 8, 3), 4, 1)


def split_and_gather(x):
    parts = list(ops.split(conv_block(x, 32), 2, -1))
    for _ in range(2):
        parts.append(parts[-1] + conv_block(conv_block(parts[-1], 16, 3), 16, 3))
    return conv_block(ops.concatenate(parts, -1))


def excited(x, by_convolutions=False):
    means = layers.GlobalAveragePooling2D()(x)
    if by_convolutions:
        means = conv(layers.Reshape((1, 1, x.shape[-1]))(means), 3, 1, activation="silu")
        return conv(means, x.shape[-1], 1, activation="sigmoid") * x
    gate = layers.Dense(x.shape[-1], "hard_sigmoid")(layers.Dense(3, "tanh")(means))
    return layers.Multiply()([x, gate])


def squeeze_and_excite(x):
    x = conv_block(x, 16)
    y = ops.silu(norm(layers.DepthwiseConv2D(3, padding="same")(conv_block(x, 24))))
    x = x + conv_norm(excited(y, by_convolutions=True), 16)
    return ops.relu(excited(conv_norm(conv_block(x), 16)) + x)


def mobile_v3(x):
    """Its gate is spelled in arithmetic, as in `keras.applications`."""
    for size, filters in [(5, 16), (3, 136)]:
        y = layers.DepthwiseConv2D(size, padding="same")(conv_block(x, 144, activation="hard_silu"))
        y = ops.hard_silu(norm(y))
        means = layers.GlobalAveragePooling2D(keepdims=True)(y)
        logits = conv(conv(means, 4, 1, activation="relu"), 144, 1)
        x = conv_norm(layers.Multiply()([y, layers.ReLU(6.0)(logits + 3.0) * (1 / 6)]), filters)
    return x


def scaled(x):
    x = conv_block(x, 16)
    x = ops.relu(x + 0.17 * conv(conv_block(x), 16, 1))
    x = x + LayerScale()(conv_block(x, 16, 3)) / 0.9
    return norm(x + layers.Dropout(0.5, (None, 1, 1, 1), seed=1)(LayerScale()(conv(x, 16))))


def pyramid(x):
    pools = [conv_block(x, 16)]
    for _ in range(2):
        pools.append(layers.MaxPooling2D(5, 1, "same")(pools[-1]))
    skip = conv_block(layers.Concatenate()(pools), 16, activation="relu6")
    halves = [layers.MaxPooling2D(3, 2, "same")(skip), layers.AveragePooling2D(2)(skip)]
    return conv_block(layers.Concatenate()(halves))


def random_slopes(x):
    x = kf.RReLU()(conv_norm(x, 24))
    return kf.RReLU(0.5, 1.0, seed=7)(norm(layers.Concatenate()([x, conv(x)])))


def shared_moments(x):
    x = conv_block(x, 16)
    x = x + conv_block(x, 16, 3)
    return conv(ops.silu(norm(x))) + conv(ops.silu(norm(x, epsilon=0.1)))


def activation_first(x):
    for filters, activation in [(8, "relu"), (16, "elu")]:
        x = norm(
            conv(norm(conv(x, filters, activation="leaky_relu")), filters, activation=activation)
        )
        x = layers.Dropout(0.25, seed=1)(layers.MaxPooling2D()(x))
    return norm(conv(x, activation="relu6", use_bias=False))


def dropped(x):
    x = conv_block(x, 16)
    for noise in (None, (None, 1, 1, 1)):
        y = layers.Dropout(0.25, seed=1)(ops.silu(norm(conv(ops.silu(norm(x)), 16))))
        x = x + layers.Dropout(0.5, noise, seed=1)(conv(y, 16))
    return ops.silu(norm(x))


def pre_activated(x):
    x = conv_block(x, 32)
    for strides in (1, 2, 1):
        y = conv_block(conv_block(ops.relu(norm(x)), 8), 8, 3)
        x = layers.Conv2D(32, 1, strides)(y) + (layers.MaxPooling2D(1, 2)(x) if strides > 1 else x)
    return ops.silu(norm(x))


def many_branches(x):
    x = conv_block(x, 16)
    y = layers.Add()([conv_block(x, 16, 3), conv_norm(x, 16), norm(x), conv_norm(x, 16, 3), x])
    return layers.Concatenate()([conv_block(y, 8, 3, "mish"), y, y])


NETWORKS = {
    "dense": (dense, {"Accumulate", "Pool", "Squeeze"}),
    "dense_list": (dense_list, {"Accumulate"}),
    "dense_without_bottlenecks": (dense_without_bottlenecks, {"Accumulate"}),
    "u_net": (u_net, {"Activate", "Pool", "GatherSums", "Gather"}),
    "split_and_gather": (split_and_gather, {"Activate", "Gather"}),
    "excited": (squeeze_and_excite, {"Squeeze", "ExciteSums"}),
    "mobile_v3": (mobile_v3, {"Squeeze", "ExciteSums", "DepthwiseGrad"}),
    "scaled": (scaled, {"Activate", "ExciteSums"}),
    "pyramid": (pyramid, {"NormalizePool", "NormalizePoolGrad"}),
    "random_slopes": (random_slopes, {"Activate", "GatherSums", "Gather"}),
    "shared_moments": (shared_moments, {"Activate"}),
    "activation_first": (activation_first, {"Pool", "Gather"}),
    "dropped": (dropped, {"Activate", "GatherSums"}),
    "pre_activated": (pre_activated, {"Gather"}),
    "many_branches": (many_branches, {"Activate"}),
}
