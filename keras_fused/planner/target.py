"""What a plan is made for."""

import dataclasses
from typing import Literal

from keras_fused.ir.sizes import NOMINAL_BATCH

LANES = {"float16": 8, "bfloat16": 8, "float32": 4}  # the elements in 16 bytes
MULTIPLE = 8  # of channels, which fills those bytes in every dtype
WIDEST = 1 << 15


@dataclasses.dataclass(frozen=True)
class Target:
    """The machine and the circumstances. The default is a CPU that trains.

    Attributes:
        generations: The matrix kernels of each GPU: 75, 80 or 90. Without any, there are none.
        xla: Whether the stock layers would be compiled by XLA for a GPU.
        onednn: Whether they would run on TensorFlow's CPU kernels.
        torch: Whether they would run on PyTorch.
        tf32: Whether a float32 GEMM may round its operands.
        training: Whether a backward pass is expected.
        lean: Whether it is so unlikely that the forward pass should write nothing for its sake.
        batch: The size of a batch that is unknown while tracing.
        shards: How many ways a `keras.distribution` splits the batch.
        insist: Whether the user asked for the kernels by name, so that gain is not a condition.
        search: Whether the runtime is to time the tilings of each matrix kernel.
        implicit_gemm: When those kernels compute a convolution that they can.
    """

    gpu: bool = False
    generations: frozenset[int] = frozenset()
    xla: bool = False
    onednn: bool = False
    torch: bool = False
    tf32: bool = True
    training: bool = True
    lean: bool = False
    batch: int = NOMINAL_BATCH
    shards: int = 1
    insist: bool = False
    search: bool = False
    implicit_gemm: Literal["if faster", "always", "never"] = "if faster"

    @property
    def infers_with_onednn(self) -> bool:
        """Whether the stock layers are at their best: little but arithmetic, in wider vectors."""
        return self.onednn and not self.training

    def has_gemm(self, dtype: str, *widths: int | None) -> bool:
        """Returns whether the matrix kernels serve matrices of these widths."""
        if not self.generations or dtype not in LANES or (dtype == "float32" and not self.tf32):
            return False
        fits = all(width and width <= WIDEST and width % LANES[dtype] == 0 for width in widths)
        return fits and (dtype == "float16" or min(self.generations) >= 80)
