"""The whole backward pass of a convolution, the ReLU before it and the batch norms before that."""

from typing import Any, NamedTuple

from keras import ops

from keras_fused import native
from keras_fused.native import Tensor
from keras_fused.ops import arguments
from keras_fused.ops.chain import reference, schedule
from keras_fused.ops.chain.convolutions import Convolver, choose_convolver
from keras_fused.ops.chain.direct import DirectRecord, Term
from keras_fused.ops.chain.gradient import Backflow
from keras_fused.ops.chain.norm import NormRows
from keras_fused.ops.chain.units import RELU, Convolution, Weights
from keras_fused.ops.convolution_arguments import convolution_of, image

# Checked operands by argument name. A shortcut's `residual_input` goes by `bn2_input`.
_Operands = dict[str, Tensor]


class DconvGradients(NamedTuple):
    """The results of `fused_dconv_drelu_dbn`."""

    grad_weight: Tensor
    grad_bn1_input: Tensor
    grad_bn1_gamma: Tensor
    grad_bn1_beta: Tensor
    grad_bn2_input: Tensor = None
    grad_bn2_gamma: Tensor = None
    grad_bn2_beta: Tensor = None


def fused_dconv_drelu_dbn(
    grad_output: Tensor,
    weight: Tensor,
    *,
    bn1_input: Tensor,
    bn1_mean: Tensor,
    bn1_inv_std: Tensor,
    bn1_gamma: Tensor,
    bn1_beta: Tensor,
    bn1_eqscale: Tensor = None,
    bn1_eqbias: Tensor = None,
    conv_input: Tensor = None,
    residual_input: Tensor = None,
    grad_output_add: Tensor = None,
    bn2_input: Tensor = None,
    bn2_mean: Tensor = None,
    bn2_inv_std: Tensor = None,
    bn2_gamma: Tensor = None,
    bn2_beta: Tensor = None,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    data_format: str | None = None,
    fuse_shortcut: bool = False,
    fuse_dual: bool = False,
    fuse_add: bool = False,
    exhaustive_search: bool = False,
) -> DconvGradients:
    """Computes the gradients of `conv(relu(z), weight)`, where `z` is `BN1(bn1_input)`.

    Args:
        grad_output: The gradient of the convolution's output.
        weight: The kernel, as (height, width, in, out).
        bn1_input: Images, of rank 4. `bn1_mean` and `bn1_inv_std` are their batch statistics.
        bn1_eqscale: With `bn1_eqbias`, BN1 as one multiply-add. Give them if the forward pass used
            them, so that both passes agree on the sign of every element.
        conv_input: `relu(z)`, if it was kept. Otherwise it is rebuilt.
        strides: An int or a (height, width) pair, as is `dilations`.
        paddings: An int, `(height, width)` or `(top, bottom, left, right)`.
        padding_algorithm: `"EXPLICIT"` for `paddings`, or `"SAME"` or `"VALID"`.
        groups: The convolution's groups.
        data_format: As in `shuffle_channel`.
        fuse_shortcut: Adds `residual_input` to `z`. Its gradient is `grad_bn2_input`.
        fuse_dual: Adds `BN2(bn2_input)` to `z`.
        fuse_add: Adds `grad_output_add` to the gradient of `relu(z)`.
        exhaustive_search: Times every candidate kernel for the shape, and remembers the best.

    Returns:
        A named tuple of gradients, with `None` for those that do not apply. Those of the weight,
        gamma and beta are float32 or wider.

    Example:
        >>> x = np.random.normal(size=(2, 5, 5, 4))
        >>> kf.ops.fused_dconv_drelu_dbn(
        ...     np.ones((2, 5, 5, 8)), np.ones((1, 1, 4, 8)), bn1_input=x,
        ...     bn1_mean=x.mean((0, 1, 2)), bn1_inv_std=1 / x.std((0, 1, 2)),
        ...     bn1_gamma=np.ones(4), bn1_beta=np.zeros(4),
        ... ).grad_bn1_input.shape
        TensorShape([2, 5, 5, 4])
    """
    if fuse_shortcut and fuse_dual:
        raise ValueError("Received: fuse_shortcut=True, fuse_dual=True. Only one can hold.")
    axis = arguments.channel_axis(data_format)
    first = arguments.floats("bn1_input", bn1_input)
    x = image("bn1_input", first, axis)
    convolution, kernel = convolution_of(
        x, weight, strides, paddings, dilations, padding_algorithm, groups, exhaustive_search
    )
    *shape, filters = convolution.output_shape(x.shape, kernel.shape)
    shape.insert(axis % 4, filters)
    grad = arguments.shaped("grad_output", grad_output, shape, arguments.dtype_of(x))
    operands = {
        "grad_output": arguments.move_axis(grad, axis, -1),
        "weight": kernel,
        "bn1_input": x,
    }

    def take_image(name: str, value: Tensor) -> Tensor:
        return arguments.move_axis(arguments.like(name, value, first), axis, -1)

    def take_vectors(prefix: str, **values: Tensor) -> None:
        for name, value in values.items():
            operands[prefix + name] = arguments.per_channel(prefix + name, value, x)

    take_vectors("bn1_", mean=bn1_mean, inv_std=bn1_inv_std, gamma=bn1_gamma, beta=bn1_beta)
    if bn1_eqscale is not None or bn1_eqbias is not None:
        take_vectors("bn1_", eqscale=bn1_eqscale, eqbias=bn1_eqbias)
    if conv_input is not None:
        operands["conv_input"] = take_image("conv_input", conv_input)
    if fuse_shortcut:
        operands["bn2_input"] = take_image("residual_input", residual_input)
    if fuse_dual:
        operands["bn2_input"] = take_image("bn2_input", bn2_input)
        take_vectors("bn2_", mean=bn2_mean, inv_std=bn2_inv_std, gamma=bn2_gamma, beta=bn2_beta)
    if fuse_add:
        operands["grad_output_add"] = take_image("grad_output_add", grad_output_add)

    if native.enabled():
        grads = native.backend().with_gradient_of(
            lambda *values: _reference(convolution, dict(zip(operands, values, strict=True))),
            list(operands.values()),
            lambda *values: _fused(convolution, dict(zip(operands, values, strict=True))),
        )
    else:
        grads = _reference(convolution, operands)
    found = DconvGradients(*grads)
    return found._replace(
        grad_bn1_input=arguments.move_axis(found.grad_bn1_input, -1, axis),
        grad_bn2_input=arguments.move_axis(found.grad_bn2_input, -1, axis),
    )


