"""KerasHub's models are fused by their patterns. An install test runs this, on Keras 3.15."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import keras
import numpy as np
import pytest
from portable import assert_near, normal
from steps import fused_nodes

import keras_fused as kf
from keras_fused import native

models = pytest.importorskip("keras_hub").models

IMAGE = {"image_shape": (32, 32, 3)}


def resnet(pre_activation=False):
    return models.ResNetBackbone(
        [16], [7], [64, 16], [2, 2], [1, 2], "bottleneck_block", pre_activation, **IMAGE
    )


def mobilenet():
    return models.MobileNetBackbone(
        stackwise_expansion=[[24, 32], [40]],
        stackwise_num_blocks=[2, 1],
        stackwise_num_filters=[[16, 16], [24]],
        stackwise_kernel_size=[[3, 3], [5]],
        stackwise_num_strides=[[2, 1], [1]],
        stackwise_se_ratio=[[None, None], [0.25]],
        stackwise_activation=[["relu", "relu"], ["hard_swish"]],
        stackwise_padding=[[1, 1], [2]],
        output_num_filters=32,
        depthwise_filters=8,
        depthwise_stride=2,
        depthwise_residual=False,
        squeeze_and_excite=0.5,
        last_layer_filter=32,
        input_activation="hard_swish",
        output_activation="hard_swish",
        input_num_filters=16,
        **IMAGE,
    )


def efficientnet():
    return models.EfficientNetBackbone(
        stackwise_kernel_sizes=[3, 3, 5],
        stackwise_num_repeats=[1, 2, 2],
        stackwise_input_filters=[16, 16, 24],
        stackwise_output_filters=[16, 24, 32],
        stackwise_expansion_ratios=[1, 4, 4],
        stackwise_squeeze_and_excite_ratios=[0.25, 0, 0.25],
        stackwise_strides=[1, 2, 1],
        stackwise_block_types=["v1", "fused", "unfused"],
        stackwise_width_coefficients=[1.0] * 3,
        stackwise_depth_coefficients=[1.0] * 3,
        num_features=32,
        input_shape=(32, 32, 3),
    )


def deeplab():
    backbone = models.DeepLabV3Backbone(resnet(), "P3", 2, [2, 3], "P2", **IMAGE)
    return models.DeepLabV3ImageSegmenter(backbone, 3)


VISION = {
    "ResNet": lambda: models.ResNetImageClassifier(resnet(), 3),
    "ResNetV2": lambda: resnet(pre_activation=True),
    "MobileNet": lambda: models.MobileNetImageClassifier(mobilenet(), 3, num_features=16),
    "EfficientNet": lambda: models.EfficientNetImageClassifier(efficientnet(), 3),
    "DeepLabV3": deeplab,
}


@pytest.fixture(autouse=True)
def _as_on_a_cpu(pretend):
    """Under XLA on a GPU, some of these small patterns would rightly be left."""
    pretend(xla=False)


def trained(build, prepare, x):
    keras.utils.set_random_seed(0)
    model = prepare(build())
    model.compile(optimizer=keras.optimizers.SGD(1e-3), loss="mse", metrics=[], weighted_metrics=[])
    loss = model.train_on_batch(x, np.zeros(model.predict_on_batch(x).shape, "float32"))
    weights = np.concatenate([each.ravel() for each in model.get_weights()])
    return model, [np.asarray(loss), model.predict_on_batch(x), weights]


def assert_trains_alike(build, x):
    model, ours = trained(build, kf.fuse, x)
    assert_near(ours, trained(build, lambda model: model, x)[1], 1e-3)
    return model, kf.fusion_report(model)


@pytest.mark.parametrize("name", VISION)
def test_every_batch_norm_is_fused(name):
    model, report = assert_trains_alike(VISION[name], normal((4, 32, 32, 3)))
    norms = [x for x in model._flatten_layers() if isinstance(x, keras.layers.BatchNormalization)]
    fused = [name.rpartition("/")[2] for entry in report.fused for name in entry.layers]
    idle = [
        entry.layers[0].rpartition("/")[2] for entry in report.left if "nothing calls" in entry.note
    ]
    assert {norm.name for norm in norms} <= {*fused, *idle}, report


LENGTH, VOCABULARY = 40, 1100


def text_model(family, policy):
    sizes = {
        "vocabulary_size": VOCABULARY,
        "num_layers": 2,
        "hidden_dim": 16,
        "intermediate_dim": 24,
    }
    if family in ("GPT2", "Bert"):
        sizes |= {"num_heads": 2, "max_sequence_length": LENGTH, "dropout": 0.0}
    else:
        sizes |= {"num_query_heads": 2, "num_key_value_heads": 1}
        sizes |= {"head_dim": 8} if family in ("Gemma", "Qwen3") else {}
    backbone = getattr(models, f"{family}Backbone")(**sizes, dtype=policy)
    if family == "Bert":
        return models.BertTextClassifier(backbone, 3)
    return getattr(models, f"{family}CausalLM")(backbone)


def tokens_for(family):
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (2, LENGTH))
    x = {"token_ids": ids, "padding_mask": np.arange(LENGTH) < np.array([[25], [LENGTH]])}
    return x | ({"segment_ids": np.zeros_like(ids)} if family == "Bert" else {})


@pytest.mark.usefixtures("exact_products")
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen", "Qwen3", "Gemma", "GPT2", "Bert"])
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_every_norm_attention_and_loss_is_fused(family, policy):
    x = tokens_for(family)
    y, weights = (np.arange(2), None) if family == "Bert" else (x["token_ids"], x["padding_mask"])

    def fitted(prepare):
        keras.utils.set_random_seed(0)
        model = prepare(text_model(family, policy))
        model.compile(keras.optimizers.SGD(0.1), jit_compile="auto")  # with its own loss and metric
        logs = model.fit(x, y, sample_weight=weights, epochs=2, shuffle=False, verbose=0).history
        # In bfloat16, rounding may turn a prediction.
        return model, [
            *(
                np.array(each)
                for name, each in logs.items()
                if name == "loss" or policy == "float32"
            ),
            np.concatenate([w.ravel() for w in model.get_weights()]),
        ]

    spy = mock.patch.object(native.backend(), "call", wraps=native.backend().call)
    with fused_nodes() as nodes, spy as call:
        model, found = fitted(kf.fuse)
    assert_near(found, fitted(lambda model: model)[1], 1e-3 if policy == "float32" else 2e-2)
    count = sum("Norm" in type(layer).__name__ for layer in model._flatten_layers())
    report = kf.fusion_report(model)
    words = [word for entry in report.fused for word in entry.note.split(", ")]
    assert words.count("RMS norm") + words.count("layer norm") == count >= 5, report
    assert words.count("MLP" if family in ("GPT2", "Bert") else "gated MLP") == 2, report
    assert words.count("attention") == 2, report
    assert nodes["LayerNorm"] * 2 == nodes["Attention"] * count > 0
    assert bool(nodes["Rotary"]) == (family in ("Llama", "Mistral", "Qwen"))
    has_loss = any(each.args[0] == "CrossEntropyGrad" for each in call.call_args_list)
    assert has_loss == ("cross-entropy" in words) == (family != "Bert"), report


@pytest.mark.usefixtures("exact_products")
def test_a_vision_transformer_has_its_attention_fused():
    def build():
        return models.ViTImageClassifier(models.ViTBackbone((32, 32, 3), 4, 2, 2, 16, 32), 3)

    _, report = assert_trains_alike(build, normal((2, 32, 32, 3)))
    assert sum("projections, attention" in entry.note for entry in report.fused) == 2, report


@pytest.mark.usefixtures("exact_products")
@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_generating_with_a_cache_gives_the_same_tokens(family):
    x = tokens_for(family) | {"padding_mask": np.arange(LENGTH) < np.array([[20], [30]])}
    model, found = text_model(family, "float32"), []
    for prepare in (kf.fuse, kf.unfuse):
        prepare(model).compile(sampler="greedy")
        found.append(model.generate(x, stop_token_ids=None)["token_ids"])
    np.testing.assert_array_equal(*found)


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def published_llama():
    """Returns the model, and a function that makes its inputs from the words that it knows."""
    from huggingface_hub import hf_hub_download

    vocabulary = json.loads(Path(hf_hub_download(SMOL, "vocab.json")).read_bytes())

    def encode(text, length):
        words = (f"Ġ{word}" for word in text.split())  # which stands for the space before it
        ids = [vocabulary[word] for word in words if word in vocabulary][:length]
        padded = np.pad(ids, (0, length - len(ids)))[None].astype("int32")
        return {"token_ids": padded, "padding_mask": np.arange(length)[None] < len(ids)}

    backbone = models.Llama3Backbone.from_preset(f"hf://{SMOL}", dtype="float32")
    return models.Llama3CausalLM(backbone), encode


def test_published_weights_give_the_same_tokens():
    model, encode = published_llama()

    def continuation():
        x = encode("The capital of France is", 16)
        model.compile()
        for place in range(x["padding_mask"].sum(), 16):
            x["token_ids"][0, place] = model.predict_on_batch(x)[0, place - 1].argmax()
            x["padding_mask"][0, place] = True
        return x["token_ids"][0].tolist()

    stock = continuation()
    assert encode("Paris", 1)["token_ids"].item() in stock
    kf.fuse(model)
    assert continuation() == stock
    assert sum("RMS norm" in entry.note for entry in kf.fusion_report(model).fused) == 61


@pytest.mark.usefixtures("exact_products")
def test_published_weights_follow_the_loss_curve_under_lora():
    def losses(prepare):
        keras.utils.set_random_seed(0)
        model, encode = published_llama()
        model.backbone.enable_lora(4)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        prepare(model).compile(keras.optimizers.Adam(3e-3), loss, weighted_metrics=[])
        x = encode(topics["with"], 101)
        x, y = {name: each[:, :-1] for name, each in x.items()}, x["token_ids"][:, 1:]
        return model.fit(x, y, epochs=10, shuffle=False, verbose=0).history["loss"]

    stock = losses(lambda model: model)
    assert stock[-1] < 0.9 * stock[0]
    with fused_nodes() as nodes:
        np.testing.assert_allclose(losses(kf.fuse), stock, rtol=1e-3)
    assert nodes["Attention"] >= 30
