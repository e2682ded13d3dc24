"""Errors that name the extra which holds a missing package. This file imports no backend."""

import importlib.util


class MissingExtraError(ImportError, RuntimeError):
    """A package is not installed."""


def cure(extra: str) -> str:
    return f'Install the `{extra}` extra: pip install "keras-fused[{extra}]"'


def require(extra: str, *modules: str) -> None:
    """Raises unless all these modules can be imported."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise MissingExtraError(f"This needs {', '.join(missing)}. {cure(extra)}")


def require_backend() -> None:
    """Imports Keras, which fails if the backend that it is set to is not installed."""
    try:
        importlib.import_module("keras")
    except ModuleNotFoundError as error:
        if (name := str(error.name).partition(".")[0]) not in ("tensorflow", "jax"):
            raise
        raise MissingExtraError(
            f"Keras is set to use {name}, which is not installed. {cure(name)}, or set "
            "KERAS_BACKEND to a backend that you have."
        ) from None
