"""`read_images`: one entry point for every kind of source."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from lightning_wgt._progress import progress
from lightning_wgt.data import arrays
from lightning_wgt.data.catalog import SPLITS, UNLABELLED, Catalog, FileRecords, Records, class_name
from lightning_wgt.data.datasets import catalog_of_dataset
from lightning_wgt.data.folders import catalog_of_folders
from lightning_wgt.data.images import ImageSet, LazyPixels, Pixels, as_floats, fingerprint, groups_of, has_groups
from lightning_wgt.data.manifest import catalog_of_manifest
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pixels import standardize
from lightning_wgt.errors import UsageError, notify

Source = str | os.PathLike[str] | Dataset[Any]
Groups = Sequence[Any] | Callable[[Path], Any]
"""Each image's patient, in the order of `read_images`, or a function from an image's path to its patient."""

EMBEDDED_DIGITS = "embedded:digits"
BYTES_KEPT_IN_MEMORY = 2**30


def read_images(
    source: Source,
    split: str = "train",
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    classes: Sequence[str | int] | None = None,
    intensity_range: Sequence[float] | None = None,
) -> ImageSet:
    """Read one split of a source as a `Dataset` of (float32 CHW image in [0, 1], label) with `.classes`.

    Every image is decoded once here, so a bad file is named now and not in the middle of a run.

    Args:
        source: Class folders, a CSV of paths and labels, a `.npz`, a folder of IDX files, or any `Dataset`.
        split: `"train"`, `"val"` or `"test"`. A source without splits is all `"train"`.
        size: Resize to this side or (height, width). Needed when sizes differ.
        channels: Convert to 1 (grey) or 3 (colour).
        classes: The class names, in label order. By default those of the source, in natural order.
        intensity_range: The stored values that mean black and white. By default the full range of the pixel type.
    """
    return Reader(source, ReadOptions.checked(size, channels, classes, intensity_range)).read(split)


class Reader:
    """A source whose splits can be read one by one."""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the Dataset"
        self._options = options
        # What is already read keeps its pixels, and its record of which settings were inferred.
        unchanged = isinstance(source, ImageSet) and options == ReadOptions.checked()
        self._ready = source if unchanged and isinstance(source, ImageSet) else None
        self._inherited_groups = groups_of(source) if isinstance(source, ImageSet) else None
        if self._inherited_groups is None and has_groups(source):
            raise UsageError(
                "This Dataset wraps images with patients, which would be lost. Use the images' own .subset()."
            )
        self._catalog = Catalog({}, []) if self._ready is not None else _open(source, options.labelled)

    @property
    def splits(self) -> list[str]:
        return ["train"] if self._ready is not None else list(self._catalog.splits)

    def read(self, split: str, groups: Groups | None = None) -> ImageSet:
        if SPLITS.get(str(split).lower()) not in self.splits:
            if not self.splits:
                raise UsageError(f"{self.name} holds no images. Give it at least one for each class.")
            raise UsageError(
                f"{self.name} has no images in a split called {split!r}. It has: {', '.join(self.splits)}."
            )
        if self._ready is not None:
            ready = self._ready.subset(np.arange(len(self._ready)))
            ready._groups = ready._groups if groups is None else _patients(groups, len(ready), None)
            return ready
        records = self._catalog.splits[SPLITS[split.lower()]]()
        classes, labels = self._labels(records)
        if groups is None and len(records.groups):
            groups = records.groups
        patients = self._inherited_groups if groups is None else _patients(groups, len(labels), records)
        pixels, fingerprints = _decode_all(records, self._options)
        if repeats := len(fingerprints) - len(np.unique(fingerprints)):
            notify(
                f"{repeats} of the {split} images of {self.name} repeat another one exactly. "
                "A privacy guarantee covers one image, so it is weaker for a person who is there twice."
            )
        settings = ("classes", "size", "channels") if self._options.labelled else ("size", "channels")
        inferred = [name for name in settings if getattr(self._options, name) is None]
        return ImageSet(pixels, labels, classes, inferred=inferred, fingerprints=fingerprints, groups=patients)

    def _labels(self, records: Records) -> tuple[list[str], list[int]]:
        if not self._options.labelled:
            return [UNLABELLED], [0] * len(records.labels)
        classes = list(self._options.classes or self._catalog.classes)
        numbers = {class_name(name): number for number, name in enumerate(classes)}
        if not any(name.isdecimal() for name in numbers):
            # Numbered labels, as arrays have, index the given names.
            numbers |= {str(number): number for number in range(len(classes))}
        if unknown := sorted(set(map(class_name, set(records.labels))) - numbers.keys()):
            raise UsageError(f"{self.name} has the class {unknown[0]!r}, which is not in classes={classes}. Add it.")
        return classes, [numbers[class_name(label)] for label in records.labels]


def _patients(groups: Groups, count: int, records: Records | None) -> NDArray[np.uint64]:
    if callable(groups):
        if not isinstance(records, FileRecords):
            raise UsageError(
                "groups can be a function only if the images are files. Give a list with one patient for each."
            )
        groups = [groups(path) for path in records.paths]
    if isinstance(groups, str | Mapping) or len(groups) != count:
        raise UsageError(f"groups must list one patient for each of the {count} training images, in their order.")
    names = [name.item() if hasattr(name, "item") else name for name in groups]
    if not all(isinstance(name, str | int) and name != "" for name in names):
        raise UsageError("Each entry of groups must be a name or a whole number, and none may be missing.")
    return np.array([fingerprint(str(name)) for name in names], dtype=np.uint64)


def require_classes(images: ImageSet) -> None:
    if len(images.classes) < 2:
        raise UsageError(
            f"The data has only the class {images.classes[0]!r}, and a classifier needs at least two. "
            "Point at the folder that holds one folder for each class, or list them all in classes= (--classes)."
        )


def _open(source: Source, labelled: bool) -> Catalog:
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Dataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
            return catalog_of_dataset(source, labelled=labelled)
        raise UsageError(f"The source must be a path or a Dataset, not {type(source).__name__}.")
    if source == EMBEDDED_DIGITS:
        return arrays.catalog_of_digits()
    path = Path(source).expanduser()
    try:
        if not os.fspath(source) or not path.exists():
            raise UsageError(f"The data source {os.fspath(source)!r} does not exist. Check the path.")
        if path.is_dir():
            return (
                arrays.catalog_of_idx(path) if arrays.idx_files(path) else catalog_of_folders(path, labelled=labelled)
            )
        if path.suffix.lower() == ".npz":
            return arrays.catalog_of_npz(path, labelled=labelled)
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            return catalog_of_manifest(path)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    raise UsageError(f"{path} is not a data source. Give a folder of class folders or IDX files, a .csv or a .npz.")


@dataclass(frozen=True)
class _Decoder:
    records: Records
    options: ReadOptions

    def __call__(self, index: int) -> Pixels:
        return self.with_type(index)[0]

    def with_type(self, index: int) -> tuple[Pixels, np.dtype[Any]]:
        try:
            stored = self.records.load(index)
            return standardize(stored, self.options), stored.dtype
        except UsageError as error:
            raise UsageError(f"Cannot use {self.records.describe(index)}: {error}.") from error


def _decode_all(records: Records, options: ReadOptions) -> tuple[Pixels | LazyPixels, NDArray[np.uint64]]:
    decoder = _Decoder(records, options)
    count = len(records.labels)
    first = decoder(0)
    keep = count * first.nbytes <= BYTES_KEPT_IN_MEMORY
    kept: Pixels = np.empty((count if keep else 0, *first.shape), first.dtype)  # type: ignore[assignment]
    fingerprints = np.empty(count, np.uint64)
    channels, darkest, brightest = len(first), 1.0, 0.0
    for index in progress(range(count), "Checking images"):
        pixels, stored_type = decoder.with_type(index)
        # With size= the user has asked for one form, so a colour image among grey ones makes them all colour.
        if pixels.shape[1:] != first.shape[1:] or (len(pixels) != channels and options.size is None):
            raise UsageError(
                f"{records.describe(index)} is {_form(pixels)}, but {records.describe(0)} is {_form(first)}. "
                "Give all images one form with size= and channels= (--size, --channels)."
            )
        if len(pixels) != channels:
            return _decode_all(records, replace(options, channels=3))
        if stored_type.kind in "iu" and stored_type.itemsize > 1:
            darkest, brightest = min(darkest, float(pixels.min())), max(brightest, float(pixels.max()))
        fingerprints[index] = fingerprint(as_floats(pixels))
        if keep:
            if pixels.dtype != kept.dtype and kept.dtype == np.uint8:
                kept = as_floats(kept)
            kept[index] = pixels if pixels.dtype == kept.dtype else as_floats(pixels)
    if options.intensity_range is None and 0 <= brightest - darkest < 0.25:
        notify(
            f"The images use only {brightest - darkest:.1%} of their pixel type's range, so they will look flat. "
            "Set intensity_range=(black, white) (--intensity-range), for example (0, 4095) for 12-bit images."
        )
    return kept if keep else LazyPixels(decoder, count, (channels, first.shape[1], first.shape[2])), fingerprints


def _form(pixels: Pixels) -> str:
    return f"{pixels.shape[1]}×{pixels.shape[2]} {'grey' if len(pixels) == 1 else 'colour'}"
