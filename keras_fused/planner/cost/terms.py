"""Judges whether a convolution is better as a sum of terms, one for each part of its input."""

import math
from collections.abc import Sequence

from keras_fused.ir.nodes import Upsample, Value
from keras_fused.ir.sizes import bytes_of, nominal_shape
from keras_fused.planner.cost.convolution import algorithm, has_own_wgrad
from keras_fused.planner.cost.model import card_of, seconds_for_memory
from keras_fused.planner.patterns.blocks import Branch
from keras_fused.planner.target import Target

# An upsampled tensor and its gradient are moved so often, in inference and in training.
_UPSAMPLED_MOVES = (2, 5)
# Each further term moves the output so often, in so many launches.
TERM_MOVES, TERM_LAUNCHES = 4, 8


def gains_before_upsampling(
    target: Target, branch: Branch, upsamplings: Sequence[Upsample | None]
) -> bool:
    """Takes, for each part, the upsampling that its term would do without."""
    assert branch.conv
    card, window, y, saved = card_of(target), branch.window, branch.conv.output, 0.0
    for node in filter(None, upsamplings):
        sizes = zip(window.size, node.sizes, strict=True)
        taps = math.prod((size + cell - 1) / cell for size, cell in sizes)
        products = math.prod(nominal_shape(node.output, target.batch)) * branch.conv.kernel.width
        saved += (1 + 2 * target.training) * (math.prod(window.size) - taps) * products / card.rate
        moved = _UPSAMPLED_MOVES[target.training] * bytes_of(node.outputs, target.batch)
        saved += moved / card.bandwidth
    term = TERM_MOVES * bytes_of([y], target.batch) / card.bandwidth + TERM_LAUNCHES * card.launch
    # Upsampling the output of a 1x1 convolution takes as long as adding a term.
    return saved > max(len(upsamplings) - 1, window.is_pointwise) * term


def gains_in_halves(target: Target, terms: Sequence[Branch], shared: Sequence[Value]) -> bool:
    """A concatenation keeps a second copy of each part that is `shared` with another reader.

    Two convolutions take as long as that copy and one convolution, if all their passes are ours.
    """

    def is_ours(term: Branch) -> bool:
        assert term.conv
        kernel = term.conv.kernel
        is_implicit = algorithm(target, term, kernel) == "implicit gemm"
        return is_implicit and has_own_wgrad(target, term, kernel) and not term.is_stem(kernel)

    saved = sum(seconds_for_memory(x, target) for x in shared)
    is_large = saved > TERM_LAUNCHES * card_of(target).launch
    return target.training and len(terms) == 2 and is_large and all(map(is_ours, terms))
