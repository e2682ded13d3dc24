"""Random convolutions, and what each window kernel must give for them, in NumPy's float64."""

import math

import numpy as np
from kernel_calls import (
    lanes,
    operand,
    output_shape,
    run_directly,
    shapes_in,
    slide,
    unreal,
    widened,
)

UNIT = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-11}


def random_convolution(seed, dtype, most_pixels=1500):
    """Returns `x`, `weight` and the slides for `window_calls`, at sizes that fill no tile."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return int(rng.choice(options))

    rank, slides = pick(1, 2, 2, 3), {"same": pick(0, 1)}
    size, lengths = [], []
    for i in range(rank):
        size.append(pick(*[(1, 2, 3, 7, 15), (1, 2, 3, 3, 3, 4, 5, 7), (1, 2, 3, 3)][rank - 1]))
        slides[f"stride{i}"], slides[f"dilation{i}"] = pick(1, 1, 1, 2), pick(1, 1, 1, 2, 3)
        span = (size[i] - 1) * slides[f"dilation{i}"] + 1
        before, after = (0 if slides["same"] else pick(*range(span)) for _ in range(2))
        slides |= {f"before{i}": before, f"after{i}": after}
        shortest = 1 if slides["same"] else max(span - before - after, 1)
        lengths.append(shortest + pick(*range(round(1.5 * most_pixels ** (1 / rank)))))
    batch = pick(*range(1, 2 + most_pixels // math.prod(lengths)))
    groups = pick(1, 1, 1, 1, 2, 3, 8, 20)
    # The narrowest group whose widths add up to whole vectors.
    least = lanes(dtype) // math.gcd(groups, lanes(dtype))
    depth, width = (n * pick(*range(1, 2 + 160 // groups // n)) for n in (least, max(least, 2)))
    x, weight = (batch, *lengths, groups * depth), (*size, depth, groups * width)
    if groups == 1 and rng.random() < 0.4:
        x, slides = output_shape(x, weight, slides), slides | {"transposed": 1}
    return x, weight, slides


class Convolution:
    def __init__(self, x, weight, arguments):
        self.x, self.weight, self.arguments = x, weight, arguments
        self.groups = x[-1] // weight.shape[-2]
        self.slides = [slide(x, weight.shape, arguments, i) for i in range(len(x) - 2)]
        self.y = (x[0], *(count for count, _ in self.slides), weight.shape[-1])

    def taps(self):
        """Yields each tap, its weights by group, and the inputs and outputs that it joins."""
        for tap in np.ndindex(self.weight.shape[:-2]):
            inputs, outputs = [], []
            for i, (count, before) in enumerate(self.slides):
                at = np.arange(count) * self.arguments[f"stride{i}"] - before
                at += tap[i] * self.arguments[f"dilation{i}"]
                (inside,) = np.nonzero((at >= 0) & (at < self.x[1 + i]))
                inputs.append(at[inside])
                outputs.append(inside)
            pixels = [(slice(None), *np.ix_(*each)) for each in (inputs, outputs)]
            yield tap, self.by_group(self.weight[tap]), *pixels

    def by_group(self, x):
        return x.reshape(-1, self.groups, x.shape[-1] // self.groups).swapaxes(0, 1)

    def forward(self, x):
        y = np.zeros(self.y)
        for _, weight, inputs, outputs in self.taps():
            y[outputs] += (
                (self.by_group(x[inputs]) @ weight).swapaxes(0, 1).reshape(y[outputs].shape)
            )
        return y

    def backward(self, grad):
        x = np.zeros(self.x)
        for _, weight, inputs, outputs in self.taps():
            product = self.by_group(grad[outputs]) @ weight.swapaxes(1, 2)
            x[inputs] += product.swapaxes(0, 1).reshape(x[inputs].shape)
        return x

    def weight_grad(self, x, grad):
        found = np.zeros_like(self.weight)
        for tap, _, inputs, outputs in self.taps():
            product = self.by_group(x[inputs]).swapaxes(1, 2) @ self.by_group(grad[outputs])
            found[tap] = product.swapaxes(0, 1).reshape(found[tap].shape)
        return found


class Transposed:
    def __init__(self, x, weight, arguments):
        plain = Convolution(output_shape(x, weight.shape, arguments), weight, arguments)
        self.forward, self.backward = plain.backward, plain.forward


def normalized(x, norm):
    return x if norm is None else (x - norm[0]) * norm[1] + norm[2]


def activated(z, arguments, prefix=""):
    """Returns the activation's values and slopes."""
    kind = arguments.get(f"{prefix}activation", 0)
    if kind == 1:
        gate = (1 + np.tanh(z / 2)) / 2
        return z * gate, gate + z * gate * (1 - gate)
    if kind == 2:
        return z * np.clip(z / 6 + 0.5, 0, 1), np.where(abs(z) < 3, z / 3 + 0.5, z > 0)
    slopes = np.where(z > 0, 1, unreal(arguments.get(f"{prefix}slope", 0)))
    return z * slopes, slopes


