"""What each kernel can compute, as the stages that a value goes through from load to store.

A stage is one op, and any stage may be missing unless the kernel `requires` it. The `fuse` pass
reads nothing else, so a stage that is listed here is used beside every neighbour. Of two kernels
that can compute the same ops, the earlier one is the faster.
"""

from keras_fused.planner.kernels import backward, forward, mlp

KERNELS = [*forward.KERNELS, *backward.KERNELS, *mlp.KERNELS]

# These add up a value, and leave it as it is.
REDUCTIONS = frozenset({"statistics", "norm_sums", "prelu_sums", "bias_grad"})
# These take their two operands in either order.
SUMS = frozenset({"add_grads", "residual"})
# The backend runs these where they join no kernel.
BACKEND_OPS = frozenset({"add_grads", "bias_grad", "spread", "matmul", "drop_gates"})
# These are never computed twice.
GEMMS = frozenset({"gemm", "folded_gemm", "gemm_dgrad", "gemm_wgrad", "matmul"})
IMPLICIT_GEMMS = frozenset({"fprop", "conv_dgrad", "conv_wgrad"})
CONVOLUTIONS = GEMMS | IMPLICIT_GEMMS | {"depthwise", "depthwise_grad"}
