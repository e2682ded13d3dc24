"""The whole backward pass of a convolution, the ReLU before it and the batch norms before that."""

from typing import Any, NamedTuple

from keras import ops

from keras_fused import arguments
from keras_fused.ir.nodes import Activation, Add, Value
from keras_fused.ir.settings import RELU
from keras_fused.native import Tensor
from keras_fused.ops.convolution_arguments import convolution_of, image
from keras_fused.runtime import Computation
from keras_fused.runtime.gradients import compute_gradients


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
    geometry = (strides, paddings, dilations, padding_algorithm, groups)
    window, kernel = convolution_of(x, weight, *geometry)
    shape = arguments.move_size(window.output_shape(ops.shape(x), kernel.shape[3]), -1, axis)
    grad = arguments.shaped("grad_output", grad_output, shape, arguments.dtype_of(x))
    c = Computation()
    differentiated: list[Value] = []

    def take_image(name: str, value: Tensor) -> Tensor:
        return arguments.move_axis(arguments.like(name, value, first), axis, -1)

    def normalized(bn: str, tensor: Tensor, **vectors: Tensor) -> Value:
        y = c.tensor(tensor)
        gamma, beta, *given = (
            c.weight(name, arguments.per_channel(f"{bn}_{name}", vector, x), y)
            for name, vector in vectors.items()
        )
        differentiated.extend([y, gamma, beta])
        return c.norm(y, 3, "given", gamma, beta=beta, statistics=tuple(given)).output

    vectors = {"gamma": bn1_gamma, "beta": bn1_beta, "mean": bn1_mean, "inv_std": bn1_inv_std}
    if bn1_eqscale is not None or bn1_eqbias is not None:
        vectors |= {"eqscale": bn1_eqscale, "eqbias": bn1_eqbias}
    z = normalized("bn1", x, **vectors)
    if fuse_shortcut:
        differentiated.append(c.tensor(take_image("residual_input", residual_input)))
        z = c.pointwise(Add, z, differentiated[-1])
    if fuse_dual:
        vectors = {"gamma": bn2_gamma, "beta": bn2_beta, "mean": bn2_mean, "inv_std": bn2_inv_std}
        z = c.pointwise(Add, z, normalized("bn2", take_image("bn2_input", bn2_input), **vectors))
    activated, weights = c.pointwise(Activation, z, function=RELU), c.weight("weight", kernel, z)
    search = arguments.flag("exhaustive_search", exhaustive_search)
    output = c.conv(activated, 3, weights, window)
    upstream = {output: arguments.move_axis(grad, axis, -1)}
    if fuse_add:
        upstream[activated] = take_image("grad_output_add", grad_output_add)
    known = {} if conv_input is None else {activated: take_image("conv_input", conv_input)}
    wanted = [weights, *differentiated]
    found = DconvGradients(*compute_gradients(c, upstream, known, wanted, search))
    return found._replace(
        grad_bn1_input=arguments.move_axis(found.grad_bn1_input, -1, axis),
        grad_bn2_input=arguments.move_axis(found.grad_bn2_input, -1, axis),
    )
