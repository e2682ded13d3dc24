"""Two sets of building blocks, so that one function builds a model and its stock twin."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers, ops

import keras_fused as kf
from keras_fused.native import Tensor


def stock_swiglu(x: Tensor) -> Tensor:
    """SwiGLU in `keras.ops`."""
    gate, value = ops.split(x, 2, -1)
    return ops.silu(gate) * value


def stock_shuffle(x: Tensor, groups: int) -> Tensor:
    """The channel shuffle in `keras.ops`."""
    _, height, width, channels = x.shape
    x = ops.reshape(x, (-1, height, width, groups, channels // groups))
    return ops.reshape(ops.transpose(x, (0, 1, 2, 4, 3)), (-1, height, width, channels))


def stock_slopes(x: Tensor, seed: Any) -> Tensor:
    """RReLU's default slopes in `keras.random`."""
    return keras.random.uniform(ops.shape(x), 1 / 8, 1 / 3, x.dtype, seed)


class StockRReLU(layers.Layer):
    """RReLU as one would write it without this package."""

    def __init__(self) -> None:
        super().__init__()
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        slopes = stock_slopes(x, self.seed_generator) if training else (1 / 8 + 1 / 3) / 2
        return ops.where(x < 0, x * slopes, x)


class StockKit:
    """Builds from stock layers. `made` lists the layers in an order that both kits share."""

    def __init__(self, momentum: float = 0.99) -> None:
        self.momentum = momentum
        self.made: list[layers.Layer] = []

    def apply(self, layer: layers.Layer, x: Tensor) -> Tensor:
        self.made.append(layer)
        return layer(x)

    def norm(self, x: Tensor) -> Tensor:
        return self.apply(layers.BatchNormalization(momentum=self.momentum), x)

    def block(
        self,
        x: Tensor,
        filters: Sequence[int],
        sizes: Sequence[int],
        strides: Sequence[int],
        shortcut: bool = False,
        repeats: int = 1,
        max_pool: tuple[int, int] | None = None,
    ) -> Tensor:
        def conv_norm(x: Tensor, *shape: int) -> Tensor:
            return self.norm(self.apply(layers.Conv2D(*shape, "same", use_bias=False), x))

        for repeat in range(repeats):
            y, steps = x, [1] * len(filters) if repeat else strides
            for index, shape in enumerate(zip(filters, sizes, steps, strict=True)):
                y = conv_norm(layers.ReLU()(y) if index else y, *shape)
            if shortcut:
                y = y + (x if x.shape == y.shape else conv_norm(x, filters[-1], 1, max(steps)))
            x = layers.ReLU()(y)
        return layers.MaxPooling2D(*max_pool, "same")(x) if max_pool else x

    def shuffle(self, x: Tensor, groups: int) -> Tensor:
        return stock_shuffle(x, groups)

    def swiglu(self, x: Tensor) -> Tensor:
        return stock_swiglu(x)

    def feed_forward(self, x: Tensor, width: int) -> Tensor:
        gate, up = (self.apply(layers.Dense(width, use_bias=False), x) for _ in range(2))
        return self.apply(layers.Dense(x.shape[-1], use_bias=False), ops.silu(gate) * up)

    def rrelu(self, x: Tensor) -> Tensor:
        return StockRReLU()(x)


class FusedKit(StockKit):
    """Builds from this package's layers."""

    def block(self, x: Tensor, *shape: Any, **options: Any) -> Tensor:
        options["momentum"] = self.momentum
        return self.apply(kf.FusedConvBNReLUBlock(*shape, **options), x)

    def shuffle(self, x: Tensor, groups: int) -> Tensor:
        return kf.ShuffleChannel(groups)(x)

    def swiglu(self, x: Tensor) -> Tensor:
        return kf.SwiGLU()(x)

    def feed_forward(self, x: Tensor, width: int) -> Tensor:
        return self.apply(kf.SwiGLUFeedForward(width), x)

    def rrelu(self, x: Tensor) -> Tensor:
        return kf.RReLU()(x)


def twins(
    network: Callable[[StockKit, Tensor], Tensor], shape: Sequence[int], momentum: float = 0.99
) -> dict[str, keras.Model]:
    """Builds a network from each kit, with the same weights. The keys are `stock` and `fused`."""
    kits, models = {"stock": StockKit(momentum), "fused": FusedKit(momentum)}, {}
    for side, kit in kits.items():
        x = keras.Input(shape)
        models[side] = keras.Model(x, network(kit, x), name=side)
    weights = ([w for layer in kit.made for w in layer.weights] for kit in kits.values())
    for source, target in zip(*weights, strict=True):
        target.assign(source.numpy())  # a copy, since JAX consumes the arrays that it trains
    return models
