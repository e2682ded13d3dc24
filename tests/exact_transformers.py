"""Random calls of the attention and loss kernels, each beside its result in NumPy's float64.

`run(kernel, arguments)` runs a kernel on arrays. Nothing here needs a framework, so the sanitizers
run the same calls.
"""

import numpy as np
from kernel_calls import UNIT, real, stored, widened

NAN, ZEROS, MEAN = range(3)  # what a query gives that sees no key


def wide(dtype):
    return "float64" if dtype == "float64" else "float32"


def rounded(x, precision):
    """Rounds to nearest, as a stock op of this precision does its result."""
    if precision in ("bfloat16", "tf32"):
        dropped = 16 if precision == "bfloat16" else 13
        bits = np.asarray(x, "float32").view("uint32") + (1 << dropped - 1)
        return (bits >> dropped << dropped).view("float32").astype("float64")
    return np.asarray(x, precision).astype("float64")


def assert_accurate(name, ours, exact, stock, precision):
    """The error is at most twice that of stock's roundings, or twice the unit roundoff."""
    error, stock_error = (np.linalg.norm(x - exact) for x in (ours, stock))
    # The floor is for a gradient whose terms cancel to zero, as those of a single key do.
    size = max(np.linalg.norm(exact), np.sqrt(exact.size) * (not np.any(np.abs(exact) > 1e-9)) * 20)
    bound = max(2 * stock_error, 2 * UNIT[precision] * size)
    assert ours.shape == exact.shape, name
    assert error <= bound, f"{name}: {error:.3g} > {bound:.3g}"


def precisions(dtype, architecture, on_gpu):
    """Returns whether TF32 is on, for each attention kernel of a dtype that a device has."""
    if on_gpu and (dtype == "float64" or (dtype, architecture) == ("bfloat16", 75)):
        return []
    return [False, True] if on_gpu and dtype == "float32" and architecture >= 80 else [False]


def random_attention(seed):
    """Returns a problem's sizes and settings."""
    rng = np.random.default_rng(seed)
    lengths = [1, 7, 49, 64, 65, 128, 197, 300]
    queries, keys = (int(rng.choice(lengths)) for _ in range(2))
    depth = int(rng.choice([8, 32, 64, 64, 64, 80, 128, 136, 256]))
    is_packed = rng.random() < 0.3
    key_heads, group = int(rng.integers(1, 3)), int(rng.choice([1, 1, 2, 3]))
    keys = queries if is_packed or rng.random() < 0.4 else keys
    shape = int(rng.integers(1, 4)), key_heads * group, queries, keys

    def broadcast():
        return tuple(size if rng.random() < 0.65 else 1 for size in shape)

    mask = None
    if (kind := rng.random()) < 0.25:
        mask = rng.random(broadcast()) < rng.choice([0.05, 0.9])
    elif kind < 0.5:  # padding, with queries that see nothing
        used = np.arange(max(queries, keys)) < rng.integers(0, keys + 1, (shape[0], 1, 1, 1))
        mask = used[..., :keys] & used.swapaxes(2, 3)[:, :, : queries if kind < 0.4 else 1]
    left, right = ([0, 0], [0, 0], [0, 1], [0, 1], [20, 1], [70, 131])[rng.integers(6)]
    if mask is None and left and keys < queries:
        mask = np.ones((1, 1, 1, 1), bool)
    return {
        "shape": shape,
        "key_heads": key_heads,
        "depths": (depth, depth if is_packed or rng.random() < 0.7 else int(rng.choice([16, 192]))),
        "is_packed": is_packed,
        "mask": mask,
        "band": {"left": left, "right": right, "empty_row": int(rng.choice([ZEROS, MEAN]))},
        "bias": rng.normal(size=broadcast()).astype("float32") if rng.random() < 0.25 else None,
        "soft_cap": 3.0 * (rng.random() < 0.15),
        "rate": 0.25 * (rng.random() < 0.3),
        "scale": depth**-0.5 * float(rng.choice([1, 1, 1, 3, -1])),
    }


