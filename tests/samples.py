"""Models that hold every layer and every pattern, and weights that are not neutral."""

import keras
import numpy as np
from keras import layers, ops

import keras_fused as kf
from keras_fused.bench.kits import stock_shuffle, stock_swiglu


def randomize(layer):
    """Moves every weight but the kernels off its neutral value."""
    rng = np.random.default_rng(1)
    for weight in layer.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        elif weight.name != "kernel":
            weight.assign(rng.normal(0, 0.3, weight.shape))


def conv_norm(x, filters=8, size=1, strides=1, **kwargs):
    x = layers.Conv2D(filters, size, strides, "same", **{"use_bias": False} | kwargs)(x)
    return layers.BatchNormalization(momentum=0.5)(x)


def every_layer():
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            kf.FusedConvBNReLUBlock(8, (3, 1), max_pool=(3, 2), kernel_regularizer="l2"),
            kf.ShuffleChannel(4),
            kf.FusedConvBNReLUBlock(
                [8, 16],
                [(1, 3), 3],
                2,
                [(0, 1), "same"],
                activation=[layers.LeakyReLU(0.1), kf.activations.clip(-1, 2)],
                shortcut=True,
                repeats=2,
            ),
            kf.FusedBNReLUConv(8, padding=1, activation=layers.PReLU()),
            kf.FusedBatchNormReLU(activation="silu", gamma_constraint="non_neg"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(16, kf.activations.rrelu),
            kf.SwiGLU(),
            kf.RReLU(0.1, 0.2, seed=4),
            kf.Clip(-1, None, gradient_at_bounds=False),
            layers.Activation(kf.activations.clip(max_value=5)),
            layers.Dense(20),
            layers.Activation(kf.activations.swiglu),
        ]
    )


def every_family(size=16, **options):
    """Stock layers that take every family of kernels. `options` are those of the batch norms."""

    def norm(x):
        return layers.BatchNormalization(momentum=0.5, **options)(x)

    def conv_block(x, filters, size):
        return norm(layers.Conv2D(filters, size, padding="same", use_bias=False)(x))

    x = keras.Input((size, size and 16, 8))
    y = ops.relu(conv_block(ops.relu(conv_block(x, 16, 3)), 16, 3))
    y = ops.relu(norm(layers.DepthwiseConv2D(3, padding="same")(ops.relu(conv_block(y, 32, 1)))))
    for _ in range(2):
        y = layers.Concatenate()([y, layers.Conv2D(8, 1)(ops.relu(norm(y)))])
    y = conv_block(layers.AveragePooling2D(2)(ops.relu(norm(y))), 16, 1)
    y = ops.silu(layers.GroupNormalization(4)(y))
    hidden = layers.Dense(32, "gelu")(layers.LayerNormalization()(y))
    return keras.Model(x, layers.GlobalAveragePooling2D()(y + layers.Dense(16)(hidden)))


def other_ranks():
    return keras.Sequential(
        [
            keras.Input((4, 6, 6, 2)),
            kf.FusedConvBNReLUBlock([4, 6], [(1, 3, 3), 3], 2, shortcut=True, repeats=2),
            kf.FusedBNReLUConv(4, padding=(1, (0, 2), 1)),
            layers.Reshape((18, 4)),
            kf.FusedConvBNReLUBlock(8, 3, padding="causal", depthwise=True, max_pool=(2, 2)),
            kf.FusedBNReLUConv(3, 5, dilation_rate=2),
            layers.Flatten(),
        ]
    )


def norms_and_gates():
    x = keras.Input((4, 6, 8))
    y = kf.FusedGroupNorm(2, activation="silu", gamma_regularizer="l2")(x)
    y, total = kf.FusedLayerNorm(0.01, center=False)([y, x])
    y = kf.FusedRMSNorm()(total + kf.SwiGLUFeedForward(12, activation="gelu")(y))
    return keras.Model(x, layers.Flatten()(kf.GeGLU(approximate=False)(y)))


def activation_functions():
    x = keras.Input((6,))
    y = kf.activations.rrelu(layers.Dense(12, kf.activations.swiglu)(x), 0.1, 0.5)
    return keras.Model(x, layers.Dense(3)(y))


def transformer_ops():
    x = keras.Input((5, 2, 8))
    y = kf.ops.attention(layers.Dense(8)(x), x, x, window=(2, 1), soft_cap=3.0, scale=0.5)
    y = layers.Flatten()(y)
    found = kf.ops.linear_cross_entropy(y, np.eye(80, 4, dtype="float32"), ops.argmax(y[:, 4:8], 1))
    return keras.Model(x, layers.Dense(3)(y) + found.losses[:, None])


def mobile_network():
    """Stock layers in each pattern that `fuse` finds."""

    def norm(x):
        return layers.BatchNormalization(momentum=0.5)(x)

    x = keras.Input((12, 12, 3))
    y = layers.MaxPooling2D()(ops.relu(norm(layers.Conv2D(18, 3, padding="same")(x))))
    z = ops.relu6(norm(layers.Conv2D(40, 1)(y)))
    z = ops.silu(norm(layers.DepthwiseConv2D(3, padding="same")(z)))
    z = stock_shuffle(layers.concatenate([y, y + norm(layers.Conv2D(18, 1)(z))]), 2)
    model = keras.Model(x, layers.Dense(4)(stock_swiglu(layers.Dense(16)(z))))
    randomize(model)
    return model
