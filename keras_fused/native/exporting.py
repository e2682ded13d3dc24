"""Tells a trace for an exported file from any other."""

import inspect

ADVICE = (
    "keras-fused's kernels cannot be exported: trace this function inside "
    '`with keras_fused.kernels("reference"):`.'
)
_EXPORTERS = (
    "jax._src.export.",
    "jax.experimental.jax2tf.",
    "keras.src.export.",
    "tensorflow.lite.",
    "tensorflow.python.saved_model.save",
    "tf2onnx.",
)


def called_by_exporter(prefixes: str | tuple[str, ...] = _EXPORTERS) -> bool:
    """No backend says why it traces, but each exporter traces from within its own functions."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(prefixes):
        frame = frame.f_back
    return frame is not None
