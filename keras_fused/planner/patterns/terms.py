"""Finds the convolutions whose input, a concatenation or an upsampled tensor, need never exist.

The convolution of a concatenation is the sum of its parts' convolutions. A 1x1 one commutes with
upsampling. A larger one meets each repeated pixel with several taps, whose weights add up to those
of a transposed convolution.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from keras_fused.ir.nodes import Concat, Upsample, Value
from keras_fused.ir.settings import Window
from keras_fused.ir.sizes import channels_of
from keras_fused.planner.cost import terms as cost
from keras_fused.planner.patterns.blocks import Block, Branch
from keras_fused.planner.patterns.memory_bound import Group
from keras_fused.planner.target import Target


class Term(NamedTuple):
    """The convolution of some input channels. Its branch reads them before any upsampling."""

    branch: Branch
    channels: range
    upsampling: Upsample | None


def find_terms(region: Sequence[Group], target: Target) -> dict[Branch, list[Term]]:
    """Returns the terms of each convolution that is faster as their sum."""
    makers = {group.outputs[0]: group.nodes[0] for group in region}
    reads = collections.Counter(x for group in region for x in group.inputs)
    found: dict[Branch, list[Term]] = {}
    for branch in (each for group in region if isinstance(group, Block) for each in group.branches):
        maker = makers.get(branch.source)
        if not (isinstance(maker, Concat | Upsample) and _is_plain(branch)):
            continue
        is_joined = isinstance(maker, Concat) and reads[branch.source] == 1
        parts = maker.inputs if is_joined else (branch.source,)
        nodes = (makers.get(x) for x in parts)
        upsamplings = [x if isinstance(x, Upsample) and _serves(branch, x) else None for x in nodes]
        spans = channels_of(parts, axis=branch.axis)
        terms = [_term(branch, *each) for each in zip(parts, spans, upsamplings, strict=True)]
        if any(upsamplings):
            gains = cost.gains_before_upsampling(target, branch, upsamplings)
        else:
            shared = [x for x in parts if reads[x] > 1]
            gains = cost.gains_in_halves(target, [term.branch for term in terms], shared)
        found |= {branch: terms} if gains else {}
    return found


def _is_plain(branch: Branch) -> bool:
    conv = branch.conv
    return bool(conv and not (conv.depthwise or conv.window.transposed) and branch.groups == 1)


def _serves(branch: Branch, upsampling: Upsample) -> bool:
    """A transposed window is cropped evenly, and needs to know its input's size."""
    window, x = branch.window, branch.source
    if max(*window.strides, *window.dilation) > 1:
        return False
    if window.is_pointwise:
        return True
    lengths = [x.shape[axis] or 0 for axis in x.spatial_axes(branch.axis)]
    is_centered = all(
        length and size % 2 and window.pads(axis, length) == (size // 2, size // 2)
        for axis, (size, length) in enumerate(zip(window.size, lengths, strict=True))
    )
    return is_centered and max(upsampling.sizes) == 2


def _term(branch: Branch, part: Value, channels: range, upsampling: Upsample | None) -> Term:
    assert branch.conv
    source, window = upsampling.input if upsampling else part, branch.window
    widths = len(channels), branch.conv.kernel.width
    if upsampling and not window.is_pointwise:
        size = [taps + cell - 1 for taps, cell in zip(window.size, upsampling.sizes, strict=True)]
        window = Window.of(size, upsampling.sizes, "same")._replace(transposed=True)
        widths = widths[::-1]
    kernel = branch.conv.kernel.like((*window.size, *widths))
    conv = dataclasses.replace(branch.conv, inputs=(source,), kernel=kernel, window=window)
    return Term(branch._replace(source=source, pad=None, conv=conv), channels, upsampling)
