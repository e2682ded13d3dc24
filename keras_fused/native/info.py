"""The report of `python -m keras_fused info`."""

import importlib
import platform
from importlib import metadata

import keras

from keras_fused.native import library, matrix, mode, settings
from keras_fused.native.adapter import backend

_LAYOUT_CURE = (
    "XLA copies each float32 convolution to channels-first and back on this GPU. To avoid that, "
    "use mixed precision or add --xla_gpu_force_conv_nhwc to XLA_FLAGS"
)
_GRAPPLER_CURE = (
    "Without XLA, TensorFlow copies each float32 convolution to channels-first and back. To avoid "
    'that, call tf.config.optimizer.set_experimental_options({"layout_optimizer": False})'
)
_TF32_CURE = (
    "In float32, PyTorch's defaults leave convolutions and matrix products to its own kernels. To "
    'fuse those too, use mixed precision or set torch.backends.fp32_precision = "tf32"'
)
_MATRIX_KERNELS = {
    0: "the backend's, as KERAS_FUSED_MATRIX is off",
    75: "ours in float16, on the T4's mma.sync",
    80: "ours, on mma.sync",
    90: "ours, on TMA and wgmma",
}


def report() -> list[tuple[str, str]]:
    """Returns labelled lines that say which kernels are in use, or why none are and the cure."""
    lines = [
        ("keras-fused", metadata.version("keras-fused")),
        ("Keras", f"{keras.__version__} on {_backend()}, Python {platform.python_version()}"),
        ("Mode", mode.current_mode()),
    ]
    if mode.current_mode() == "reference":
        return [*lines, ("Kernels", "the reference"), ("Cure", "unset KERAS_FUSED_KERNELS")]
    try:
        loaded = library.load()
    except library.KernelsUnavailableError as error:
        return [*lines, ("Kernels", "the reference"), ("Cause", error.cause), ("Cure", error.cure)]
    lines += [
        ("Kernels", "compiled, on CUDA and CPU" if loaded.gpus else "compiled, on CPU"),
        ("Build", _build(loaded)),
    ]
    if not loaded.gpus:
        return [*lines, ("GPU", "none that the backend can use")]
    for gpu in loaded.gpus:
        native = loaded.build.has_machine_code(gpu.capability)
        code = "machine code" if native else f"PTX for sm_{loaded.build.ptx}"
        if loaded.build.compiled_as:
            code += f" compiled as for sm_{loaded.build.compiled_as}"
        lines.append(("GPU", f"{gpu.name}, sm_{gpu.capability}, runs {code}"))
    if any(limits := loaded.limits):
        count = f", {limits.multiprocessors} multiprocessors" if limits.multiprocessors else ""
        lines.append(("Imposed limits", f"{limits.shared_kib} KiB of shared memory{count}"))
    kernels = "; ".join(_MATRIX_KERNELS[each] for each in sorted(matrix.generations() or {0}))
    return [*lines, ("1x1 convolutions", kernels), *(("Note", note) for note in _notes(loaded))]


def formatted(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label + ':':18}{text}" for label, text in lines)


def _backend() -> str:
    name = keras.backend.backend()
    return f"{name} {importlib.import_module(name).__version__}"


def _build(loaded: library.Library) -> str:
    build, abi = loaded.build, backend().abi()
    hosts = [f"TensorFlow {abi}"] * bool(abi)
    if keras.backend.backend() == "jax":
        hosts.append("FFI {}.{}".format(*loaded.module.ffi_version))
    codes = [f"sm_{each}" for each in build.architectures] + ["PTX"] * bool(build.ptx)
    cuda = f"nvcc {build.cuda} for {' '.join(codes)}" if build.cuda else "no CUDA"
    return ", ".join([*hosts, cuda, f"in {build.folder}"])


def _notes(loaded: library.Library) -> list[str]:
    if keras.backend.backend() == "torch":
        return [] if backend().allows_tf32() else [_TF32_CURE]
    older = any(gpu.capability < 90 for gpu in loaded.gpus)
    copies = settings.xla_flag("xla_gpu_force_conv_nchw") or (
        older and not settings.xla_flag("xla_gpu_force_conv_nhwc")
    )
    return [_LAYOUT_CURE] * copies + [_GRAPPLER_CURE] * (keras.backend.backend() == "tensorflow")
