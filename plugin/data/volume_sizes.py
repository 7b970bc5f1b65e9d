"""The size to which volumes are resampled, if the user gives none. Each volume's whole field of view fills it.

Guarantee: removing any one unit would leave the size the same, or else it comes with an objection.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

_MOST_VOXELS = {True: 2**24, False: 2**20}
"""With masks a model trains on patches, and without them it sees the whole volume."""
_HANGS_ON_ONE = (
    "The size of the volumes would be decided by a single patient or file. Set size= (--size) to three sides."
)


def usual_sides(
    sides: Sequence[tuple[int, ...]], units: Sequence[Hashable], *, has_masks: bool
) -> tuple[tuple[int, ...], str]:
    """The sides that most units have, or else their medians, rounded. A unit counts with its largest volume."""
    largest: dict[Hashable, tuple[int, ...]] = {}
    for own, unit in zip(sides, units, strict=True):
        largest[unit] = max(own, largest.get(unit, own))
    counts = Counter(largest.values())
    found = _usual(counts, _MOST_VOXELS[has_masks])
    # Whoever is removed, only whether each of their sides lies below the median matters, and whether all are usual.
    medians, (commonest, _) = _medians(counts), counts.most_common(1)[0]
    kinds = {(own == commonest, *np.sign(np.subtract(own, medians))): own for own in counts}
    rests = (counts - Counter([own]) for own in kinds.values())
    is_stable = all(rest and _usual(rest, _MOST_VOXELS[has_masks]) == found for rest in rests)
    return found, "" if is_stable else _HANGS_ON_ONE


def _medians(counts: Counter[tuple[int, ...]]) -> list[int]:
    return np.sort(np.array(list(counts.elements())), axis=0)[counts.total() // 2].tolist()


def _usual(counts: Counter[tuple[int, ...]], most_voxels: int) -> tuple[int, ...]:
    sides, count = counts.most_common(1)[0]
    if 2 * count <= counts.total():
        sides = tuple(map(_rounded, _medians(counts)))
    while math.prod(sides) > most_voxels:
        sides = tuple(side * 3 // 4 if side == max(sides) else side for side in sides)
    return sides


def _rounded(side: int) -> int:
    """To 8, 16, 24, 32, 48, 64, 96 and so on. Coarse steps are seldom crossed by removing one unit."""
    step = max(2 ** (int(math.log2(side)) - 1), 8)
    return max(round(side / step), 1) * step
