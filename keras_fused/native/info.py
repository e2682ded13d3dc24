"""The report of `python -m keras_fused info`."""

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
        ("Keras", f"{keras.__version__} on {keras.backend.backend()}"),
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
        lines.append(("GPU", f"{gpu.name}, sm_{gpu.capability}, runs {code}"))
    if any(limits := loaded.limits):
        count = f", {limits.multiprocessors} multiprocessors" if limits.multiprocessors else ""
        lines.append(("Imposed limits", f"{limits.shared_kib} KiB of shared memory{count}"))
    kernels = "; ".join(_MATRIX_KERNELS[each] for each in sorted(matrix.generations() or {0}))
    return [*lines, ("1x1 convolutions", kernels), *(("Note", note) for note in _notes(loaded))]


def _build(loaded: library.Library) -> str:
    build, abi = loaded.build, backend().abi()
    host = f"TensorFlow {abi}" if abi else "FFI {}.{}".format(*loaded.module.ffi_version)
    codes = [f"sm_{each}" for each in build.architectures] + ["PTX"] * bool(build.ptx)
    cuda = f"nvcc {build.cuda} for {' '.join(codes)}" if build.cuda else "no CUDA"
    return f"{host}, {cuda}, in {build.folder}"


def _notes(loaded: library.Library) -> list[str]:
    older = any(gpu.capability < 90 for gpu in loaded.gpus)
    copies = settings.xla_flag("xla_gpu_force_conv_nchw") or (
        older and not settings.xla_flag("xla_gpu_force_conv_nhwc")
    )
    return [_LAYOUT_CURE] * copies + [_GRAPPLER_CURE] * (keras.backend.backend() == "tensorflow")
