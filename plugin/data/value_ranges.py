"""Which values of a user's records stand for black and for white, where the records are normalised.

Guarantee: removing any one unit would leave the result the same, or else it comes with an objection. Two accepted data
sets that differ by one unit then have the same range, so it can be treated as public.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.records import Scale

_WITNESSES, _SLACK, _STEPS = 3, 0.05, 4
_HANGS_ON_ONE = (
    "The range of the images' values is read off the private records, and one of them decides it. Say which values "
    "are black and white with intensity_range=(black, white) (--intensity-range)."
)
Value = TypeVar("Value")


class Extremes:
    """`lowest` and `highest` have a row for each record and a column for each channel. `units` numbers the records."""

    def __init__(self, lowest: NDArray[Any], highest: NDArray[Any], units: NDArray[Any]) -> None:
        self.objection = ""
        """Set once an answer has hung on one unit."""
        places = np.unique(units, return_inverse=True)[1]
        # The lowest values are negated, so that the most extreme value is the largest at both ends.
        self._ends = np.full((2, lowest.shape[1], places.max() + 1), -np.inf)
        for end, values in zip(self._ends, (-lowest, highest), strict=True):
            np.maximum.at(end.T, places, values)

    def lie_within(self, scale: Scale) -> bool:
        """A few units may lie outside, and so may values that a filter has pushed a little past an end."""
        black, white = (np.resize(end, self._ends.shape[1]) for end in (scale.black, scale.white))
        limits = np.stack([-black, white]) + _SLACK * (white - black)
        return all([  # noqa: C419  Every answer must be checked.
            self._agreed(values, lambda own, limit=limit: bool(own[:_WITNESSES][-1] <= limit))  # type: ignore[misc]
            for values, limit in zip(self._ends.reshape(limits.size, -1), limits.flatten(), strict=True)
        ])  # fmt: skip

    def scale(self) -> tuple[Scale, bool]:
        """And whether it is exact. A value that several units reach and none passes is where the files saturate."""
        ends, is_exact = [], True
        for end in self._ends:
            exact = [self._agreed(values, _shared_extreme) for values in end]
            is_exact &= None not in exact
            ends.append([self._rounded(end.max(axis=0))] * len(end) if None in exact else exact)
        black, white = -np.array(ends[0], float) + 0.0, np.array(ends[1], float)
        return Scale(tuple(black.tolist()), tuple(np.where(white > black, white, black + 1).tolist())), is_exact

    def _rounded(self, values: NDArray[Any]) -> float:
        """Outwards from what three quarters of the units stay within, and coarsely, so that one seldom changes it."""
        size = np.abs(self._ends).max(axis=(0, 1))
        step = self._agreed(size, lambda own: 2.0 ** math.ceil(math.log2(max(own[len(own) // 4], 1e-30)))) / _STEPS
        return self._agreed(values, lambda own: step * math.ceil(own[len(own) // 4] / step))

    def _agreed(self, values: NDArray[Any], rule: Callable[[NDArray[Any]], Value]) -> Value:
        """`rule` goes by the order of the values, so removing the first or the last one changes it most."""
        ordered = np.sort(values)[::-1]
        found = rule(ordered)
        if len(ordered) < 2 or rule(ordered[1:]) != found or rule(ordered[:-1]) != found:
            self.objection = _HANGS_ON_ONE
        return found


def _shared_extreme(ordered: NDArray[Any]) -> float | None:
    return float(ordered[0]) if len(ordered) >= _WITNESSES and ordered[0] == ordered[_WITNESSES - 1] else None
