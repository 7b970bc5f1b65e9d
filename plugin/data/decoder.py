"""One record's pixels, and what else is worth knowing about it once it has been decoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_wgt.data.images import Pixels, Shape, as_floats, fingerprint
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pixels import Stored, as_integers, look_under, standardize
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.catalog import FileRecords, Records
from lightning_wgt.errors import UsageError, notify


class Facts(NamedTuple):
    """The pixel cache stores these in order. Any change but a last field with a default needs a new format there."""

    channels: int
    height: int
    width: int
    itemsize: int
    was_rounded: bool
    fingerprint: int
    """Of the pixels before rounding, by which stored releases and comparisons know their images."""
    patient: str
    has_more_frames: bool
    is_translucent: bool
    stored_channels: int
    """1 or 3, before any conversion."""
    is_deep: bool
    """Whether it is stored in more than 8 bits."""
    look: str
    depth: int = 0
    """The third side of a volume."""
    values: Sequence[Any] = ()
    """Of a mask: those that its file holds. Its pixels are places in this list."""

    @property
    def shape(self) -> Shape:
        return self.channels, self.height, self.width, *[self.depth] * bool(self.depth)

    @property
    def form(self) -> str:
        colour = "grey" if self.channels == 1 else f"in {self.channels} channels" if self.depth else "colour"
        return f"{'×'.join(map(str, self.shape[1:]))} {colour}"


@dataclass(frozen=True)
class Decoder:
    """A file's pixels are rounded to integers wherever they are kept, so a cache never changes a result."""

    records: Records
    options: ReadOptions

    def __call__(self, index: int) -> Pixels:
        return self._as_kept(*self._load(index))

    def unrounded(self, index: int) -> Pixels:
        return self._load(index)[0]

    def examine(self, index: int) -> tuple[Facts, Pixels] | tuple[Problem, None]:
        try:
            exact, stored = self._load(index)
        except _UnusableError as error:
            return error.args[0], None
        floats, kept, values = as_floats(exact), self._as_kept(exact, stored), stored.values
        channels, height, width, *depth = kept.shape
        return Facts(
            channels, height, width, kept.itemsize,
            was_rounded=kept is not exact and not np.array_equal(as_floats(kept), floats),
            fingerprint=fingerprint(floats),
            patient=stored.patient,
            has_more_frames=stored.frames > 1,
            is_translucent=not depth and len(values) in (2, 4) and bool(values[-1].min() < values[-1].max()),
            stored_channels=len(values) if depth else 1 if len(values) < 3 else 3,
            is_deep=values.itemsize > 1 or stored.lost_depth,
            look=look_under(stored, self.options),
            depth=sum(depth),
            values=stored.mask_values or (),
        ), kept  # fmt: skip

    def _load(self, index: int) -> tuple[Pixels, Stored]:
        try:
            stored = self.records.load(index)
            stored = stored.under_the_old_reading() if self.options.old_reading else stored
            return standardize(stored, self.options), stored
        except UsageError as error:
            raise _UnusableError(Problem(self.records.describe(index), str(error))) from error

    def _as_kept(self, pixels: Pixels, stored: Stored) -> Pixels:
        return as_integers(pixels, stored) if isinstance(self.records, FileRecords) else pixels


class _UnusableError(UsageError):
    def __str__(self) -> str:
        return f"Cannot use {self.args[0]}"


def report(images: Sequence[Facts], origin: str, options: ReadOptions) -> None:
    """Give the notices about a split's images. None of them changes how any image is read."""
    repeats = len(images) - len({image.fingerprint for image in images})
    if repeats and options.purpose == "training" and not options.drop_overlaps:
        notify(
            f"{repeats} of {origin} repeat another one exactly. A privacy guarantee covers one image, so it is "
            "weaker for a person who is there twice. drop_overlaps=True (--drop-overlaps) keeps one of each."
        )
    if count := sum(image.has_more_frames for image in images):
        notify(f"{count} of {origin} have several frames, of which only the first is read.")
    if count := sum(image.is_translucent for image in images):
        notify(f"The last channel of {count} of {origin} is read as transparency, on a black background.")
