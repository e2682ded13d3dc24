"""Random graphs of convolutions and memory-bound ops."""

import functools
import itertools
import random

import keras
from keras import layers, ops
from small_networks import LayerScale, conv, excited, norm

import keras_fused as kf

SHAPE = (4, 8, 8)
ACTIVATIONS = ["relu", "relu", "relu6", "leaky_relu", "silu", "hard_silu", "elu", "tanh", "linear"]


class Drawing:
    """Each step reads the newest tensors most often, and returns new ones."""

    def __init__(self, seed):
        self.rng, self.tensors = random.Random(seed), []

    def pick(self, fits=lambda _: True):
        fitting = [x for x in self.tensors if fits(x)]
        return fitting[-1 - min(int(self.rng.expovariate(1.2)), len(fitting) - 1)]

    def others(self, x, axes):
        count = self.rng.choice([1, 1, 2, 3])
        fitting = [y for y in self.tensors if y.shape[axes] == x.shape[axes]]
        return self.rng.choices(fitting[-5:], k=count)

    def convolved(self, x, **options):
        size, bias = self.rng.choice([1, 1, 3]), self.rng.random() < 0.4
        if self.rng.random() < 0.15:
            window = (3, 3 * size)
            return layers.DepthwiseConv2D(window, padding="same", use_bias=bias, **options)(x)
        return conv(x, self.rng.choice([8, 16, x.shape[-1]]), size, use_bias=bias, **options)

    def activated(self, x):
        x = norm(x, trainable=self.rng.random() < 0.85)
        others = [layers.PReLU("random_normal", shared_axes=[1, 2]), kf.Clip(-0.5, 1.25)]
        others.append(kf.RReLU())
        return self.rng.choice([*map(layers.Activation, ACTIVATIONS), *others])(x)

    def conv_block(self, x):
        return [self.activated(self.convolved(x))]

    def pre_activation(self, x):
        return [self.convolved(self.activated(x))]

    def own_activation(self, x):
        return [self.convolved(x, activation=self.rng.choice(ACTIVATIONS))]

    def bare_activation(self, x):
        x = layers.Activation(self.rng.choice(ACTIVATIONS))(x)
        if self.rng.random() < 0.5:
            x = layers.DepthwiseConv2D(self.rng.choice([3, 5]), padding="same", use_bias=False)(x)
        return [norm(self.convolved(x))]

    def concatenation(self, x):
        parts = [x, *self.others(x, slice(1, 3))]
        self.rng.shuffle(parts)
        return [layers.Concatenate()(parts)] if sum(y.shape[-1] for y in parts) <= 64 else []

    def dense_layers(self, x):
        found = [x]
        for _ in range(self.rng.randint(1, 3) * (x.shape[-1] <= 32)):
            new = conv(self.activated(found[-1]), 8, self.rng.choice([1, 1, 3]), use_bias=False)
            found.append(layers.Concatenate()([found[-1], new][:: self.rng.choice([1, 1, -1])]))
        return found[1:]

    def split(self, x):
        return list(ops.split(x, 2, -1)) if x.shape[-1] % 16 == 0 else []

    def sum(self, x):
        total = layers.Add()([x, *self.others(x, slice(1, 4))])
        return [self.rng.choice([total, ops.relu(total), ops.leaky_relu(total, 0.25)])]

    def pool(self, x):
        kind = self.rng.choice([layers.MaxPooling2D, layers.AveragePooling2D])
        return [kind(self.rng.choice([1, 2, 2]), 2)(x)] if x.shape[1] > 2 else []

    def overlapping_pool(self, x):
        return [layers.MaxPooling2D(self.rng.choice([2, 3, 5]), 1, "same")(x)]

    def scale(self, x):
        return [self.rng.choice([LayerScale(), lambda x: x * 0.3, lambda x: x / 3 * 2])(x)]

    def upsampling(self, x):
        return [layers.UpSampling2D()(x)] if x.shape[1] < 4 else []

    def decoder(self, x):
        (x,) = self.upsampling(x) or [x]
        skips = [y for y in self.tensors if y.shape[1] == x.shape[1] and y.shape[-1] <= 32]
        parts = [x, *self.rng.choices(skips, k=self.rng.choice([0, 1, 1, 2]))]
        self.rng.shuffle(parts)
        x = layers.Concatenate()(parts) if parts[1:] else x
        return self.rng.choice([self.conv_block, self.own_activation])(x)

    def transposed(self, x):
        strides, size = 1 + (x.shape[1] < 4), self.rng.choice([2, 3, 4])
        y = layers.Conv2DTranspose(self.rng.choice([8, 16]), size, strides, "same")(x)
        return [self.activated(y) if self.rng.random() < 0.7 else y]

    def strided(self, x):
        return [self.activated(conv(x, 16, strides=2))] if x.shape[1] > 2 else []

    def dropout(self, x):
        noise = self.rng.choice([None, (None, 1, 1, 1), (None, 1, 1, None)])
        return [layers.Dropout(0.25, noise, seed=len(self.tensors))(x)]

    def excitation(self, x):
        return [excited(x, self.rng.random() < 0.5)]

    def __call__(self, x):
        steps = [
            self.conv_block,
            self.conv_block,
            self.pre_activation,
            self.own_activation,
            self.bare_activation,
            self.concatenation,
        ]
        steps += [self.dense_layers, self.split, self.sum, self.sum, self.pool, self.upsampling]
        steps += [self.dropout, self.excitation, self.overlapping_pool, self.scale]
        steps += [self.transposed, self.strided, self.decoder]
        self.tensors, read = [ops.silu(norm(conv(x, 16, use_bias=False)))], set()
        for step in self.rng.choices(steps, k=self.rng.randint(4, 12)):
            made = step(x := self.pick())
            self.tensors += made
            read |= {id(x)} if made else set()
        ends = [y for y in self.tensors if id(y) not in read]
        sized = itertools.chain.from_iterable(self.upsampling(y) or [y] for y in ends)
        y = self.activated(layers.Concatenate()(list(sized)))
        return layers.GlobalAveragePooling2D()(y) if self.rng.random() < 0.2 else y


