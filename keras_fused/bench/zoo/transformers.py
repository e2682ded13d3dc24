"""Transformers."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_fused.native import Tensor

_DEPTH = 64  # of a head


class _LearntPositions(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.supports_masking = True

    def build(self, shape: Any) -> None:
        self.positions = self.add_weight(shape[1:], "random_normal")

    def call(self, x: Tensor) -> Tensor:
        return x + self.positions


def _twelve_blocks(x: Tensor, rate: float, norm_first: bool = True, **masks: Any) -> Tensor:
    width = x.shape[-1]

    def attend(y: Tensor) -> Tensor:
        return layers.MultiHeadAttention(width // _DEPTH, _DEPTH, dropout=rate)(y, y, **masks)

    def feed_forward(y: Tensor) -> Tensor:
        return layers.Dense(width)(layers.Dense(4 * width, "gelu")(y))

    for half in (attend, feed_forward) * 12:
        norm = layers.LayerNormalization(epsilon=1e-5)
        total = x + layers.Dropout(rate)(half(norm(x) if norm_first else x))
        x = total if norm_first else norm(total)
    return x


def gpt2(size: int) -> keras.Model:
    tokens = keras.Input((size,), dtype="int32")
    x = _LearntPositions()(layers.Embedding(50257, 768)(tokens))
    x = layers.LayerNormalization()(_twelve_blocks(x, 0.1, use_causal_mask=True))
    return keras.Model(tokens, layers.Dense(50257, use_bias=False)(x))


def bert(size: int) -> keras.Model:
    """BERT-base as a classifier of padded texts."""
    tokens = keras.Input((size,), dtype="int32")
    x = layers.LayerNormalization()(_LearntPositions()(layers.Embedding(30522, 768)(tokens)))
    is_text = ops.not_equal(tokens, 0)
    x = _twelve_blocks(x, 0.1, norm_first=False, attention_mask=is_text[:, None])
    return keras.Model(tokens, layers.Dense(4)(layers.GlobalAveragePooling1D()(x, mask=is_text)))


def vit(size: int) -> keras.Model:
    """ViT-B/16."""
    images = keras.Input((size, size, 3))
    patches = layers.Reshape((-1, 768))(layers.Conv2D(768, 16, 16)(images))
    x = layers.LayerNormalization()(_twelve_blocks(_LearntPositions()(patches), 0.0))
    return keras.Model(images, layers.Dense(1000)(ops.mean(x, 1)))


class _RotaryAttention(layers.Layer):
    """Causal attention with grouped heads, written out in `keras.ops`."""

    def call(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        places = np.arange(query.shape[1])
        angles = places[:, None, None] * np.tile(1e-4 ** np.linspace(0, 1, _DEPTH // 2, False), 2)
        cos, sin = (ops.cast(f(angles).astype("float32"), query.dtype) for f in (np.cos, np.sin))

        def rotated(x: Tensor) -> Tensor:
            low, high = ops.split(x, 2, -1)
            return x * cos + ops.concatenate([-high, low], -1) * sin

        copies = query.shape[2] // key.shape[2]
        query, key = rotated(query), ops.repeat(rotated(key), copies, 2)
        scores = ops.cast(ops.einsum("bqhd,bkhd->bhqk", query, key) * _DEPTH**-0.5, "float32")
        is_past = ops.arange(len(places))[:, None] >= ops.arange(len(places))
        weights = ops.cast(ops.softmax(ops.where(is_past, scores, -1e9)), value.dtype)
        return ops.einsum("bhqk,bkhd->bqhd", weights, ops.repeat(value, copies, 2))


def llama(size: int) -> keras.Model:
    """Eight blocks of width 1,024, with the vocabulary of Llama 3."""
    tokens, width, heads = keras.Input((size,), dtype="int32"), 1024, {"q": 16, "k": 4, "v": 4}
    x = layers.Embedding(128256, width)(tokens)
    for block in range(8):
        y = layers.RMSNormalization()(x)
        projected = (
            layers.EinsumDense("btw,whd->bthd", (None, count, _DEPTH), name=f"{name}_{block}")(y)
            for name, count in heads.items()
        )
        x += layers.EinsumDense("bthd,hdw->btw", (None, width))(_RotaryAttention()(*projected))
        y = layers.RMSNormalization()(x)
        gate, up = (layers.Dense(4 * width, use_bias=False)(y) for _ in range(2))
        x += layers.Dense(width, use_bias=False)(ops.silu(gate) * up)
    return keras.Model(tokens, layers.Dense(128256, use_bias=False)(layers.RMSNormalization()(x)))


def llama_lora(size: int) -> keras.Model:
    """The same with LoRA of rank 8 on the queries and values, and all else frozen."""
    model = llama(size)
    for layer in model.layers:
        layer.trainable = layer.name.startswith(("q_", "v_"))
        if layer.trainable:
            layer.enable_lora(8)
    return model


MODELS = (gpt2, bert, vit, llama, llama_lora)
