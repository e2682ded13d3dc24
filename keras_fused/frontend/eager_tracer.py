"""Fuses one call on PyTorch, where nothing is traced and the call's Python runs at every step.

The ops are deferred as in a trace, but only until that Python needs the elements of a tensor.
"""

from collections.abc import Callable
from typing import Any

from keras import layers

from keras_fused.frontend import hooks
from keras_fused.frontend.converters import UNSEEDED, examples, refuse
from keras_fused.frontend.function_calls import AttentionCall
from keras_fused.frontend.layer_call import DeferredCall
from keras_fused.frontend.tracer import Tracer
from keras_fused.native.recording import EagerRecorder, Var

_AFTER_SOFTMAX = 4  # ops, such as a cast and a mask, that may lie before attention's dropout


class EagerTracer(Tracer):
    # What these give shares memory with their input, which the recorder must know.
    transparent = (*Tracer.transparent, layers.Reshape, layers.Flatten, layers.Permute)
    recorder: EagerRecorder

    def run(self, call: Callable[[], Any]) -> Any:
        self.recorder.compute = self._compute
        try:
            with self.recorder, hooks.listening(self), self._noting_remat(self.root):
                try:
                    return call()
                finally:
                    self.recorder.flush()
        finally:
            del self.recorder.compute

    def _checked(self, call: DeferredCall) -> DeferredCall:
        if isinstance(call, AttentionCall) and "mask" in call.names:
            refuse()  # since PyTorch's kernels differ in what they give a row without keys
        if call.draws_globally:
            x = self.recorder.tracked(call.inputs[0])
            if not (x and examples.follows(x, "Softmax", _AFTER_SOFTMAX)):
                refuse(UNSEEDED)
        return super()._checked(call)

    def _compute(self, wanted: list[Var]) -> None:
        if self._remat_starts:
            self.rematerialized.update(self.recorder.steps[self._remat_starts[0] :])
            self._remat_starts = [0] * len(self._remat_starts)
        try:
            super()._compute(wanted)
        finally:
            self.deferred, self.dropouts, self.rematerialized = {}, {}, set()
