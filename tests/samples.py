"""A model that holds every layer and activation."""

import keras
from keras import layers

import keras_fused as kf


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