def _term(operands: _Operands, bn: str) -> Term:
    x, gamma = operands[f"{bn}_input"], operands.get(f"{bn}_gamma")
    if gamma is None:
        return Term(Convolver(), Weights(), x, None)
    mean, inv_std, beta = (operands[f"{bn}_{name}"] for name in ("mean", "inv_std", "beta"))
    affine = (mean, gamma * inv_std, beta)
    if f"{bn}_eqscale" in operands:
        affine = (ops.zeros_like(mean), operands[f"{bn}_eqscale"], operands[f"{bn}_eqbias"])
    table = NormRows(*affine, mean, inv_std, variance=ops.zeros_like(mean)).table()
    return Term(Convolver(), Weights(gamma=gamma, beta=beta), x, table)


def _fused(convolution: Convolution, operands: _Operands) -> list[Tensor]:
    terms = [_term(operands, bn) for bn in ("bn1", "bn2") if f"{bn}_input" in operands]
    convolver = choose_convolver(convolution, operands["weight"], terms[0].y)
    backflows = [convolver.backward(operands["grad_output"])]
    if "grad_output_add" in operands:
        backflows.append(Backflow.through(operands["grad_output_add"]))
    record = DirectRecord(terms, RELU, operands.get("conv_input"))
    (grad_weight, *_), unwound = schedule.dconv_drelu_dbn(backflows, record)
    grads = [grad_weight]
    for term, backflow, found in zip(terms, unwound.backflows, unwound.gradients, strict=True):
        grads += [backflow.to_input(term.y).gated(), found.gamma, found.beta]
    return [grad for grad in grads if grad is not None]


def _normalized(x: Tensor, mean: Tensor, inv_std: Tensor) -> Tensor:
    """Normalises by the given statistics, which autodiff then treats as those of `x`."""

    def follow(given: Tensor, taken: Tensor) -> Tensor:
        return ops.stop_gradient(given - taken) + taken

    centered = x - follow(mean, reference.channel_mean(x))
    return centered * ops.rsqrt(follow(inv_std**-2, reference.channel_mean(ops.square(centered))))


def _reference(convolution: Convolution, operands: _Operands) -> list[Tensor]:
    parts = [f"{bn}_{part}" for bn in ("bn1", "bn2") for part in ("input", "gamma", "beta")]
    names = [name for name in ("weight", *parts) if name in operands]

    def branch(given: _Operands, bn: str) -> Tensor:
        x = arguments.widen(given[f"{bn}_input"])
        if f"{bn}_gamma" not in given:
            return x
        normalized = _normalized(x, given[f"{bn}_mean"], given[f"{bn}_inv_std"])
        return normalized * given[f"{bn}_gamma"] + given[f"{bn}_beta"]

    def forward(*values: Tensor) -> list[Tensor]:
        given = operands | dict(zip(names, values, strict=True))
        z = branch(given, "bn1") + (branch(given, "bn2") if "bn2_input" in given else 0)
        activated = ops.cast(reference.activate(z, RELU), given["bn1_input"].dtype)
        return [reference.convolve(activated, given["weight"], convolution), activated][
            : len(upstream)
        ]

    upstream = [operands[name] for name in ("grad_output", "grad_output_add") if name in operands]
    return native.backend().vjp(forward, [operands[name] for name in names], upstream)