def attention_by_numpy(problem, operands, keep, precision):
    """Returns the output and the gradients of the queries, keys, values and bias."""

    def rounding(x):
        return rounded(x, precision).astype("float32" if precision == "float32" else "float64")

    (_, heads, queries, keys), band, cap = problem["shape"], problem["band"], problem["soft_cap"]
    q, k, v, grad = (
        rounding(x).repeat(heads // x.shape[2], 2).transpose(0, 2, 1, 3) for x in operands
    )
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    seen = (-ahead < (band["left"] or np.inf)) & (ahead < (band["right"] or np.inf))
    seen = seen & (True if problem["mask"] is None else problem["mask"])
    scores = rounding(q @ k.swapaxes(2, 3)) * problem["scale"]
    slope = 1 - np.tanh(scores / cap) ** 2 if cap else 1
    scores = cap * np.tanh(scores / cap) if cap else scores
    scores = np.where(seen, scores + (0 if problem["bias"] is None else problem["bias"]), -1e30)
    p = np.exp(scores - scores.max(3, keepdims=True, initial=-1e30))
    p = p / p.sum(3, keepdims=True) * (seen if band["empty_row"] == ZEROS else 1)
    gain = keep / (1 - problem["rate"])
    weights, to_weights = rounding(p * gain), rounding(grad @ v.swapaxes(2, 3)) * gain
    to_scores = seen * p * (to_weights - (p * to_weights).sum(3, keepdims=True))
    to_products = rounding(to_scores * slope * problem["scale"])
    found = weights @ v, to_products @ k, to_products.swapaxes(2, 3) @ q
    found = [rounding(x).transpose(0, 2, 1, 3) for x in (*found, weights.swapaxes(2, 3) @ grad)]
    group = heads // problem["key_heads"]
    found[2:] = (
        x.reshape(*x.shape[:2], heads // group, group, x.shape[3]).sum(3) for x in found[2:]
    )
    return [*found, rounding(to_scores)]


def kept_weights(run, shape, dropout, dtype):
    """Reads a dropout's mask off the kernel: equal weights, times values that each mark one key."""
    batch, heads, queries, keys = shape
    query, key = (stored(np.zeros((batch, n, heads, 8)), dtype) for n in (queries, keys))
    parts = [np.zeros((batch, queries, heads, 0))]
    for first in range(0, keys, 256):
        value = np.broadcast_to(np.eye(keys, 256, -first)[:, None], (batch, keys, heads, 256))
        operands = {"query": query, "key": key, "value": stored(value.copy(), dtype)}
        parts.append(run("Attention", operands | dropout | {"scale": real(1)})["out"])
    return np.concatenate(parts, 3)[..., :keys].transpose(0, 2, 1, 3) > 0


def check_attention(run, problem, dtype, tf32=False):
    """Holds the kernels of both passes to the accuracy rule."""
    rng, (batch, heads, queries, keys) = np.random.default_rng(0), problem["shape"]
    (depth, value_depth), key_heads = problem["depths"], problem["key_heads"]
    shapes = [(queries, heads, depth), (keys, key_heads, depth), (keys, key_heads, value_depth)]
    shapes.append((queries, heads, value_depth))
    arrays = [stored(rng.normal(size=(batch, *shape)), dtype) for shape in shapes]
    arguments = dict(zip(("query", "key", "value"), arrays, strict=False))
    if problem["is_packed"]:
        arguments = {"query": np.concatenate(arrays[:3], 2), "key_heads": key_heads}
    arguments |= problem["band"] | {name: real(problem[name]) for name in ("scale", "soft_cap")}
    arguments["tf32"], keep = tf32, 1
    if problem["mask"] is not None:
        operands = {"like": (queries, keys, 0), "mask": problem["mask"].astype("uint8")}
        tiles = run("AttentionMask", operands | problem["band"])
        arguments |= {name: x.astype("uint8") for name, x in tiles.items()}
    if problem["bias"] is not None:
        arguments["bias"] = problem["bias"].astype(wide(dtype))
    if problem["rate"]:
        dropout = {"seed": np.array([5, 6], "int64"), "rate": real(problem["rate"])}
        arguments, keep = arguments | dropout, kept_weights(run, problem["shape"], dropout, dtype)
    forward = run("Attention", arguments)
    arguments |= {"grad": arrays[3], "out": stored(forward["out"], dtype)}
    arguments["statistics"] = stored(forward["statistics"], wide(dtype))
    grads = list(run("AttentionGrad", arguments).values())
    grads = np.split(grads[0], [heads, heads + key_heads], 2) if problem["is_packed"] else grads
    ours = [forward["out"], *grads]
    precision, operands = "tf32" if tf32 else dtype, list(map(widened, arrays))
    exact, stock = (attention_by_numpy(problem, operands, keep, p) for p in ("float64", precision))
    if problem["bias"] is not None:
        ours.append(run("AttentionBiasGrad", arguments)["grad_bias"])
        for each in (ours, exact, stock) if len(problem["bias"]) == 1 else ():
            each[4] = each[4].sum(0)
    for each in zip(("out", "query", "key", "value", "bias"), ours, exact, stock, strict=False):
        assert_accurate(*each, precision)


def check_cross_entropy(run, rows, classes, dtype, soft_cap=0.0, clip=0.0, renormalizes=False):
    """Holds both kernels to the accuracy rule. The padding holds numbers that must not count."""
    rng = np.random.default_rng(classes)
    values = 3 * rng.normal(size=(rows, -(-classes // 8) * 8))
    values[:, classes:] = 50
    logits, labels, weights = (
        stored(values, dtype),
        rng.integers(0, classes, rows),
        rng.random(rows),
    )
    weights = weights.astype("float32")
    z = widened(logits)[:, :classes]
    z, slope = (
        (soft_cap * np.tanh(z / soft_cap), np.cosh(z / soft_cap) ** -2) if soft_cap else (z, 1)
    )
    p = np.exp(z - z.max(1, keepdims=True))
    p /= p.sum(1, keepdims=True)
    clipped, is_label = np.clip(p, clip, 1 - clip), np.arange(classes) == labels[:, None]
    total = clipped.sum(1, keepdims=True) if renormalizes else 1
    losses = -np.log(clipped / total)[is_label]
    to_p = (renormalizes / total - is_label / clipped) * (clipped == p)
    grad = p * (to_p - (p * to_p).sum(1, keepdims=True)) * slope * weights[:, None]
    grad = np.pad(grad, ((0, 0), (0, values.shape[1] - classes)))
    arguments = {"logits": logits, "labels": labels.astype(wide(dtype)), "classes": classes}
    arguments |= {"soft_cap": real(soft_cap), "clip": real(clip), "renormalizes": renormalizes}
    found = run("CrossEntropyGrad", arguments | {"weights": weights.astype(wide(dtype))})
    assert_accurate("grad", found["grad"], grad, rounded(grad, dtype), dtype)
    for each in (found, run("CrossEntropy", arguments)):
        assert_accurate("losses", each["losses"], losses, losses, wide(dtype))
        np.testing.assert_array_equal(each["predictions"], z.argmax(1))


# Of each size of block, wider than the cache, and with each option.
CROSS_ENTROPIES = [
    (0, 8, {}),
    (3, 1, {}),
    (9, 1001, {}),
    (5, 9000, {"soft_cap": 20.0}),
    (3, 70001, {}),
    (40, 300, {"clip": 1e-4}),
    (40, 300, {"clip": 1e-4, "renormalizes": True}),
]
