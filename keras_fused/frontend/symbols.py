"""What a `call` is given in place of tensors, while it is recorded."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import numpy as np
from keras import KerasTensor, ops, tree

from keras_fused.frontend.kinds import is_library
from keras_fused.ir.nodes import Value

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_ONE_WAY = ("lt", "le", "gt", "ge", "ne", "neg", "abs", "invert", "getitem")


class Untraceable(BaseException):
    """A `call` cannot be recorded. No `except Exception` on the way must take that for its own.

    It is `by_nature` if the fault is in the code, and not in what it was called on.
    """

    def __init__(self, reason: str, by_nature: bool = True) -> None:
        super().__init__(reason)
        self.reason, self.by_nature = reason, by_nature


class UnknownSize:
    """A size that `ops.shape` cannot give yet. Code that only unpacks it can still be recorded."""

    def refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("it uses a size that is known only at run time", by_nature=False)

    __bool__ = __index__ = __eq__ = __lt__ = __gt__ = __add__ = __mul__ = __rmul__ = refuse
    __hash__ = object.__hash__


def _asker() -> tuple[bool, str]:
    """Returns whether the caller's caller is in a library, and its name."""
    frame = sys._getframe(2)
    return is_library(frame.f_globals.get("__name__")), frame.f_code.co_name


@functools.cache
def _backend_sample(dtype: str) -> tuple[type, Any]:
    """Returns the backend's class of shapes, and its form of a dtype."""
    sample = ops.convert_to_tensor(np.zeros((), dtype))
    return type(sample.shape), sample.dtype


class Symbol(KerasTensor):
    """Stands for a value. To the user's code it answers as the backend's tensor would.

    A `special` one may carry a mask or be sparse, so that only stock layers can be trusted with it.
    """

    __array_ufunc__ = None  # so that `array * symbol` comes here
    __hash__ = object.__hash__

    def __init__(self, value: Value, recorder: Any, special: bool = False, **form: Any) -> None:
        super().__init__(value.shape, value.dtype, name="symbol", **form)
        self.value, self.recorder, self.special = value, recorder, special

    @property
    def shape(self) -> Any:
        by_library, function = _asker()
        if function == "shape" and by_library:  # `ops.shape`, which for a tensor gives every size
            return self.recorder.sizes_of(self.value)
        return self.value.shape if by_library else _backend_sample("float32")[0](self.value.shape)

    @property
    def dtype(self) -> Any:
        return self.value.dtype if _asker()[0] else _backend_sample(self.value.dtype)[1]

    @property
    def __jax_array__(self) -> NoReturn:
        raise AttributeError("__jax_array__")  # so that `jax_array * symbol` comes here

    def __bool__(self) -> NoReturn:
        raise Untraceable("it branches on a tensor's value")

    def __eq__(self, other: object) -> Any:
        return self is other if _asker()[0] else self.recorder.operate(operator.eq, self, other)

    def spec(self) -> KerasTensor:
        return KerasTensor(self.value.shape, self.value.dtype, self.sparse, self.ragged, name="x")


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    """Keras would record its own op, which promotes dtypes unlike the backend's operator."""
    function, stock = getattr(operator, f"__{name}__"), f"__{'r' * reflected}{name}__"

    def method(self: Symbol, *others: Any) -> Any:
        if any(isinstance(other, keras.Variable) for other in others):
            return getattr(KerasTensor, stock)(self, *others)
        return self.recorder.operate(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in (*_BINARY, *_ONE_WAY):
    setattr(Symbol, f"__{_name}__", _method(_name))
for _name in _BINARY:
    setattr(Symbol, f"__r{_name}__", _method(_name, reflected=True))


def symbols_in(structure: Any) -> list[Symbol]:
    return [leaf for leaf in tree.flatten(structure) if isinstance(leaf, Symbol)]


def substitute(structure: Any, function: Callable[[Symbol], Any]) -> Any:
    """Returns a copy of the structure, with `function(symbol)` in the place of each symbol."""
    return tree.map_structure(lambda x: function(x) if isinstance(x, Symbol) else x, structure)


def spec_of(x: Any) -> Any:
    """Returns a plain `KerasTensor` for a symbol or a tensor, and anything else as it is."""
    if isinstance(x, Symbol):
        return x.spec()
    if isinstance(x, keras.Variable) or not ops.is_tensor(x):
        return x
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return KerasTensor(shape, keras.backend.standardize_dtype(x.dtype), name="x")


def require_plain(structure: Any, what: str, symbols: bool = True) -> None:
    """Refuses anything in which a symbol could hide, or that could change before it is replayed."""
    for leaf in tree.flatten(structure):
        if isinstance(leaf, slice):
            require_plain([leaf.start, leaf.stop, leaf.step], what, symbols=False)
        elif isinstance(leaf, UnknownSize):
            leaf.refuse()
        elif not (_is_plain(leaf) or (symbols and isinstance(leaf, Symbol | keras.Variable))):
            kind = "tensor" if isinstance(leaf, Symbol) else type(leaf).__name__
            raise Untraceable(f"it {what} a {kind}", by_nature=False)


def _is_plain(x: Any) -> bool:
    if isinstance(x, Symbol | keras.Variable):
        return False
    is_form = type(x).__name__ in ("DType", "TensorShape", "_ScalarMeta", "ellipsis")
    plain = (bool, int, float, complex, str, bytes, np.generic, np.ndarray, np.dtype, type)
    return x is None or is_form or isinstance(x, plain) or bool(ops.is_tensor(x))
