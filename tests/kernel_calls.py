"""A valid call of every form of every kernel, and a way to run it without TensorFlow."""

import math
import struct

import numpy as np

DTYPES = ("float16", "bfloat16", "float32", "float64")
UNIT = {"bfloat16": 2**-8, "float16": 2**-11, "tf32": 2**-11, "float32": 2**-21, "float64": 2**-44}
_VALUES = {"x", "y", "x2", "grad", "noise", "second", "addend", "grad_z", "low", "high"}
_VALUES |= {"matrix", "bias", "packed", "into", "grad2", "shortcut", "like"}
_VALUES |= {"query", "key", "value", "out", "logits", "cos", "sin"}
_OTHERS = {"seed": "int64", "taps": "uint8", "mask": "uint8", "keep": "uint8"}
_OTHERS |= {"states": "uint8", "bits": "uint8"}
_GUARD = 0xFF  # a NaN in every dtype


def real(value):
    return struct.unpack("q", struct.pack("d", value))[0]


def unreal(bits):
    return struct.unpack("d", struct.pack("q", bits))[0]


def lanes(dtype):
    return 16 // np.dtype(storage(dtype)).itemsize


def storage(dtype):
    return "uint16" if dtype == "bfloat16" else dtype


def dtype_of(operand, dtype):
    wide = "float64" if dtype == "float64" else "float32"
    return dtype if operand in _VALUES else _OTHERS.get(operand, wide)


SMALL_WINDOWS = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)]  # depthwise sizes and strides
RELU = {"ceiling": real(math.inf)}
EPSILON = {"epsilon": real(1e-3)}
PLAIN_GELU = {"gate": 1, "plain": 1, "want_grad_bias": 1}
SLOPES = {"lower": real(0.1), "upper": real(0.4)}


