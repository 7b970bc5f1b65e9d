"""Decoding every image of a split once, so that whatever is wrong shows before any budget is spent."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.common.progress import progress
from lightning_wgt.data.images import LazyPixels, Pixels, as_floats, fingerprint
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pixels import standardize
from lightning_wgt.data.readers.catalog import Records
from lightning_wgt.data.readers.stored import Stored
from lightning_wgt.errors import UsageError, notify

BYTES_KEPT_IN_MEMORY = 2**30


@dataclass(frozen=True)
class Decoder:
    records: Records
    options: ReadOptions

    def __call__(self, index: int) -> Pixels:
        return self.with_source(index)[0]

    def with_source(self, index: int) -> tuple[Pixels, Stored]:
        try:
            stored = self.records.load(index)
            return standardize(stored, self.options), stored
        except UsageError as error:
            raise UsageError(f"Cannot use {self.records.describe(index)}: {error}.") from error


@dataclass
class Observations:
    """What was seen while decoding that is worth a notice. None of it changes how any image is read."""

    fingerprints: list[int] = field(default_factory=list)
    patients: Counter[str] = field(default_factory=Counter)
    _darkest: float = 1.0
    _brightest: float = 0.0
    _ranges: set[tuple[float, float]] = field(default_factory=set)
    _with_more_frames: int = 0
    _translucent: int = 0

    def add(self, pixels: Pixels, stored: Stored) -> None:
        floats = as_floats(pixels)
        self.fingerprints.append(fingerprint(floats))
        self.patients.update([stored.patient] if stored.patient else [])
        self._with_more_frames += stored.frames > 1
        self._translucent += len(stored.values) in (2, 4) and bool(stored.values[-1].min() < stored.values[-1].max())
        if stored.values.itemsize > 1 and (stored.full_range or stored.values.dtype.kind in "iu"):
            self._darkest, self._brightest = min(self._darkest, floats.min()), max(self._brightest, floats.max())
            self._ranges.update([stored.full_range] if stored.full_range else [])

    def report(self, origin: str, options: ReadOptions, *, grouped: bool) -> None:
        if repeats := len(self.fingerprints) - len(set(self.fingerprints)):
            notify(
                f"{repeats} of {origin} repeat another one exactly. A privacy guarantee covers one image, so it is "
                "weaker for a person who is there twice."
            )
        if not grouped and (most := max(self.patients.values(), default=0)) > 1:
            notify(
                f"Up to {most} of {origin} have one DICOM PatientID. A privacy guarantee covers one image, unless "
                "patients are named by groups= or by a CSV's patient column."
            )
        if self._with_more_frames:
            notify(f"{self._with_more_frames} of {origin} have several frames, of which only the first is read.")
        if self._translucent:
            notify(
                f"The last channel of {self._translucent} of {origin} is read as transparency, on a black background."
            )
        cure = "Set intensity_range=(black, white) (--intensity-range), for example (0, 4095) for 12-bit images."
        if options.intensity_range is None and 0 <= (used := self._brightest - self._darkest) < 0.25:
            notify(f"The images use only {used:.1%} of their pixel type's range, so they will look flat. {cure}")
        elif options.intensity_range is None and len(self._ranges) > 1:
            notify(
                f"The files declare {len(self._ranges)} different ranges, so one value is not always one grey. {cure}"
            )


def decode_all(records: Records, options: ReadOptions) -> tuple[Pixels | LazyPixels, Observations]:
    decoder, seen, count = Decoder(records, options), Observations(), len(records.labels)
    first = decoder(0)
    keep = count * first.nbytes <= BYTES_KEPT_IN_MEMORY
    kept: NDArray = np.zeros((count if keep else 0, *first.shape), first.dtype)
    for index in progress(range(count), "Checking images"):
        pixels, stored = decoder.with_source(index)
        # With size= the user has asked for one form, so a colour image among grey ones makes them all colour.
        if pixels.shape[1:] != first.shape[1:] or (len(pixels) != len(first) and options.size is None):
            raise UsageError(
                f"{records.describe(index)} is {form_of(pixels)}, but {records.describe(0)} is {form_of(first)}. "
                "Give all images one form with size= and channels= (--size, --channels)."
            )
        if len(pixels) != len(first):
            return decode_all(records, replace(options, channels=3))
        seen.add(pixels, stored)
        if keep:
            if pixels.dtype != kept.dtype and kept.dtype == np.uint8:
                kept = as_floats(kept)
            kept[index] = pixels if pixels.dtype == kept.dtype else as_floats(pixels)
    return kept if keep else LazyPixels(decoder, count, (len(first), first.shape[1], first.shape[2])), seen


def form_of(pixels: Pixels) -> str:
    return f"{pixels.shape[1]}×{pixels.shape[2]} {'grey' if len(pixels) == 1 else 'colour'}"