def upsampling_decoder(seed):
    """Draws a model in 1D to 3D whose two levels each upsample, may concatenate, and convolve."""
    rng, rank = random.Random(seed), (2, 1, 2, 3)[seed % 4]
    convolution, upsampling = (getattr(layers, f"{x}{rank}D") for x in ("Conv", "UpSampling"))

    def block(x, filters, size, strides=1):
        x = convolution(filters, size, strides, "same", use_bias=rng.random() < 0.6)(x)
        x = norm(x, trainable=rng.random() < 0.8) if rng.random() < 0.6 else x
        # TensorFlow rounds a slope to float32, which leaves this one exact.
        leaky = functools.partial(ops.leaky_relu, negative_slope=0.25)
        return rng.choice([ops.relu, leaky, ops.silu, ops.tanh, lambda x: x])(x)

    cells = [[*rng.choices([1, 2, 2], k=rank - 1), 2] for _ in range(2)]
    sides = [rng.randint(1, 3) * first * second for first, second in zip(*cells, strict=True)]
    levels = [ops.silu(norm(convolution(16, 1)(inputs := keras.Input((*sides, 8)))))]
    for strides in cells:
        levels.append(block(levels[-1], rng.choice([8, 16, 24]), 3, strides))
    x = levels.pop()
    for sizes, widths in zip(cells[::-1], [(8, 16, 40), (1, 3, 16)], strict=True):
        skip, parts = levels.pop(), [upsampling(sizes[0] if rank == 1 else sizes)(x)]
        parts += [skip, block(skip, 8, 1)][: rng.choice([0, 1, 1, 2])]
        rng.shuffle(parts)
        size = 1 if rng.random() < 0.3 else rng.choices([1, 3, 3, 5 if rank < 3 else 3], k=rank)
        x = block(ops.concatenate(parts, -1) if parts[1:] else parts[0], rng.choice(widths), size)
    return keras.Model(inputs, x)
