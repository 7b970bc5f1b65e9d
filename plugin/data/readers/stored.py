"""One image as its source holds it."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from lightning_wgt.errors import UsageError


class Stored(NamedTuple):
    values: NDArray[Any]
    """Channels first, with alpha as the second of two or the fourth of four."""
    full_range: tuple[float, float] | None = None
    """The lowest and highest value that the header allows, if the type of `values` does not tell."""
    low_is_white: bool = False
    frames: int = 1
    """How many the file has. Only the first is read."""
    patient: str = ""
    lost_depth: bool = False
    """Whether the file has 16 bits a channel, and `values` only the upper 8."""


def channels_first(values: NDArray[Any], *, prefer_last: bool) -> NDArray[Any]:
    """Find the channel axis of one image: the first or last, whichever has at most four entries."""
    if values.ndim == 2:
        return values[None]
    if values.ndim == 3:
        if values.shape[2] <= 4 and (prefer_last or values.shape[0] > 4):
            return values.transpose(2, 0, 1)
        if values.shape[0] <= 4:
            return values
    raise UsageError(f"its shape is {values.shape}. An image has a height, a width and at most four channels")
