"""Lowers the terms of a convolution that is a sum over the parts of its input."""

from collections.abc import Callable

from keras_fused.ir.nodes import Value
from keras_fused.planner.cost.convolution import Algorithm
from keras_fused.planner.emitter import Emitter
from keras_fused.planner.lowerings.convolution import convolve
from keras_fused.planner.lowerings.memory_bound import upsample
from keras_fused.planner.patterns.blocks import Branch
from keras_fused.planner.patterns.terms import Term


def convolve_term(
    e: Emitter, term: Term, kernel: Value, algorithm_of: Callable[[Branch], Algorithm]
) -> Value:
    """Returns a term at the full resolution. `kernel` is that of the whole convolution."""
    branch, channels, upsampling = term
    assert branch.conv
    window, widths = branch.window, (len(channels), kernel.width)
    own = kernel.like((*window.size, *(widths[::-1] if window.transposed else widths)))
    cells = window.strides if window.transposed else None
    part = {"start": channels.start, "stop": channels.stop, "cells": cells}
    e.values[branch.conv.kernel] = e.op("term_kernel", own, x=kernel, **part)
    y = convolve(e, branch, algorithm_of(branch))
    return upsample(e, y, upsampling.sizes) if upsampling and not window.transposed else y
