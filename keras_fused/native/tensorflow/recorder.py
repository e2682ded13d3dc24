"""The `Recorder` for TensorFlow, which works in the graph that is being traced.

The user's ops are made as ever. A deferred call gives an `Identity` of a stub, and an op that a
region may end with gets an `Identity` after it. To define a tensor is to connect its `Identity` to
something else. So whoever holds the tensor holds the right one, also on a gradient tape.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.eager import context, record
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.ops import SymbolicTensor

from keras_fused.ir.nodes import FLOATS, Value
from keras_fused.native.adapter import Tensor, backend
from keras_fused.native.recording import OPEN, Scope, Step, Var
from keras_fused.native.tensorflow import graphs
from keras_fused.native.tensorflow.autodiff import in_forward_mode, vjp
from keras_fused.native.tensorflow.kinds import GraphVar, describe, kind_of

_DEFERRED = "KerasFusedDeferred"
tf.RegisterGradient(_DEFERRED)(lambda op, grad, *_: op.keras_fused_backward(grad))


class Recorder:
    def __init__(self, inputs: Sequence[Tensor], scope: Scope, locate: Callable[[], str]) -> None:
        self.graph: Any = tf.compat.v1.get_default_graph()
        self.scope, self.locate = scope, locate
        self.steps: list[Step] = []
        self._vars: dict[int, Var] = {}
        self._copies: dict[Var, Tensor] = {}  # from the forward pass of a segment
        for x in inputs:
            self._var(self.graph.capture(x)).is_tracked = True
        self._seen, self._overrides = len(self.graph.operations), self._current_overrides()
        self._records = record.could_possibly_record()
        self._ops: dict[Step, tf.Operation] = {}
        self._identities: dict[Var, tf.Operation] = {}
        self._written: dict[int, list[Var]] = {}  # for each resource, what was last put into it
        self._sizes: list[tuple[tf.Operation, Var]] = []
        self._live: set[Step | Var] = set()

    def __enter__(self) -> "Recorder":
        self._may_listen = not backend().checks_numerics()  # whose ops read every tensor
        self.enter(self.scope)
        return self

    def __exit__(self, *error: Any) -> None:
        self._may_listen = False
        self.enter(self.scope)

    @staticmethod
    def example(function: Callable[..., Tensor], inputs: Sequence[Value]) -> list[Var]:
        with tf.__internal__.FuncGraph("example").as_default():
            given = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in inputs]
            with Recorder(given[:1], OPEN, str) as recorder:
                output = function(*given)
        return [recorder._var(x) for x in (*given, output)]

    def enter(self, scope: Scope) -> None:
        self._collect()
        self.scope, listens = scope, self._on_op in context.context().op_callbacks
        toggle = op_callbacks.remove_op_callback if listens else op_callbacks.add_op_callback
        if listens != (self._may_listen and scope.is_open):
            toggle(self._on_op)

    def is_current(self) -> bool:
        return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is self.graph

    def obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        if self._current_overrides() != self._overrides:
            return "it is called where gradients or attributes of ops are overridden"
        return "it is called in forward mode" if in_forward_mode(tensors) else None

    def _current_overrides(self) -> list[dict[str, Any]]:
        maps = ("_gradient_override_map", "_gradient_function_map", "_attr_scope_map")
        return [dict(getattr(self.graph, name)) for name in maps]

    def tracked(self, x: Any) -> Var | None:
        self._collect()
        found = self._vars.get(id(x))
        return found if found and found.is_tracked else None

    def _var(self, x: Tensor) -> Var:
        return self._vars.get(id(x)) or self._vars.setdefault(id(x), GraphVar(x))

    def _collect(self) -> None:
        """Makes a step of each new op that reads a tracked tensor."""
        ops, self._seen = self.graph.operations[self._seen :], len(self.graph.operations)
        for op in ops:
            given = [*op.inputs, *(x for each in op.control_inputs for x in each.outputs)]
            known = [self._vars[id(x)] for x in given if id(x) in self._vars]
            stored = [each for x in given for each in self._written.get(id(x), ())]
            if not (tracked := [x for x in known if x.is_tracked]) and not stored:
                continue
            if op.type == "Shape" and tracked[0].is_plain and None not in tracked[0].shape[1:]:
                self._sizes.append((op, tracked[0]))  # which needs no more than the batch
                continue
            if tracked:
                self._written |= {id(x): tracked for x in given if x.dtype == tf.resource}
            inputs, outputs = [*map(self._var, given), *stored], list(map(self._var, op.outputs))
            self._add(op, inputs, outputs).kind = kind_of(op)

    def _add(self, op: tf.Operation, inputs: list[Var], outputs: list[Var]) -> Step:
        def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            # A norm may have handed on a term of a sum, to add the term's gradient in its own pass.
            is_stale = any(x is not y.tensor for x, y in zip(tensors, inputs, strict=True))
            if is_stale and step.kind == "add" and step.is_replaceable:
                return graphs.repeat(op, tensors)
            self._live.update([step, *outputs])
            return [x.tensor for x in outputs]

        def repeat(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            found = graphs.repeat(op, tensors)
            for x, copy in zip(outputs, found, strict=False):
                self._copies.setdefault(x, copy)
            return found

        # TensorFlow pauses the tapes around this op, which no gradient passes anyway.
        records = self._records if op.type == "StopGradient" else record.could_possibly_record()
        place = op.device, records
        step = Step(inputs, outputs, run, is_replaceable=False, scope=self.scope, place=place)
        step.source, self._ops[step] = self.locate(), op
        if len(inputs) == len(op.inputs) and graphs.can_repeat(op):
            step.repeat = repeat
        self.steps.append(step)
        return step

    def _on_op(
        self, _: str, inputs: Any, attrs: Any, outputs: Any, *name: Any, **about: Any
    ) -> Any:
        if about.get("graph") is not self.graph or not outputs:
            return None
        self._collect()
        step = self._var(outputs[0]).producer
        if not step or self._current_overrides()[1:] != self._overrides[1:]:
            return None
        op = self._ops[step]
        function = _own_gradient() if op.type == "IdentityN" else ""
        if self._current_overrides()[0] != self._overrides[0] and not function:
            return None
        step.kind, operands, step.settings, may_end = describe(op, function)
        step.operands = [GraphVar.of(x) if type(x) is float else self._var(x) for x in operands]
        if not may_end or op.control_inputs:
            return None
        step.is_replaceable = True
        if function:  # whose op hands on its inputs too, and follows an Identity, all unread
            del step.outputs[1:]
            if self.steps[-2].kind == "Identity":
                del self.steps[-2]
        found = list(map(self._hand_out, step.outputs))
        if op.type == "Sigmoid":
            found[0].__class__ = _Sigmoid
        return [*found, *outputs[len(found) :]]

    def _hand_out(self, x: Var) -> Tensor:
        identity = self.graph._create_op_internal("Identity", [x.tensor], name="fused")
        self._identities[x], x.tensor = identity, identity.outputs[0]
        self._vars[id(x.tensor)], self._seen = x, self._seen + 1
        return x.tensor

    def defer(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        outputs: Sequence[Value],
        run: Any,
    ) -> tuple[Step, list[Tensor]]:
        def backward(grad: Tensor) -> list[Tensor]:
            """Serves a gradient that is taken within the call."""
            return vjp(lambda *tensors: run(tensors)[0], given, grad, "none")

        given = [self.graph.capture(tf.convert_to_tensor(x)) for x in (*inputs, *weights)]
        self._collect()
        attrs = {
            "token": AttrValue(s=b"keras-fused has not defined this tensor"),
            "Tin": _dtypes(given),
            "Tout": _dtypes(outputs),
            "_gradient_op_type": AttrValue(s=_DEFERRED.encode()),
        }
        stub = self.graph._create_op_internal("PyFuncStateless", given, attrs=attrs, name="stub")
        stub.keras_fused_backward, self._seen = backward, self._seen + 1
        for x, like in zip(stub.outputs, outputs, strict=True):
            x.set_shape(like.shape)
        read, made = [*map(self._var, given[: len(inputs)])], [*map(self._var, stub.outputs)]
        step = self._add(stub, read, made)
        step.run = lambda tensors: run([*tensors, *weights])
        step.repeat, step.weights = run, weights
        found = list(map(self._hand_out, made))
        record.record_operation(_DEFERRED, found[:1], given, backward)
        return step, found

    def strays(self, found: Set[Var]) -> list[Tensor]:
        """Returns none. A tensor that is dropped computes itself if it is used after all."""
        return []

    def placed(self, place: Any) -> AbstractContextManager[Any]:
        return tf.device(place[0])

    def define(self, x: Var, tensor: Tensor) -> Tensor:
        self._live.add(x)
        if x not in self._identities or tensor is x.tensor:
            return tensor
        x.tensor.__class__ = SymbolicTensor
        self._identities[x]._update_input(0, tensor)
        if record.should_record_backprop([x.tensor]):
            record.record_operation_backprop_only("Identity", [x.tensor], [tensor], lambda g: [g])
        return x.tensor

    def finish(self) -> None:
        dropped = {x for step in self.steps for x in step.outputs if x not in self._live}
        dead = [op for step, op in self._ops.items() if step not in self._live]
        dead += [op for x, op in self._identities.items() if x in dropped]
        # A region may read a mask that was made from the batch of one of its own outputs.
        origins = self._batch_origins() if self._sizes else {}
        for op, x in self._sizes:
            if x in origins:
                dead.append(op)
                earlier = [self._copies.get(each, each.tensor) for each in origins[x]]
                shape = _shape(x, earlier, op.outputs[0].dtype)
                graphs.replace(op.outputs[0], shape)
                _Dropped.make(op.outputs[0], functools.partial(tf.identity, shape), x)
        again: dict[Var, Tensor] = {}
        for x in dropped:
            _Dropped.make(x.tensor, functools.partial(self._recompute, x, dropped, again), x)
        graphs.hide(self.graph, dead, late=self.graph.operations[self._seen :])

    def _batch_origins(self) -> dict[Var, dict[Var, None]]:
        """For each tensor whose op does not run, returns the earlier ones that give its batch."""
        found: dict[Var, dict[Var, None]] = {}
        for step in self.steps:
            if copied := [x for x in step.outputs if x in self._copies]:
                found |= {x: {x: None} for x in copied}  # since its op may change the batch
            elif step not in self._live:
                batched = (x for x in step.inputs if x.dtype in FLOATS or x in found)
                origins = {
                    y: None for x in batched for y in found.get(x, [x]) if y.shape[:1] == (None,)
                }
                found |= dict.fromkeys(step.outputs, origins)
        return found

    def _recompute(self, x: Var, dropped: set[Var], again: dict[Var, Tensor]) -> Tensor:
        needed = {each.producer for each in _ancestors(x, dropped) & dropped - again.keys()}
        with self.graph.as_default():
            for step in filter(needed.__contains__, self.steps):
                op, given = self._ops[step], [again.get(each, each.tensor) for each in step.inputs]
                is_stub = hasattr(op, "keras_fused_backward")
                found = step.run(given) if is_stub else graphs.repeat(op, given)
                again.update(zip(step.outputs, found, strict=True))
        return again[x]

    def final(self, x: Tensor) -> Tensor:
        return x


def _dtypes(tensors: Sequence[Any]) -> AttrValue:
    numbers = [tf.as_dtype(x.dtype).as_datatype_enum for x in tensors]
    return AttrValue(list=AttrValue.ListValue(type=numbers))


def _shape(x: Var, origins: Iterable[Tensor], dtype: tf.DType) -> Tensor:
    """Some of the tensors that `x` stems from may have a batch of just 1."""
    batch: Any = 1 if x.shape[:1] == (None,) else None
    for each in origins if batch else ():
        size = tf.shape(each, dtype)[0]
        batch = size if isinstance(batch, int) else tf.where(batch == 1, size, batch)
    return tf.stack([tf.cast(batch if size is None else size, dtype) for size in x.shape])


def _ancestors(x: Var, through: set[Var]) -> set[Var]:
    found, pending = {x}, [x]
    while pending:
        if (each := pending.pop()) in through and each.producer:
            pending += [y for y in each.producer.inputs if y not in found]
            found.update(each.producer.inputs)
    return found


def _own_gradient() -> str:
    """Names the activation of TensorFlow's that `tf.custom_gradient` is at work on, if any."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_graph_mode_decorator":
        frame = frame.f_back
    function = frame.f_locals["f"] if frame else None
    modules = ("tensorflow.python.ops.nn_impl", "tensorflow.python.ops.math_ops")
    return function.__qualname__ if function and function.__module__ in modules else ""


class _Sigmoid(SymbolicTensor):
    """Keras's losses find the logits by looking at the op that gave them their input."""

    @property
    def op(self) -> tf.Operation:
        return super().op.inputs[0].op


class _Dropped(SymbolicTensor):
    """A tensor within a region, which code has kept in a place where `fuse` does not look."""

    @classmethod
    def make(cls, tensor: Tensor, compute: Callable[[], Tensor], x: Var) -> None:
        tensor.__class__, tensor.compute = cls, compute
        tensor.layer = x.producer and x.producer.scope.name

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> Tensor:
        return tf.convert_to_tensor(self.compute(), dtype, name=name)

    @property
    def _id(self) -> NoReturn:
        raise ValueError(
            f"A tensor of `{self.layer}` was fused away, so a tape cannot start or end at it. "
            "Return it or store it on a layer, or name that layer in `skip`."
        )
