"""One record's pixels, and what else is worth knowing about it once it has been decoded."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_wgt.data.images import Pixels, Shape, as_floats, fingerprint
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pixels import as_integers, standardize
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.catalog import FileRecords, Records
from lightning_wgt.data.readers.stored import Stored
from lightning_wgt.errors import UsageError, notify


class Facts(NamedTuple):
    """The pixel cache stores these in this order, so a change needs a new `pixel_cache.FORMAT`."""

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
    extremes: Sequence[float]
    """The darkest and the brightest pixel, if the image was stored as integers of over 8 bits."""
    declared_range: Sequence[float]

    @property
    def shape(self) -> Shape:
        return self.channels, self.height, self.width

    @property
    def form(self) -> str:
        return f"{self.height}×{self.width} {'grey' if self.channels == 1 else 'colour'}"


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
        is_deep = values.itemsize > 1 and bool(stored.full_range or values.dtype.kind in "iu")
        channels, height, width = kept.shape
        return Facts(
            channels, height, width, kept.itemsize,
            was_rounded=kept is not exact and not np.array_equal(as_floats(kept), floats),
            fingerprint=fingerprint(floats),
            patient=stored.patient,
            has_more_frames=stored.frames > 1,
            is_translucent=len(values) in (2, 4) and bool(values[-1].min() < values[-1].max()),
            extremes=(float(floats.min()), float(floats.max())) if is_deep else (),
            declared_range=tuple(map(float, stored.full_range or ())) if is_deep else (),
        ), kept  # fmt: skip

    def _load(self, index: int) -> tuple[Pixels, Stored]:
        try:
            stored = self.records.load(index)
            return standardize(stored, self.options), stored
        except UsageError as error:
            raise _UnusableError(Problem(self.records.describe(index), str(error))) from error

    def _as_kept(self, pixels: Pixels, stored: Stored) -> Pixels:
        return as_integers(pixels, stored) if isinstance(self.records, FileRecords) else pixels


class _UnusableError(UsageError):
    def __str__(self) -> str:
        return f"Cannot use {self.args[0]}"


def report(images: Sequence[Facts], origin: str, options: ReadOptions, *, grouped: bool) -> None:
    """Give the notices about a split's images. None of them changes how any image is read."""
    if not options.drop_overlaps and (repeats := len(images) - len({image.fingerprint for image in images})):
        notify(
            f"{repeats} of {origin} repeat another one exactly. A privacy guarantee covers one image, so it is "
            "weaker for a person who is there twice. drop_overlaps=True (--drop-overlaps) keeps one of each."
        )
    patients = Counter(image.patient for image in images if image.patient)
    if not grouped and (most := max(patients.values(), default=0)) > 1:
        notify(
            f"Up to {most} of {origin} have one DICOM PatientID. A privacy guarantee covers one image, unless "
            "patients are named. Set patients='dicom' (--patients dicom)."
        )
    if count := sum(image.has_more_frames for image in images):
        notify(f"{count} of {origin} have several frames, of which only the first is read.")
    if count := sum(image.is_translucent for image in images):
        notify(f"The last channel of {count} of {origin} is read as transparency, on a black background.")
    if options.intensity_range is not None:
        return
    cure = "Set intensity_range=(black, white) (--intensity-range), for example (0, 4095) for 12-bit images."
    extremes = [value for image in images for value in image.extremes]
    ranges = {tuple(image.declared_range) for image in images if image.declared_range}
    if extremes and (used := max(extremes) - min(extremes)) < 0.25:
        notify(f"The images use only {used:.1%} of their pixel type's range, so they will look flat. {cure}")
    elif len(ranges) > 1:
        notify(f"The files declare {len(ranges)} different ranges, so one value is not always one grey. {cure}")
