"""The networks of the benchmark."""

from keras import layers, ops

from keras_fused.bench.kits import StockKit
from keras_fused.native import Tensor


def resnet50(kit: StockKit, x: Tensor) -> Tensor:
    """ResNet-50 v1.5."""
    x = kit.block(x, [64], [7], [2], max_pool=(3, 2))
    for stage, repeats in enumerate((3, 4, 6, 3)):
        filters, strides = [64 << stage, 64 << stage, 256 << stage], [1, 2 if stage else 1, 1]
        x = kit.block(x, filters, [1, 3, 1], strides, shortcut=True, repeats=repeats)
    return classify(kit, x)


def shufflenet(kit: StockKit, x: Tensor) -> Tensor:
    """ShuffleNetV2 1.0x. Its depthwise convolutions are stock layers in both kits."""

    def pointwise(x: Tensor, filters: int) -> Tensor:
        return kit.block(x, [filters], [1], [1])

    def separable(x: Tensor, filters: int, stride: int) -> Tensor:
        depthwise = layers.DepthwiseConv2D(3, stride, "same", use_bias=False)
        return pointwise(kit.norm(kit.apply(depthwise, x)), filters)

    x = kit.block(x, [24], [3], [2], max_pool=(3, 2))
    for stage, repeats in enumerate((4, 8, 4)):
        width = 58 << stage
        halves = [separable(x, width, 2), separable(pointwise(x, width), width, 2)]
        for _ in range(repeats - 1):
            kept, changed = ops.split(kit.shuffle(ops.concatenate(halves, -1), 2), 2, -1)
            halves = [kept, separable(pointwise(changed, width), width, 1)]
        x = kit.shuffle(ops.concatenate(halves, -1), 2)
    return classify(kit, pointwise(x, 1024))


def swiglu_mlp(kit: StockKit, x: Tensor) -> Tensor:
    """The feed-forward halves of eight transformer blocks."""
    for _ in range(8):
        x = x + kit.feed_forward(x, 2816)
    return kit.apply(layers.Dense(1000), ops.mean(x, 1))


def input_shape(name: str, size: int) -> tuple[int, ...]:
    """Returns the shape of one sample: 128 tokens, or an image of this size."""
    return (128, 1024) if name == "swiglu_mlp" else (size, size, 3)


def classify(kit: StockKit, x: Tensor) -> Tensor:
    """Ends an image network."""
    return kit.apply(layers.Dense(1000), layers.GlobalAveragePooling2D()(x))


NETWORKS = {"resnet50": resnet50, "shufflenet": shufflenet, "swiglu_mlp": swiglu_mlp}
