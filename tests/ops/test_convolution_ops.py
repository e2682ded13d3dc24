import itertools

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_accurate,
    assert_close,
    graph_ops,
    kernels_in,
    normal,
    paddle,
    to_tf32,
    with_gradients,
)

import keras_fused as kf

dconv = kf.ops.fused_dconv_drelu_dbn
FORMS = [a + b for a, b in itertools.product(["plain", "shortcut", "dual"], ["", "_add"])]
IMAGES = (
    "grad_output",
    "bn1_input",
    "bn2_input",
    "conv_input",
    "residual_input",
    "grad_output_add",
)


def paddle_dconv(name):
    case = paddle(f"dconv_{name}")
    expected = [case.pop(field, None) for field in dconv.__annotations__["return"]._fields]
    return case, expected


def random_dconv(form, dtype, size=1, channels=24, filters=40, out=(5, 7, 9), **settings):
    shape = (5, 7, 9, channels)
    wide = "float64" if dtype == "float64" else "float32"
    weight = normal((size, size, channels // settings.get("groups", 1), filters), "bfloat16")
    case = {"grad_output": normal((*out, filters), dtype), "weight": tf.cast(weight, wide) / 8}
    for seed, bn in enumerate(["bn1", "bn2"][: 1 + ("dual" in form)], 1):
        x = normal(shape, dtype, seed)
        mean, variance = tf.nn.moments(tf.cast(x, "float64"), (0, 1, 2))
        case |= {f"{bn}_input": x, f"{bn}_mean": mean, f"{bn}_inv_std": (variance + 1e-3) ** -0.5}
        case |= {
            f"{bn}_{name}": normal([channels], wide, seed + len(name)) for name in ("gamma", "beta")
        }
    if "shortcut" in form:
        case["residual_input"] = normal(shape, dtype, 3)
    if "add" in form:
        case["grad_output_add"] = normal(shape, dtype, 4)
    return case | {f"fuse_{flag}": flag in form for flag in ("shortcut", "dual", "add")} | settings


def check_dconv(case, precision):
    wide = {k: tf.cast(v, "float64") if tf.is_tensor(v) else v for k, v in case.items()}
    rounded = {"grad_output": to_tf32(case["grad_output"])} if precision == "tf32" else {}
    with kf.kernels("reference"):
        exact, stock = dconv(**wide), dconv(**case | rounded)
    for name, ours, a, b in zip(exact._fields, dconv(**case), exact, stock, strict=True):
        assert (ours is None) == (a is None)
        if a is not None:
            assert_accurate(ours, a, precision, None if precision == "float64" else b, name)


@pytest.mark.parametrize("size", ["1x1", "3x3"])
@pytest.mark.parametrize("form", FORMS)
def test_dconv_matches_paddle(form, size, mode):
    case, expected = paddle_dconv(f"{form}_{size}")
    assert_close(dconv(**case), expected)
    optional = ("conv_input", "bn1_eqscale", "bn1_eqbias")
    assert_close(dconv(**{k: v for k, v in case.items() if k not in optional}), expected)


@pytest.mark.parametrize("form", FORMS)
def test_dconv_accuracy(form, dtype, monkeypatch):
    monkeypatch.setenv("KERAS_FUSED_MATRIX", "off")
    check_dconv(random_dconv(form, dtype), dtype)
    check_dconv(random_dconv(form, dtype, 3, 7, 5, paddings=1), dtype)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.release
def test_dconv_in_the_matrix_kernels(form, precision, generation):
    dtype = precision.replace("tf32", "float32")
    case = random_dconv(form, dtype, channels=136)
    check_dconv(case, precision)
    check_dconv(random_dconv(form, dtype, out=(5, 4, 5), strides=2), precision)
    nodes = graph_ops(tf.function(lambda: dconv(**case)))
    assert {"NormalizeSums", "GemmWgrad"} <= kernels_in(nodes)
    assert not any("Conv2D" in node.op for node in nodes)


@pytest.mark.parametrize(
    "settings",
    [
        {"out": (5, 4, 5), "strides": 2, "padding_algorithm": "SAME"},
        {"out": (5, 5, 7), "paddings": 4, "padding_algorithm": "VALID"},
        {"out": (5, 6, 12), "paddings": (0, 1, 2, 3)},
        {"out": (5, 5, 5), "paddings": (1, 0), "dilations": 2},
        {"out": (5, 5, 7), "groups": 4},
    ],
    ids=str,
)
def test_dconv_settings(settings):
    check_dconv(random_dconv("plain", "float64", 3, **settings), "float64")


def test_dconv_channels_first_and_xla(mode, jit):
    case, expected = paddle_dconv("dual_add_3x3")
    case |= {k: tf.transpose(case[k], (0, 3, 1, 2)) for k in IMAGES if k in case}
    for index in (1, 4):
        expected[index] = tf.transpose(expected[index], (0, 3, 1, 2))
    images = {k: case.pop(k) for k in IMAGES if k in case}
    run = tf.function(lambda images: dconv(**images, **case, data_format="NCHW"), jit_compile=jit)
    assert_close(run(images), expected)


def test_dconv_is_differentiable():
    case, _ = paddle_dconv("dual_add_3x3")
    names = ("grad_output", "weight", "bn1_input", "bn2_gamma")

    def size(*values):
        return sum(
            tf.reduce_sum(g**3) for g in dconv(**case | dict(zip(names, values, strict=True)))
        )

    inputs = [case[name] for name in names]
    with kf.kernels("reference"):
        expected = with_gradients(size, inputs)
    assert_close(with_gradients(size, inputs), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fuse_shortcut": True, "fuse_dual": True}, "fuse_shortcut=True, fuse_dual=True"),
        ({"fuse_shortcut": True}, "residual_input"),
        ({"fuse_dual": True}, "bn2_input"),
        ({"fuse_add": True}, "grad_output_add"),
        ({"bn1_eqbias": None}, "bn1_eqbias"),
        ({"bn1_gamma": np.ones(3)}, r"bn1_gamma.*\(3,\)"),
        ({"strides": 2}, "grad_output"),
        ({"strides": 0}, "strides=0"),
        ({"paddings": -1}, "paddings=-1"),
        ({"padding_algorithm": "FULL"}, "FULL"),
        ({"groups": 3}, "groups=3"),
    ],
    ids=str,
)
def test_dconv_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        dconv(**paddle_dconv("plain_1x1")[0] | changes)


def bottleneck_inputs(dtype):
    wide = "float64" if dtype == "float64" else "float32"
    images = [normal((6, 5, 5, 8), dtype)]
    kernels = [normal(shape, wide, 1) / 4 for shape in [(3, 3, 8, 16), (1, 1, 16, 8)]]
    return images + kernels + [normal([n], wide, i) for i, n in enumerate((16, 16, 8, 8))]


def bottleneck_from_ops(x, first, second, gamma1, beta1, gamma2, beta2):
    def conv_bn(x, weight, gamma, beta, **kwargs):
        moving = {"running_mean": tf.zeros_like(beta), "running_var": tf.ones_like(beta)}
        return kf.ops.fused_scale_bias_relu_conv_bn(
            x, weight, bn_scale=gamma, bn_bias=beta, padding_algorithm="SAME", **moving, **kwargs
        )

    a = conv_bn(x, first, gamma1, beta1)
    b = conv_bn(a.out, second, gamma2, beta2, scale=a.eq_scale, bias=a.eq_bias)
    return kf.ops.fused_scale_bias_add_relu(b.out, b.eq_scale, b.eq_bias, x)


def bottleneck_from_tensorflow(x, first, second, gamma1, beta1, gamma2, beta2):
    def conv_bn(x, weight, gamma, beta):
        y = tf.nn.conv2d(x, weight, 1, "SAME")
        return tf.nn.batch_normalization(y, *tf.nn.moments(y, (0, 1, 2)), beta, gamma, 1e-3)

    return tf.nn.relu(
        conv_bn(tf.nn.relu(conv_bn(x, first, gamma1, beta1)), second, gamma2, beta2) + x
    )


def test_forward_ops_make_a_differentiable_block(mode, jit):
    inputs = bottleneck_inputs("float64")
    run = tf.function(lambda *x: with_gradients(bottleneck_from_ops, x), jit_compile=jit)
    assert_close(run(*inputs), with_gradients(bottleneck_from_tensorflow, inputs))


def check_conv_bn(dtype, precision):
    x, _, weight, _, _, gamma, beta = bottleneck_inputs(dtype)
    weight = tf.cast(tf.cast(weight[:, :, :8], "bfloat16"), weight.dtype)

    def run(x, weight):
        return kf.ops.fused_scale_bias_relu_conv_bn(
            x,
            weight,
            bn_scale=gamma,
            bn_bias=beta,
            running_mean=beta,
            running_var=gamma**2,
            momentum=0.75,
        )

    y = tf.nn.conv2d(tf.cast(x, "float64"), tf.cast(weight, "float64"), 1, "VALID")
    mean, variance = tf.nn.moments(y, (0, 1, 2))
    g, b, inv_std = tf.cast(gamma, "float64"), tf.cast(beta, "float64"), (variance + 1e-3) ** -0.5
    moving = [0.75 * b + 0.25 * mean, 0.75 * g**2 + 0.25 * variance]
    exact = [y, *moving, mean, inv_std, g * inv_std, b - mean * g * inv_std]
    ours = run(x, weight)
    for name, a, c in zip(ours._fields, ours, exact, strict=True):
        assert_accurate(a, c, precision, name=name)


def test_conv_bn_results(dtype, mode):
    check_conv_bn(dtype, dtype)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
def test_conv_bn_in_the_matrix_kernels(precision, generation):
    check_conv_bn(precision.replace("tf32", "float32"), precision)


@pytest.mark.parametrize("dual", [False, True])
def test_scale_bias_add_relu(dual, dtype, mode):
    x1, x2 = normal((40, 3, 19), dtype), normal((40, 3, 19), dtype, 1)
    vectors = [normal([19], "float64" if dtype == "float64" else "float32", i) for i in range(4)]
    inputs = [x1, *vectors[:2], x2, *vectors[2 : 2 + 2 * dual]]

    def exact(x1, scale1, bias1, x2, scale2=1, bias2=0):
        return tf.nn.relu(x1 * scale1 + bias1 + x2 * scale2 + bias2)

    expected = with_gradients(exact, [tf.cast(each, "float64") for each in inputs])
    for ours, wanted in zip(
        with_gradients(kf.ops.fused_scale_bias_add_relu, inputs), expected, strict=True
    ):
        assert_accurate(ours, wanted, dtype)


def test_scale_bias_add_relu_flags():
    x, ones = normal((2, 3, 4)), tf.ones(3)
    found = kf.ops.fused_scale_bias_add_relu(
        x, ones, ones, x, ones, ones, fuse_dual=False, data_format="NCHW"
    )
    assert_close(found, tf.nn.relu(2 * x + 1), 1e-6)
    with pytest.raises(ValueError, match="scale2"):
        kf.ops.fused_scale_bias_add_relu(x, ones, ones, x, fuse_dual=True, data_format="NCHW")
