"""The plans of some blocks, for GPUs that need not be here. To accept a change, run this file."""

import dataclasses
from pathlib import Path

import keras
import pytest
from keras import layers, ops

from keras_fused import planner
from keras_fused.frontend.options import Options
from keras_fused.frontend.survey import survey
from keras_fused.ir.printing import describe

FOLDER = Path(__file__).with_name("plans")
H100 = planner.Target(gpu=True, generations=frozenset({90}), xla=True)
INFERRING = dataclasses.replace(H100, training=False, lean=True)
T4 = planner.Target(gpu=True, generations=frozenset({75}), xla=True)


def conv_block(x, name, filters, size, strides=1, activation="relu"):
    options = {"padding": "same", "use_bias": False, "name": f"{name}_conv"}
    if filters:
        x = layers.Conv2D(filters, size, strides, **options)(x)
    else:
        x = layers.DepthwiseConv2D(size, strides, **options)(x)
    x = layers.BatchNormalization(name=f"{name}_norm")(x)
    return layers.Activation(activation, name=f"{name}_{activation}")(x) if activation else x


def summed(x, y):
    return layers.ReLU(name="out")(layers.Add(name="sum")([x, y]))


def basic(x):
    return summed(x, conv_block(conv_block(x, "a", 64, 3), "b", 64, 3, activation=None))


def bottleneck(x):
    y = conv_block(
        conv_block(conv_block(x, "a", 64, 1), "b", 64, 3, 2), "c", 256, 1, activation=None
    )
    return summed(conv_block(x, "shortcut", 256, 1, 2, None), y)


def stem(x):
    return layers.MaxPooling2D(3, 2, "same", name="pool")(conv_block(x, "stem", 64, 7, 2))


def wide(x):
    return conv_block(conv_block(conv_block(x, "a", 256, 3), "b", 256, 3), "c", 512, 3)


def inverted(x):
    y = conv_block(
        conv_block(x, "expand", 384, 1, activation="relu6"), "slide", None, 3, activation="relu6"
    )
    return layers.Add(name="sum")([x, conv_block(y, "project", 64, 1, activation=None)])


def separable(x):
    for name in ("a", "b"):
        y = layers.ReLU(name=f"{name}_relu")(x)
        y = layers.SeparableConv2D(128, 3, padding="same", use_bias=False, name=f"{name}_conv")(y)
        x = layers.Add(name=f"{name}_sum")([x, layers.BatchNormalization(name=f"{name}_norm")(y)])
    return x


def shuffle_branch(x):
    return conv_block(
        conv_block(conv_block(x, "a", 58, 1), "b", None, 3, activation=None), "c", 58, 1
    )


def gated_mlp(x):
    gate, up = (layers.Dense(2816, use_bias=False, name=name)(x) for name in ("gate", "up"))
    gate = ops.cast(ops.silu(ops.cast(gate, "float32")), up.dtype)
    return layers.Dense(1024, use_bias=False, name="down")(
        layers.Multiply(name="times")([up, gate])
    )


def denoising(x):
    y = x
    for name in "ab":
        y = ops.silu(layers.GroupNormalization(name=f"{name}_norm")(y))
        y = layers.Conv2D(128, 3, padding="same", name=f"{name}_conv")(y)
    return layers.GroupNormalization(name="next_norm")(layers.Add(name="sum")([x, y]))


def decoder(x):
    for name, filters in [("a", 64), ("b", 32)]:
        x = layers.Conv2DTranspose(filters, 4, 2, "same", use_bias=False, name=f"{name}_conv")(x)
        x = layers.ReLU(name=f"{name}_relu")(layers.BatchNormalization(name=f"{name}_norm")(x))
    return x


