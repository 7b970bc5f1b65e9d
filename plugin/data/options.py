"""The options that say how to read data. The parser imports this file, so it must not import torch.

To add one, declare a field here and name it as a parameter of `read_images`, `synthesize` and both data modules. They
pick it up with `ReadOptions.among(locals())`, and the commands make its flag from the field.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from lightning_wgt.common.options import Options, flag
from lightning_wgt.data import limits
from lightning_wgt.errors import UsageError, require_count

EMBEDDED_DIGITS = "embedded:digits"
"""The source that stands for the 5,000 digits which are installed with this package."""


@dataclass(frozen=True)
class ReadOptions(Options):
    """Public settings, checked and brought into one form. `read_images` describes them."""

    size: Annotated[
        tuple[int, int] | None, flag("resize to one side, or to height and width", type=int, nargs="+", metavar="SIDE")
    ] = None
    channels: Annotated[int | None, flag("1 for grey, 3 for colour", type=int)] = None
    classes: Annotated[tuple[str, ...] | None, flag("the class names, in label order", nargs="+")] = None
    intensity_range: Annotated[
        tuple[float, float] | None,
        flag("the stored values that mean black and white", type=float, nargs=2, metavar=("BLACK", "WHITE")),
    ] = None
    labelled: bool = True

    def __post_init__(self) -> None:
        if self.channels not in (None, 1, 3):
            raise UsageError(f"channels must be 1 (grey) or 3 (colour), not {self.channels!r}.")
        for name, checked in (("size", _size), ("classes", _classes), ("intensity_range", _intensity_range)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked(value))


def _size(size: int | Sequence[int]) -> tuple[int, int]:
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2):
        raise UsageError(f"size must be one side, or (height, width), not {size!r}.")
    for side in sides:
        require_count("size", side)
        if side > limits.SIDE_AFTER_RESIZING:
            raise UsageError(f"size is {side}, and the limit is {limits.SIDE_AFTER_RESIZING}. Choose a smaller one.")
    return int(sides[0]), int(sides[-1])


def _classes(classes: Sequence[str | int]) -> tuple[str, ...]:
    names = tuple(str(name) for name in classes)
    if isinstance(classes, str) or not names or len(set(names)) < len(names):
        raise UsageError(f"classes must be a list of different names, not {classes!r}.")
    return names


def _intensity_range(bounds: Sequence[float]) -> tuple[float, float]:
    if not isinstance(bounds, Sequence) or len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise UsageError(f"intensity_range must be (black, white) with black below white, not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])