def slid(shape, span, stride):
    """Returns the attributes of a window with "same" padding, and its output's shape."""
    window = {"size_h": span, "size_w": span, "stride_h": stride, "stride_w": stride, "same": 1}
    return window, (shape[0], -(-shape[1] // stride), -(-shape[2] // stride), shape[3])


def plain_calls(size, width):
    """Yields `(kernel, arguments)`: a shape for each input, and an int for each attribute."""
    x, vector, norm = (*size, width), (width,), (6, width)
    packed, sums = (*size, 2 * width), {"grad_beta": vector, "grad_gamma": vector}
    shortcut = {"x2": x, "norm2": norm}
    yield "SwiGLU", {"x": x, "y": x}
    yield "SwiGLU", {"x": packed, "axis": 3}
    yield "SwiGLUGrad", {"grad": x, "x": x, "y": x, "want_x": 1, "want_y": 1}
    yield "SwiGLUGrad", {"grad": x, "x": packed, "axis": 3}
    yield "RReLU", {"x": x, "seed": (2,), "return_noise": 1, **SLOPES}
    yield "RReLU", {"x": x, **SLOPES}
    yield "RReLUGrad", {"grad": x, "x": x, "seed": (2,), **SLOPES}
    yield "RReLUGrad", {"grad": x, "x": x, "noise": x}
    yield "Clip", {"x": x, "low": (), "high": ()}
    yield "ClipGrad", {"grad": x, "x": x, "low": ()}
    for kernel in ("ShuffleChannel", "ShuffleChannelGrad"):
        yield kernel, {"x": (size[0], 6, size[1] * width), "groups": 3, "axis": 1}
        yield kernel, {"x": packed, "groups": 2, "axis": 3}
        yield kernel, {"x": (*size, 3 * width), "groups": 3, "axis": 3}
    yield "Statistics", {"x": x, "gamma": vector, "beta": vector, **EPSILON}
    yield "Normalize", {"x": x, "norm": norm, "activation": 1}
    yield "Normalize", {"x": x, "norm": norm, **shortcut, **RELU}
    grad_z = {"grad": x, "x": x, "norm": norm}
    yield "NormalizeSums", {**grad_z, "activation": 2, "want_activated": 1}
    yield "NormalizeSums", {**grad_z, "addend": x, **shortcut, **RELU, "want_grad_z": 1}
    yield "NormalizeGrad", {**grad_z, **sums, **RELU}
    yield "ConcatShuffle", {"x": x, "y": x}
    yield "ConcatShuffleGrad", {"grad": packed}
    yield "FeedForwardGateGrad", {"grad": x, "packed": packed, "want_activated": 1}
    yield "FeedForwardGateGrad", {"grad": x, "packed": x, **PLAIN_GELU}
    for gate in (1, 2, 3):
        yield "SwiGLU", {"x": x, "y": x, "gate": gate}
        yield "SwiGLUGrad", {"grad": x, "x": packed, "axis": 3, "gate": gate}
    yield from sample_calls(size, width)
    for activation, (span, stride) in enumerate([(3, 1), (5, 2), (3, 2), (5, 1), (7, 1), (7, 2)]):
        window, out = slid(x, span, stride)
        source = {"x": x, "weight": (span, span, width, 1), **window, **RELU}
        if activation < 3:
            source |= {"x_norm": norm, "activation": activation}
            yield "Depthwise", {**source, "gamma": vector, "beta": vector, **EPSILON}
            yield "DepthwiseGrad", {"grad": out, "y": out, "norm": norm, **sums, **source}
        else:
            yield "Depthwise", source
            yield "DepthwiseGrad", {"grad": out, **source}
        if span < 7:
            gate = {"factor": (size[0], width), "shift": (size[0], width), "y_activation": 1}
            yield "DepthwiseGrad", {"grad": out, "y": out, "norm": norm, **gate, **source}
    for window, stride, gap in [((2, 11), 1, 1), ((3, 4), 2, 1), ((3, 3), 1, 2)]:
        slides = {"same": 1, "stride0": stride, "stride1": stride, "dilation0": 1, "dilation1": gap}
        source, out = {"x": x, "weight": (*window, width, 1), **slides}, slid(x, 1, stride)[1]
        yield "DepthwiseFprop", source
        yield "DepthwiseDgrad", {"grad": out, **source}
        yield "DepthwiseWgrad", {**source, "grad": out}
    for span, stride in [(3, 2), (2, 1)]:
        window, pooled = slid(x, span, stride)
        picks = {"want_winners": span - 2, "want_taps": 1}
        yield "NormalizePool", {"x": x, "norm": norm, **window, **picks, **RELU}
        taps = {"grad_z": pooled, "taps": pooled, "norm": norm, **window}
        yield "NormalizePoolGrad", {**taps, "x": x, **sums}
        yield "NormalizePoolGrad", {**taps, "x": (*size, 0)}
    yield from memory_bound_calls(size, width)


def sample_calls(size, width):
    """Yields the calls of the norms that take their statistics within a sample."""
    x, vector, moments = (*size, width), (width,), (*size, 2)
    weights = {"gamma": vector, "beta": vector}
    yield "LayerNorm", {"x": x, "x2": x, "shift": vector, **weights, **EPSILON, "centers": 1}
    yield "LayerNorm", {"x": x, "gamma": vector, **EPSILON}
    backward = {"grad": x, "x": x, "gamma": vector, "moments": moments}
    wants = {"want_activated": 1, "want_grad_shift": 1}
    yield "LayerNormGrad", {**backward, **weights, "shift": vector, "addend": x, **wants}
    yield "LayerNormGrad", {**backward, "centers": 1}
    dropout = {"keep": x, "boost": real(2)}
    yield "LayerNorm", {"x": x, "x2": x, "shift": vector, **weights, **EPSILON, **dropout}
    yield "LayerNormGrad", {**backward, **weights, "addend": x, **wants, **dropout}
    for groups, activation in [(1, 1), (width, 3)]:
        yield from group_calls(x, groups, activation)


# For one block, for a cluster, with more pixels than that holds, and with a ragged warp.
GROUPS = [((70, 9, 64), 8), ((1, 1000, 32), 4), ((1, 16000, 32), 2), ((2, 333, 160), 16)]


def group_calls(x, groups, activation=1):
    settings, vector, samples = {"groups": groups, "activation": activation}, x[-1:], (x[0], x[-1])
    forward = {"x": x, "gamma": vector, "beta": vector, **EPSILON, **settings}
    yield "GroupNorm", {**forward, "shift": vector}
    yield "GroupNorm", {**forward, "x2": x, "shift": samples}
    yield "GroupNorm", {**forward, "gamma": samples, "beta": samples, "shortcut": x}
    backward = {"grad": x, "x": x, "coefficients": (5, *samples), **settings}
    yield "GroupNormGrad", backward
    yield "GroupNormGrad", {**backward, "addend": x, "want_activated": 1}
    yield "GroupNormGrad", {**backward, "shortcut": x}


def memory_bound_calls(size, width):
    """Yields the calls of the kernels between convolutions. A slice is the last of its tensor."""
    x, wide, vector, norm = (*size, width), (*size, 2 * width), (width,), (6, width)
    samples, cells = (size[0], width), {"size0": 2, "size1": 3}
    fine, coarse = (size[0], 2 * size[1], 3 * size[2]), (size[0], size[1] // 2, size[2] // 3, width)
    view = {"x": wide, "x_start": width, "norm": norm, **RELU}
    grad, into = {"grad": wide, "grad_start": width}, {"into": wide, "into_start": width}
    weighting = {"factor": samples, "keep": x, "boost": real(2)}
    yield (
        "Activate",
        {**view, **weighting, **into, "x2": x, "out_ceiling": real(6), "activation": 1},
    )
    yield "Activate", {**view, **cells, "keep": samples, "boost": real(2), "x2": (*fine, width)}
    drawn = {**view, "slope": real(1), "seed": (2,), **SLOPES}
    yield "Activate", drawn
    yield "Activate", {**view, **into, "want_moments": 1}
    yield "Gather", {**drawn, **grad, "x_slope": real(1), "x_ceiling": real(math.inf)}
    yield "Pool", {**view, **cells, "largest": 1, "want_taps": 1, "activation": 1}
    yield "Pool", {**view, **cells, "mean": 1}
    yield "Squeeze", {**view, "activation": 2}
    yield "ExciteSums", {**view, **grad, "factor": samples, "activation": 1}
    terms = {
        **view,
        **grad,
        **weighting,
        **cells,
        "grad2": coarse,
        "taps": coarse,
        "shift": samples,
    }
    yield "GatherSums", {**terms, "activation": 1}
    yield "GatherSums", {**view, **grad, "activation": 15, "want_alpha": 1}
    sums = {"grad_beta": vector, "grad_gamma": vector, "x_ceiling": real(math.inf)}
    yield "Gather", {**terms, **sums, "want_bias": 1}
    yield "Gather", {**view, **grad, **sums, "grad2": x, "adds_last": 1, "x_slope": real(1)}
    yield "Accumulate", {**view, **into, "grad": x, "want_activated": 1, "activation": 1}
    for activation in range(3, 16):
        yield "Activate", {**view, "activation": activation, "slope": real(0.5)}


def matrix_calls(size, depth, width, dtype):
    """Yields the calls of the matrix kernels, whose widths are multiples of `lanes(dtype)`."""
    narrow, wide, weight = (*size, depth), (*size, width), (depth, width)
    vector, norm = (width,), (6, width)
    measured = {"x": narrow, "weight": weight, "gamma": vector, "beta": vector, **EPSILON}
    product = {"grad": narrow, "weight": (width, depth)}
    folded = {
        **product,
        "center": (depth,),
        "second": wide,
        "weight2": (width, width),
        "center2": vector,
    }
    mask = (-(-math.prod(size) // 8) * -(-width // (4 * lanes(dtype))) * 32,)
    halved = (size[0], -(-size[1] // 2), -(-size[2] // 2), width)
    yield "Statistics", measured
    yield "FoldStatistics", measured
    projected = {"x": narrow, "weight": weight, "norm": norm, "x2": wide, **RELU}
    yield "Gemm", {**projected, "want_mask": 1}
    yield "Gemm", {**projected, "weight2": (width, width), "norm2": norm}
    offering = {**projected, "slope": real(1), "want_moments": 1}
    yield "Gemm", offering
    yield "Gemm", {**offering, "weight2": (width, width), "norm2": norm}
    yield "RectifierGrad", {"grad": wide, "addend": wide, "mask": mask, **RELU}
    yield "RectifierGrad", {**folded, "addend": halved, "mask": mask, "halved": 1, **RELU}
    summed = {"x": wide, "norm": norm, "want_grad_z": 1, **RELU}
    yield "NormalizeSums", {**folded, **summed}
    yield "NormalizeSums", {**product, **summed, "addend": wide, "x2": wide, "norm2": norm}
    yield "NormalizeSums", {**product, **summed, "activation": 1, "want_activated": 1}
    yield "GemmWgrad", {"x": narrow, "grad": wide}
    yield "GemmWgrad", {"x": narrow, "grad": wide, "want_bias": 1}
    yield "GemmWgrad", {"x": narrow, "grad": wide, "low_part": 1}
    wider = (*size, width + 16)
    total = {"x": wider, "x_start": 8, "norm": norm, "into": wider, "into_start": 16, **RELU}
    yield "Accumulate", {**folded, **total, "earlier": norm, "want_correction": 1}
    if lanes(dtype) == 8:
        rectified = {"x": narrow, "x_norm": (6, depth), "x_ceiling": real(math.inf)}
        sliced = {**rectified, "x": (*size, depth + 24), "x_start": 8, "x_width": depth}
        grad_z = {**rectified, "x_activation": 1, "factor": (size[0], depth)}
        for prologue in (sliced, grad_z, rectified | {"x_slope": real(1)}):
            yield "Statistics", {**measured, **prologue}
            yield "Gemm", {**projected, **prologue}
            yield "GemmWgrad", {**prologue, "grad": wide}
        yield "NormalizeSums", {**folded, **summed, "x_norm": norm, "x_ceiling": real(6)}
    unfolded = {"x": narrow, "wgrad": weight, "grad_beta": vector, "weight": weight, "norm": norm}
    yield "FoldGrad", unfolded
    yield "FoldGrad", {**unfolded, "mean": (depth,), "covariance": weight, "shared_gamma": vector}


def window_calls(x, weight, dtype, **slides):
    """Yields the calls of the window kernels. `slides` holds the unusual attributes."""
    slides = {f"{name}{i}": 1 for name in ("stride", "dilation") for i in range(3)} | slides
    y, transposed = output_shape(x, weight, slides), slides.get("transposed")
    x_norm, y_norm, vector = (6, x[-1]), (6, y[-1]), y[-1:]
    plain = {"x": x, "weight": weight, "x_slope": real(1), "x_ceiling": real(math.inf), **slides}
    rectified = {**plain, "x_norm": x_norm, "x_slope": 0}
    sliced = {"x": (*x[:-1], 8 + x[-1]), "x_start": 8, "x_width": x[-1]}
    into = {"into": (*y[:-1], 8 + y[-1]), "into_start": 8, "want_moments": 1}
    yield "ConvFprop", plain
    yield "ConvFprop", {**rectified, "gamma": vector, "beta": vector, **EPSILON}
    yield "ConvFpropNormalize", {**rectified, "x_activation": 1, "norm": y_norm, "activation": 2}
    yield "ConvFpropNormalize", {**rectified, **sliced, **into, "x2": y, **RELU}
    yield "ConvFpropNormalize", {**plain, "norm": y_norm, "x2": y, "norm2": y_norm, **RELU}
    backward = {"grad": y, "x": x, "weight": weight, **slides}
    yield "ConvDgrad", {**backward, **sliced, "addend": x, **RELU}
    if not transposed or all(n >= slides[f"stride{i}"] for i, n in enumerate(weight[:-2])):
        yield "ConvDgrad", {**backward, "y_norm": y_norm, **RELU}
        backward |= {"y": y, "y_norm": y_norm, "y_grad_beta": vector, "y_grad_gamma": vector}
    summed = {**backward, "norm": x_norm, "want_grad_z": 1}
    yield "ConvDgradSums", {**summed, "activation": 1, "want_activated": 1}
    yield "ConvDgradSums", {**summed, "addend": x, "x2": x, "norm2": x_norm, **RELU}
    if lanes(dtype) == 8 and not transposed:
        yield "ConvWgrad", {**plain, **sliced, "grad": y}
        yield "ConvWgrad", {**rectified, "grad": y}


def output_shape(x, weight, arguments):
    """Returns that of a convolution, which may be transposed."""
    axes = range(len(x) - 2)
    if not arguments.get("transposed"):
        return (x[0], *(slide(x, weight, arguments, i)[0] for i in axes), weight[-1])

    def length(i):
        stride, span = arguments[f"stride{i}"], (weight[i] - 1) * arguments[f"dilation{i}"] + 1
        zeros = arguments.get(f"before{i}", 0) + arguments.get(f"after{i}", 0)
        return x[1 + i] * stride + (0 if arguments.get("same") else max(span - stride, 0) - zeros)

    return (x[0], *map(length, axes), weight[-2])


def slide(x, weight, arguments, axis):
    """Returns how many windows fit along a spatial axis, and the zeros before the first."""
    stride, length = arguments[f"stride{axis}"], x[1 + axis]
    span = (weight[axis] - 1) * arguments[f"dilation{axis}"] + 1
    if arguments.get("same"):
        count = -(-length // stride)
        return count, max((count - 1) * stride + span - length, 0) // 2
    before, after = (arguments.get(f"{side}{axis}", 0) for side in ("before", "after"))
    return (length + before + after - span) // stride + 1, before


def dense_calls(size, depth, width):
    """Yields the calls that take 16 bits alone, and of all GPUs only Hopper."""
    x, packed = (*size, depth), (*size, 2 * width)
    forward = {"x": x, "matrix": (depth, 2 * width), "bias": (2 * width,)}
    backward = {"grad": x, "matrix": (width, depth), "packed": packed}
    for gate in range(4):
        yield (
            "FeedForwardGate",
            {**forward, "gate": gate, "plain": gate % 2, "want_packed": gate < 3},
        )
        yield "FeedForwardGateGrad", {**backward, "gate": gate, "want_activated": 1}
    yield "FeedForwardGateGrad", {**backward, "packed": (*size, width), **PLAIN_GELU}
    yield "FeedForwardGate", {**forward, "keep": (*size, width)}
    yield "FeedForwardGate", {**forward, "keep": packed, "plain": 1}


def rotary_calls(size, depth):
    x, heads = (*size, 3, depth), {"first_head": 1, "heads": 2}
    for table, transposed in [((1, size[1], 1, depth), 0), ((*size, 1, depth), 1)]:
        yield "Rotary", {"x": x, "cos": table, "sin": table, **heads, "transposed": transposed}


def transformer_calls():
    """Yields a float32 call of attention and the loss. exact_transformers.py checks results."""
    query, key, tiles = (2, 4, 4, 8), (2, 6, 2, 8), (2, 1, 1, 1)
    dropout = {"seed": (2,), "rate": real(0.5)}
    forward = {"query": query, "key": key, "value": key, "bias": (1, 4, 4, 6), "scale": real(1)}
    forward |= {"states": tiles, "bits": (*tiles, 1024), "key_heads": 2, "right": 1, **dropout}
    yield "Attention", forward
    for kernel in ("AttentionGrad", "AttentionBiasGrad"):
        yield kernel, {**forward, "grad": query, "out": query, "statistics": (2, 4, 4, 2)}
    yield "AttentionMask", {"like": (4, 6, 0), "mask": (2, 1, 4, 6), "left": 3, "empty_row": 2}
    yield "AttentionDropoutMask", {"like": (2, 4, 4, 6, 0), **dropout}
    yield from rotary_calls((2, 4), 8)
    rows = {"logits": (4, 8), "labels": (4,), "classes": 7}
    yield "CrossEntropy", rows
    yield "CrossEntropyGrad", {**rows, "weights": (4,)}


SMALL_CALLS = [*plain_calls((2, 4, 4), 8), *matrix_calls((2, 4, 4), 4, 8, "float32")]
SMALL_CALLS += window_calls((2, 4, 4, 4), (3, 3, 4, 8), "float32", same=1)
SMALL_CALLS += transformer_calls()


def shapes_in(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, tuple)}


def operand(name, shape, dtype):
    """Returns the same numbers for the same name and shape, as they are stored."""
    dtype = dtype_of(name, dtype)
    values = np.random.default_rng(list(name.encode())).normal(size=shape)
    return stored(values if "float" in dtype else np.abs(values * 2), dtype)


def stored(values, dtype):
    if dtype == "bfloat16":
        return np.asarray(np.asarray(values, "float32").view("uint32") >> 16, "uint16")
    return np.asarray(values, dtype)


def run_directly(module, kernel, arguments, dtype, offset=0, guard=0, xp=np, spoils=False):
    """Runs a call through the pybind11 module on NumPy or CuPy arrays, and returns its outputs.

    Each tensor starts `offset` elements off a vector boundary, between `guard` bytes on each side,
    which must be a multiple of 16 and stay as they were. With `spoils`, the first has a NaN.
    An argument that is an array is taken as it is.
    """
    guards = []

    def allocate(shape, dtype, offset=offset):
        size = np.dtype(storage(dtype)).itemsize
        start, length = guard + offset * size, math.prod(shape) * size
        memory = xp.empty(start + length + guard, "uint8")
        if guard:
            guards.extend([memory[:start], memory[start + length :]])
            memory[:] = _GUARD
        return memory[start : start + length].view(storage(dtype)).reshape(shape)

    def capsules(arrays):
        return {name: array.__dlpack__() for name, array in arrays.items()}

    given = {name: operand(name, shape, dtype) for name, shape in shapes_in(arguments).items()}
    if spoils and (first := next(iter(given.values()))).size:
        first.flat[first.size // 2] = 0x7FC0 if dtype == "bfloat16" else np.nan
    given |= {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    inputs = {name: allocate(x.shape, x.dtype.name) for name, x in given.items()}
    for name, x in given.items():
        inputs[name][...] = xp.asarray(x)
    attributes = {name: arguments.get(name, 0) for name in module.kernels()[kernel].attributes}
    call = module.Call(kernel, capsules(inputs), attributes)
    needed = call.outputs()
    workspace = allocate(*needed.pop("workspace"), offset=0)
    outputs = {name: allocate(*each) for name, each in needed.items()}
    call.run(capsules(outputs | {"workspace": workspace}))
    assert all((each == _GUARD).all() for each in guards), f"{kernel} wrote outside a tensor"
    to_host = getattr(xp, "asnumpy", np.asarray)
    for name, x in given.items():
        assert to_host(inputs[name]).tobytes() == x.tobytes(), f"{kernel} changed `{name}`"
    outputs.pop("mask", None)  # whose padding is never written
    return {name: widened(to_host(array)) for name, array in outputs.items()}


def widened(array):
    if array.dtype == "uint16":
        array = (array.astype("uint32") << 16).view("float32")
    return array.astype("float64")