def exact_forward(convolution, arguments, *, x, x_norm=None, x2=None, norm2=None, **rest):
    x, _ = activated(normalized(x, x_norm), arguments, "x_")
    if "grad" in rest:
        return {"grad_weight": convolution.weight_grad(x, rest["grad"])}
    y = convolution.forward(x)
    if "ceiling" in arguments or "activation" in arguments:
        z = normalized(y, rest.get("norm")) + (0 if x2 is None else normalized(x2, norm2))
        return {"out": activated(z, arguments)[0]}
    return {"out": y}


def check_coefficients(found, y, gamma, beta, epsilon):
    rows = y.reshape(-1, y.shape[-1])
    mean, variance = rows.mean(0), rows.var(0)
    inv_std = (variance + epsilon) ** -0.5
    table = np.stack([mean, gamma * inv_std, beta, 0 * mean, inv_std, variance])
    np.testing.assert_allclose(found, table, 1e-4, 1e-4 * abs(mean).max())


def exact_backward(convolution, arguments, *, grad, x, y=None, y_norm=None, addend=0, **rest):
    """Of each sum over the rows, it returns the terms."""
    found = {}
    if y is not None:
        pulled = (
            rest["y_grad_beta"] + (y - y_norm[0] - y_norm[3]) * y_norm[4] * rest["y_grad_gamma"]
        )
        grad = grad - pulled / math.prod(y.shape[:-1])
    if y_norm is not None:
        grad = found["grad_y"] = grad * y_norm[1]
    grad = convolution.backward(grad) + addend
    if "norm" not in rest:
        return found | {"grad_z": grad}
    terms = [("grad_gamma", x, rest["norm"])]
    terms += [("grad_gamma2", rest["x2"], rest["norm2"])] if "x2" in rest else []
    values, slopes = activated(sum(normalized(*term[1:]) for term in terms), arguments)
    found |= {"grad_z": grad * slopes, "grad_beta": grad * slopes}
    found |= {"activated": values} if arguments.get("want_activated") else {}
    return found | {name: grad * slopes * (x - n[0] - n[3]) * n[4] for name, x, n in terms}


def check(module, kernel, arguments, dtype, tilings=({},), xp=np):
    """Runs a call with each tiling, and holds its results to the accuracy rule's floor."""
    given = {n: widened(operand(n, shape, dtype)) for n, shape in shapes_in(arguments).items()}
    given["x"] = given["x"][..., arguments.get("x_start", 0) :]
    kind = Transposed if arguments.get("transposed") else Convolution
    convolution = kind(given["x"].shape, given.pop("weight"), arguments)
    is_backward = kernel in ("ConvDgrad", "ConvDgradSums")
    exact = (exact_backward if is_backward else exact_forward)(convolution, arguments, **given)
    for tiling in tilings:
        found = run_directly(module, kernel, arguments | tiling, dtype, guard=64, xp=xp)
        if "into" in given:
            rest, found["out"] = np.split(found["out"], [start := arguments["into_start"]], -1)
            np.testing.assert_array_equal(rest, given["into"][..., :start])
            zeros = np.zeros(found["out"].shape[-1])
            check_coefficients(found.pop("moments"), found["out"], zeros, zeros, 1)
        if "gamma" in given:
            norm = given["gamma"], given["beta"], unreal(arguments["epsilon"])
            check_coefficients(found.pop("norm"), found["out"], *norm)
        assert set(found) == set(exact)
        for name, wanted in exact.items():
            summed = wanted.reshape(-1, *found[name].shape).sum(0)
            error = np.linalg.norm(found[name] - summed)
            size = max(np.linalg.norm(wanted), np.linalg.norm(summed))  # a sum may cancel
            assert error <= 2 * UNIT[dtype] * size, (kernel, name, error / size, arguments, tiling)
