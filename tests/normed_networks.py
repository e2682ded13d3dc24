"""Blocks of diffusion models, ConvNeXt and transformers, each with the patterns that it has."""

from keras import layers, ops
from small_networks import LayerScale


def conv(x, filters=8, size=3, **options):
    return layers.Conv2D(filters, size, padding="same", **options)(x)


def normed(x):
    return ops.silu(layers.GroupNormalization(2)(x))


def embedding(x):
    """Stands for that of a diffusion model's time."""
    return layers.Reshape((1, 1, 8))(layers.Dense(8)(ops.max(x, (1, 2))))


def diffusion(x):
    for _ in range(2):
        x = x + conv(normed(conv(normed(x))))
    return normed(x)


def time_shift(x):
    return conv(normed(conv(x) + embedding(x)))


def modulation(x):
    return conv(ops.silu(layers.GroupNormalization(4)(x) * (1 + embedding(x)) + embedding(x)))


def post_activation(x):
    y = layers.GroupNormalization(-1)(conv(normed(conv(x))))
    return ops.tanh(y + x)


def mlp(x):
    return layers.Dense(x.shape[-1])(layers.Dense(32, "gelu")(x))


def convnext(x):
    return x + LayerScale()(mlp(layers.LayerNormalization()(conv(x, size=7, groups=8))))


def transformer(x):
    x = x + layers.Dense(8)(x)
    x = x + mlp(layers.LayerNormalization()(x))
    return layers.RMSNormalization()(x)


NETWORKS = {
    diffusion: ["bias, sum, group norm, activation", "bias, group norm, activation"],
    time_shift: ["bias, shift, group norm, activation"],
    modulation: ["group norm, scale, shift, activation"],
    post_activation: ["bias, group norm, sum, activation"],
    convnext: ["bias, layer norm, MLP, scale"],
    transformer: ["bias, sum, layer norm, MLP"],
}
