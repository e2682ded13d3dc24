"""The RReLU layer."""

from typing import Any

import keras

from keras_fused import arguments
from keras_fused.layers.base import FusedLayer
from keras_fused.native import Tensor
from keras_fused.ops.rrelu import rrelu, slope_range


@keras.saving.register_keras_serializable("keras_fused")
class RReLU(FusedLayer):
    """A leaky ReLU that draws a slope for each element in training, and uses the mean otherwise.

    No noise tensor is kept for the backward pass, which draws the slopes again.

    Args:
        lower: The smallest slope, at least 0.
        upper: The largest slope, at most 1.
        seed: An int that makes the sequence of draws repeatable.

    Example:
        >>> kf.RReLU(0.25, 0.75)(np.array([-4.0, 4.0])).numpy()
        array([-2.,  4.], dtype=float32)
    """

    saved = ("lower", "upper", "seed")

    def __init__(
        self, lower: float = 1 / 8, upper: float = 1 / 3, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.lower, self.upper = slope_range(lower, upper)
        self.seed = None if seed is None else arguments.integer("seed", seed)
        self.seed_generator = keras.random.SeedGenerator(self.seed)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return rrelu(inputs, self.lower, self.upper, bool(training), self.seed_generator)
