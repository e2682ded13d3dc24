"""What a plan is made for."""

import dataclasses
from typing import Literal

LANES = {"float16": 8, "bfloat16": 8, "float32": 4}  # the elements in 16 bytes
MULTIPLE = 8  # of channels, which fills those bytes in every dtype
_WIDEST = 1 << 15
# Multiply-adds for each element moved. Above this, the arithmetic of `mma.sync` is the limit. The
# backend's product is so much faster that the passes around it do not matter.
MOST_ARITHMETIC = 320


@dataclasses.dataclass(frozen=True)
class Target:
    """The machine and the circumstances. The default is a CPU that trains.

    Attributes:
        generations: The matrix kernels of each GPU: 75, 80 or 90. Without any, there are none.
        xla: Whether the stock layers would be compiled by XLA for a GPU.
        onednn: Whether they would run on TensorFlow's CPU kernels.
        tf32: Whether a float32 product may round its operands.
        training: Whether a backward pass is expected.
        lean: Whether it is so unlikely that the forward pass should write nothing for its sake.
        shards: How many ways a `keras.distribution` splits the batch.
        insist: Whether the user asked for the kernels by name, so that gain is not a condition.
        search: Whether the runtime is to time the tilings of each matrix kernel.
        windows: When the window kernels compute a convolution that they can.
    """

    gpu: bool = False
    generations: frozenset[int] = frozenset()
    xla: bool = False
    onednn: bool = False
    tf32: bool = True
    training: bool = True
    lean: bool = False
    shards: int = 1
    insist: bool = False
    search: bool = False
    windows: Literal["if faster", "always", "never"] = "if faster"

    @property
    def infers_with_onednn(self) -> bool:
        """Whether the stock layers are at their best: little but arithmetic, in wider vectors."""
        return self.onednn and not self.training

    def multiplies(self, dtype: str, *widths: int | None) -> bool:
        """Returns whether the matrix kernels serve a product of matrices with these widths."""
        if not self.generations or dtype not in LANES or (dtype == "float32" and not self.tf32):
            return False
        fits = all(width and width <= _WIDEST and width % LANES[dtype] == 0 for width in widths)
        return fits and (dtype == "float16" or min(self.generations) >= 80)

    def gains_by_multiplying(self, dtype: str, depth: int | None, width: int | None) -> bool:
        """Returns whether they serve a 1x1 convolution, and beat the backend's and its passes."""
        if not depth or not width or not self.multiplies(dtype, depth, width):
            return False
        return min(self.generations) == 90 or depth * width < MOST_ARITHMETIC * (depth + width)

    def multiplies_dense(self, dtype: str, *widths: int | None) -> bool:
        """Returns whether our product with an epilogue beats the backend's and a pass after it."""
        return self.generations == {90} and dtype != "float32" and self.multiplies(dtype, *widths)
