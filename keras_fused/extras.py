"""Errors that name a missing or broken package, and the cure. This file imports no backend."""

import importlib.util
import sys
import traceback
from importlib import metadata

_BACKENDS = ("tensorflow", "jax", "torch")


class MissingExtraError(ImportError, RuntimeError):
    """A package is not installed, or does not import."""


def cure(extra: str) -> str:
    return f'Install the `{extra}` extra: pip install "keras-fused[{extra}]"'


def require(extra: str, *modules: str) -> None:
    """Raises unless all these modules can be imported."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise MissingExtraError(f"This needs {', '.join(missing)}. {cure(extra)}")


def require_backend() -> None:
    """Imports Keras, and with it the backend that it is set to."""
    try:
        importlib.import_module("keras")
    except Exception as error:
        if not (found := _diagnosis(error)):
            raise
        # Python imports the package before it runs a command, so `info` could not say this itself.
        if sys.argv[:1] == ["-m"] and __package__ in sys.orig_argv:
            sys.exit("{:18}{}\n{:18}{}".format("Cause:", found[0], "Cure:", found[1]))
        raise MissingExtraError("{}. {}.".format(*found)) from error


def _diagnosis(error: Exception) -> tuple[str, str] | None:
    """Returns the cause and the cure, if the error is a backend's."""
    otherwise = "or set KERAS_BACKEND to a backend that you have"
    if isinstance(error, ModuleNotFoundError):
        name = str(error.name).partition(".")[0]
        if name in _BACKENDS and not importlib.util.find_spec(name):
            return (
                f"Keras is set to use {name}, which is not installed",
                f"{cure(name)}, {otherwise}",
            )
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    packages = [module.partition(".")[0] for module in modules]
    if not (name := next((each for each in packages if each in _BACKENDS), "")):
        return None
    numpy, problem = metadata.version("numpy"), f"{type(error).__name__}: {error}"
    if name == "tensorflow" and "_tf_api_names" in problem:
        cause = f"This TensorFlow does not import with NumPy {numpy}"
        return cause, 'Install an earlier NumPy: pip install "numpy<2.6"'
    cause = f"{name} is installed, and does not import ({problem.strip().splitlines()[0]})"
    return (
        cause,
        f"Run `pip check` for packages that do not fit together. {cure(name)}, {otherwise}",
    )