def pre_activation(x):
    def activated(x, name):
        return layers.ReLU(name=f"{name}_relu")(layers.BatchNormalization(name=f"{name}_norm")(x))

    y = layers.Conv2D(64, 3, padding="same", name="a_conv")(activated(x, "a"))
    x = layers.Add(name="sum")([x, y])
    y = layers.Conv2D(32, 3, padding="same", use_bias=False, name="b_conv")(activated(x, "b"))
    return activated(layers.Concatenate(name="concat")([x, y]), "c")


def cross_stage(x):
    first, second = ops.split(conv_block(x, "a", 64, 1, activation="silu"), 2, -1)
    third = layers.Add(name="sum")([second, conv_block(second, "b", 32, 3, activation="silu")])
    return conv_block(layers.Concatenate(name="concat")([first, second, third]), "c", 64, 1)


def excited(x):
    y = conv_block(x, "expand", 256, 1, activation=None)
    means = layers.GlobalAveragePooling2D(keepdims=True, name="squeeze")(y)
    return layers.Multiply(name="times")([y, layers.Dense(256, "sigmoid", name="excite")(means)])


def mixing(x):
    x = conv_block(x, "a", 64, 1, activation=None)
    return layers.Add(name="sum")([x, conv_block(x, "b", None, 9, activation=None)])


def upsampling(x):
    skip = conv_block(x, "a", 64, 3)
    y = layers.UpSampling2D(name="up")(conv_block(skip, "b", 128, 3, 2))
    y = conv_block(layers.Concatenate(name="concat")([y, skip]), "c", 64, 3)
    return layers.Conv2D(3, 1, name="head")(y)


IMAGE = (56, 56, 64)
CASES = {
    "basic_h100": (basic, IMAGE, "mixed_bfloat16", H100),
    "basic_h100_inference": (basic, IMAGE, "mixed_bfloat16", INFERRING),
    "wide_h100": (wide, (14, 14, 128), "mixed_bfloat16", H100),
    "bottleneck_h100": (bottleneck, IMAGE, "mixed_bfloat16", H100),
    "bottleneck_t4": (bottleneck, IMAGE, "mixed_float16", T4),
    "bottleneck_t4_float32": (bottleneck, IMAGE, "float32", T4),
    "bottleneck_cpu": (bottleneck, IMAGE, "float32", planner.Target(onednn=True)),
    "stem_h100": (stem, (224, 224, 3), "mixed_bfloat16", H100),
    "inverted_h100": (inverted, IMAGE, "mixed_bfloat16", H100),
    "separable_h100": (separable, (28, 28, 128), "mixed_bfloat16", H100),
    "shuffle_branch_h100": (shuffle_branch, (28, 28, 58), "mixed_bfloat16", H100),
    "gated_mlp_h100": (gated_mlp, (128, 1024), "mixed_bfloat16", H100),
    "decoder_h100": (decoder, (32, 32, 64), "mixed_bfloat16", H100),
    "pre_activation_h100": (pre_activation, IMAGE, "mixed_bfloat16", H100),
    "cross_stage_h100": (cross_stage, IMAGE, "mixed_bfloat16", H100),
    "excited_h100": (excited, IMAGE, "mixed_bfloat16", H100),
    "mixing_h100": (mixing, IMAGE, "mixed_bfloat16", H100),
    "upsampling_h100": (upsampling, IMAGE, "mixed_bfloat16", H100),
    "denoising_h100": (denoising, (64, 64, 128), "mixed_bfloat16", H100),
}


def plan_of(name):
    network, shape, policy, target = CASES[name]
    keras.config.set_dtype_policy(policy)
    x = keras.Input(shape, 128, dtype=keras.config.dtype_policy().compute_dtype)
    (plan,) = survey(keras.Model(x, network(x)), Options(), target).plans
    return describe(plan) + "\n"


@pytest.mark.parametrize("name", CASES)
def test_plan(name):
    assert plan_of(name) == (FOLDER / f"{name}.txt").read_text()


if __name__ == "__main__":
    for name in CASES:
        (FOLDER / f"{name}.txt").write_text(plan_of(name))
