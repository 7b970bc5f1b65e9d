"""The public settings that say how stored images become tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_wgt.data import limits
from lightning_wgt.errors import UsageError, require_count


@dataclass(frozen=True)
class ReadOptions:
    size: tuple[int, int] | None
    channels: int | None
    classes: tuple[str, ...] | None
    intensity_range: tuple[float, float] | None
    labelled: bool = True

    @classmethod
    def checked(
        cls,
        size: int | Sequence[int] | None = None,
        channels: int | None = None,
        classes: Sequence[str | int] | None = None,
        intensity_range: Sequence[float] | None = None,
        labelled: bool = True,
    ) -> "ReadOptions":
        if channels not in (None, 1, 3):
            raise UsageError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")
        return cls(_size(size), channels, _classes(classes), _intensity_range(intensity_range), labelled)


def _size(size: int | Sequence[int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2):
        raise UsageError(f"size must be one side, or (height, width), not {size!r}.")
    for side in sides:
        require_count("size", side)
        if side > limits.SIDE_AFTER_RESIZING:
            raise UsageError(f"size is {side}, and the limit is {limits.SIDE_AFTER_RESIZING}. Choose a smaller one.")
    return int(sides[0]), int(sides[-1])


def _classes(classes: Sequence[str | int] | None) -> tuple[str, ...] | None:
    if classes is None:
        return None
    names = tuple(str(name) for name in classes)
    if isinstance(classes, str) or not names or len(set(names)) < len(names):
        raise UsageError(f"classes must be a list of different names, not {classes!r}.")
    return names


def _intensity_range(bounds: Sequence[float] | None) -> tuple[float, float] | None:
    if bounds is None:
        return None
    if not isinstance(bounds, Sequence) or len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise UsageError(f"intensity_range must be (black, white) with black below white, not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])
