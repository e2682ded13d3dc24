"""Both passes of attention, set against their limit and against cuDNN's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import keras_fused as kf
from keras_fused import native
from keras_fused.bench import measure
from keras_fused.native import Tensor, matrix

_SIDE = 8192  # of the GEMM that gives the limit of arithmetic, and of the copy that gives memory's


class Problem(NamedTuple):
    batch: int
    length: int
    heads: int
    key_heads: int
    depth: int
    is_causal: bool = False
    dropout: float = 0.0

    @property
    def multiply_adds(self) -> float:
        """Two GEMMs going forward and five going back, which is the least for flash attention."""
        scores = self.batch * self.heads * self.length**2 / (1 + self.is_causal)
        return 7 * scores * self.depth

    @property
    def elements_moved(self) -> int:
        return 6 * self.batch * self.length * (self.heads + self.key_heads) * self.depth


PROBLEMS = [
    Problem(128, 196, 12, 12, 64),
    Problem(32, 512, 12, 12, 64),
    Problem(32, 512, 12, 12, 64, dropout=0.1),
    Problem(4, 2048, 16, 4, 64, is_causal=True),
    Problem(4, 2048, 16, 4, 128, is_causal=True),
    Problem(1, 16384, 16, 4, 64, is_causal=True),
]


def _step(attend: Callable[..., Tensor], tensors: list[Tensor]) -> Callable[[], Any]:
    def both_passes(grad: Tensor, *operands: Tensor) -> Any:
        return native.backend().vjp(attend, operands, grad)

    return functools.partial(measure.driver().compiled(both_passes, True), *tensors)


def _milliseconds(problem: Problem, dtype: str) -> dict[str, float]:
    """Keras reaches cuDNN's attention only on JAX, in 16 bits and without dropout."""
    heads = (problem.heads, problem.heads, problem.key_heads, problem.key_heads)
    shapes = [(problem.batch, problem.length, count, problem.depth) for count in heads]
    tensors = [keras.random.normal(shape, dtype=dtype) for shape in shapes]
    settings: dict[str, Any] = {
        "is_causal": problem.is_causal,
        "dropout": problem.dropout,
        "seed": 1,
    }
    steps = {"ours": _step(functools.partial(kf.ops.attention, **settings), tensors)}
    has_cudnn = dtype != "float32" and min(matrix.architectures()) >= 80
    if keras.backend.backend() == "jax" and has_cudnn and not problem.dropout:
        settings = {"is_causal": problem.is_causal, "flash_attention": True}
        steps["cuDNN"] = _step(functools.partial(ops.dot_product_attention, **settings), tensors)
        measure.check("attention", steps["ours"](), steps["cuDNN"](), 0.02)
    return measure.milliseconds(steps)


def table(policy: str) -> Iterator[str]:
    """Yields a line for each problem. Its limit is the longer of a GEMM's time and a copy's."""
    if not native.load().gpus:
        raise ValueError("--kernels needs a GPU")
    dtype, compiled = keras.DTypePolicy(policy).compute_dtype, measure.driver().compiled
    x, wide = (keras.random.normal((rows, _SIDE), dtype=dtype) for rows in (_SIDE, 8 * _SIDE))
    gemm, copy = (compiled(op, True) for op in (ops.matmul, ops.negative))
    ms = measure.milliseconds({"GEMM": lambda: gemm(x, x), "copy": lambda: copy(wide)})
    yield "batch  length   heads  depth  causal  dropout      ms  share  cuDNN's ms  share"
    for problem in PROBLEMS:
        arithmetic = problem.multiply_adds / _SIDE**3 * ms["GEMM"]
        least = max(arithmetic, problem.elements_moved / (2 * np.prod(wide.shape)) * ms["copy"])
        batch, length, heads, key_heads, depth, is_causal, dropout = problem
        line = f"{batch:5}{length:8}{f'{heads}/{key_heads}':>8}{depth:7}"
        line += f"{'yes' if is_causal else 'no':>8}{dropout:9}"
        times = zip(_milliseconds(problem, dtype).values(), (8, 12), strict=False)
        yield line + "".join(f"{time:{width}.3f}{least / time:7.0%}" for time, width in times)
