"""Parts a row of pieces into those that are kept and segments that are recomputed."""

from typing import NamedTuple

import numpy as np

_MOST_STATES = 48  # for each cut, among which none is both leaner and faster than another
_SLACK = 1.02  # of the least that can be kept, which is given for any time that it saves


class Costs(NamedTuple):
    """What each piece keeps, its time, and how many of its nodes cannot run again.

    `sizes[i, j]` are the bytes that piece `i` makes, and that piece `j` is the last to read. Each
    byte that leaves a segment takes `seconds_per_byte`.
    """

    kept: np.ndarray
    seconds: np.ndarray
    once: np.ndarray
    sizes: np.ndarray
    seconds_per_byte: float


def fastest(costs: Costs, limit: float) -> tuple[list[tuple[int, int]], bool]:
    """Returns the segments that take least time within a limit, and whether that was raised."""
    tables, low, high = _Tables(costs), 0.0, float(costs.kept.sum())
    if tables.fits(limit):
        return tables.segments(limit), False
    while high - low > high / 1000:
        middle = (low + high) / 2
        low, high = (low, middle) if tables.fits(middle) else (middle, high)
    return tables.segments(high * _SLACK), True


class _Tables:
    """Each has an entry for the segment from one cut to a later one."""

    def __init__(self, costs: Costs) -> None:
        self.kept, self.count = costs.kept, len(costs.kept)
        self.inner, self.seconds, once = map(self._between, costs[:3])
        self.outputs = np.full(self.inner.shape, np.inf)
        for stop in range(1, self.count + 1):
            crossing = costs.sizes[:stop, stop:].sum(1)
            self.outputs[:stop, stop] = np.cumsum(crossing[::-1])[::-1]
        self.outputs[once > 0] = np.inf
        self.seconds += costs.seconds_per_byte * np.where(self.outputs < np.inf, self.outputs, 0)

    @staticmethod
    def _between(amounts: np.ndarray) -> np.ndarray:
        before = np.cumsum([0, *amounts])
        return before[None] - before[:, None]

    def fits(self, limit: float) -> bool:
        held = np.zeros(self.count + 1)
        for stop in range(1, self.count + 1):
            allowed = held[:stop] + self.inner[:stop, stop] <= limit
            again = (held[:stop] + self.outputs[:stop, stop]).min(where=allowed, initial=np.inf)
            held[stop] = min(again, held[stop - 1] + self.kept[stop - 1])
        return bool(held[-1] <= limit)

    def segments(self, limit: float) -> list[tuple[int, int]]:
        """A state is a cut, the bytes held there, the time so far, and the state before it."""
        cuts, held, seconds = np.zeros(1, int), np.zeros(1), np.zeros(1)
        earlier, is_segment = [-1], [False]
        for stop in range(1, self.count + 1):
            again = np.flatnonzero(held + self.inner[cuts, stop] <= limit)
            kept = np.flatnonzero(cuts == stop - 1)
            sizes = np.r_[
                held[again] + self.outputs[cuts[again], stop], held[kept] + self.kept[stop - 1]
            ]
            times = np.r_[seconds[again] + self.seconds[cuts[again], stop], seconds[kept]]
            chosen = _undominated(sizes, times, limit)
            earlier += [*np.r_[again, kept][chosen]]
            is_segment += [*(chosen < len(again))]
            cuts = np.r_[cuts, np.full(len(chosen), stop)]
            held, seconds = np.r_[held, sizes[chosen]], np.r_[seconds, times[chosen]]
        found, state = [], len(cuts) - 1
        while state:
            if is_segment[state]:
                found.append((int(cuts[earlier[state]]), int(cuts[state])))
            state = earlier[state]
        return found[::-1]


def _undominated(sizes: np.ndarray, times: np.ndarray, limit: float) -> np.ndarray:
    """Returns the indices of some states that fit, from the leanest to the fastest."""
    order = np.lexsort((times, sizes))
    order = order[sizes[order] <= limit]
    best = np.minimum.accumulate(np.r_[np.inf, times[order]])
    order = order[times[order] < best[:-1] * (1 - 1e-9)]
    count = min(len(order), _MOST_STATES)
    return order[np.linspace(0, len(order) - 1, count).round().astype(int)]
