"""The report of `python -m keras_fused info`."""

import os
from importlib import metadata

import keras

from keras_fused.native import library, matrix, mode

_LAYOUT_CURE = (
    "XLA copies each float32 convolution to channels-first and back on this GPU. To avoid that, "
    "use mixed precision or add --xla_gpu_force_conv_nhwc to XLA_FLAGS"
)
_GRAPPLER_CURE = (
    "Without XLA, TensorFlow copies each float32 convolution to channels-first and back. To avoid "
    'that, call tf.config.optimizer.set_experimental_options({"layout_optimizer": False})'
)


def report() -> list[tuple[str, str]]:
    """Returns labelled lines that say which kernels are in use, or why none are and the cure."""
    lines = [
        ("keras-fused", metadata.version("keras-fused")),
        ("Keras", f"{keras.__version__} on {keras.backend.backend()}"),
        ("Mode", mode.current_mode()),
    ]
    if mode.current_mode() == "reference":
        return [*lines, ("Kernels", "the reference"), ("Cure", "unset KERAS_FUSED_KERNELS")]
    try:
        loaded = library.load()
    except library.KernelsUnavailableError as error:
        return [*lines, ("Kernels", "the reference"), ("Cause", error.cause), ("Cure", error.cure)]
    facts = loaded.facts
    cuda = f"nvcc {facts['cuda']} for {facts['architectures']}" if facts["cuda"] else "no CUDA"
    lines += [
        ("Kernels", "compiled, on CUDA and CPU" if loaded.gpus else "compiled, on CPU"),
        ("Build", f"{_built_for(loaded)}, {cuda}, in {loaded.folder}"),
        *(("GPU", f"{gpu.name}, sm_{gpu.capability}") for gpu in loaded.gpus),
    ]
    if not loaded.gpus:
        return [*lines, ("GPU", "none that the backend can use")]
    return [*lines, ("1x1 convolutions", _matrix_path()), *(("Note", n) for n in _notes(loaded))]


def _built_for(loaded: library.Library) -> str:
    if keras.backend.backend() == "jax":
        return "FFI {}.{}".format(*loaded.module.ffi_version)
    return f"TensorFlow {loaded.facts['tensorflow']}"


def _matrix_path() -> str:
    if not matrix.matrix_kernels_serve("bfloat16"):
        return "the framework's (ours need sm_80, and KERAS_FUSED_MATRIX not set to off)"
    return "ours, on TMA and wgmma" if matrix.uses_hopper() else "ours, on mma.sync"


def _notes(loaded: library.Library) -> list[str]:
    flags = os.environ.get("XLA_FLAGS", "")
    older = any(gpu.capability < 90 for gpu in loaded.gpus)
    copies = "force_conv_nchw" in flags or (older and "force_conv_nhwc" not in flags)
    return [_LAYOUT_CURE] * copies + [_GRAPPLER_CURE] * (keras.backend.backend() == "tensorflow")
