"""The kernels of an MLP."""

from keras_fused.planner.kernels.declaration import Kernel, Stage, Store, named
from keras_fused.planner.kernels.forward import OUT

_GATE = named("function plain") | {"axis": ""}
_MATMUL = Stage("matmul", named("matrix bias"), lambda op: op.context.has_epilogue)
_PLAIN = Stage("gate", _GATE | {"plain": ""}, lambda op: op.settings["plain"])

KERNELS = [
    Kernel("Activate", "x", [_PLAIN, OUT]),
    Kernel("SwiGLU", "x", [Stage("gate", named("function axis") | {"plain": ""}), OUT]),
    Kernel(
        "FeedForwardGate",
        "x",
        [
            _MATMUL,
            Stage("drop_gates", named("keep")),
            Store("packed", is_optional=True),
            Stage("gate", _GATE),
            OUT,
        ],
        requires=["matmul", "gate"],
    ),
    Kernel(
        "FeedForwardGateGrad",
        "grad",
        [
            _MATMUL._replace(takes={"matrix": "matrix", "transposed": ""}),
            Stage("gate_grad", _GATE | named("packed"), gives=named("activated")),
            Store("grad_packed"),
            Stage("bias_grad", gives={"out": "grad_bias"}),
        ],
        requires=["gate_grad"],
        accepts=lambda given, results: given["plain"] or "grad_bias" not in results,
    ),
]
