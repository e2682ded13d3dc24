import keras
import numpy as np
import pytest
from helpers import assert_close, f64, normal, paddle, with_gradients

import keras_fused as kf


@pytest.mark.parametrize("name", ["shuffle_channel_6_2", "shuffle_channel_12_3"])
def test_paddle(name, mode):
    case = paddle(name)
    groups, grad = case["groups"], case["grad_output"]
    found = with_gradients(lambda x: kf.ops.shuffle_channel(x, groups, "NCHW"), [case["x"]], grad)
    assert_close(found, [case["out"], case["grad_x"]], 0)
    assert_close(kf.ops.shuffle_channel_grad(grad, groups, "NCHW"), case["grad_x"], 0)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_permutation(data_format, dtype, mode):
    axis = -1 if data_format == "channels_last" else 1
    for groups, size in [(1, 1), (1, 7), (7, 1), (2, 3), (3, 2), (2, 58), (4, 16), (5, 7)]:
        for others in [(3,), (2, 5), (2, 4, 4), (70, 3, 1, 3)]:
            shape = list(others)
            shape.insert(axis % (len(others) + 1), groups * size)
            x = normal(shape, dtype)
            order = np.arange(groups * size).reshape(groups, size).T.ravel()
            out = kf.ops.shuffle_channel(x, groups, data_format)
            assert_close(out, np.take(f64(x), order, axis), 0)
            assert_close(kf.ops.shuffle_channel_grad(out, groups, data_format), x, 0)


def test_follows_keras_data_format():
    keras.config.set_image_data_format("channels_first")
    try:
        assert kf.ShuffleChannel(2).data_format == "channels_first"
    finally:
        keras.config.set_image_data_format("channels_last")


@pytest.mark.parametrize(
    ("arguments", "shape", "message"),
    [
        ((0,), (6,), "groups=0"),
        ((4,), (6,), "6 channels.*groups=4"),
        ((2.0,), (6,), "groups=2.0"),
        ((2, "NWHC"), (6,), "NWHC"),
        ((2,), (2, 2, 2, 2, 6), "rank 2 to 5"),
    ],
)
def test_bad_arguments(arguments, shape, message):
    with pytest.raises(ValueError, match=message):
        kf.ShuffleChannel(*arguments)(keras.Input(shape))
