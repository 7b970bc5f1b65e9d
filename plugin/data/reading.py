"""`read_images`: one entry point for every kind of source."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from lightning_wgt.data import limits
from lightning_wgt.data.decoding import decode_all
from lightning_wgt.data.images import ImageSet, fingerprint, groups_of, has_groups, intensity_range_of
from lightning_wgt.data.options import EMBEDDED_DIGITS, ReadOptions
from lightning_wgt.data.readers import arrays
from lightning_wgt.data.readers.catalog import (
    SPLITS,
    UNLABELLED,
    Catalog,
    FileRecords,
    Records,
    class_name,
    spelling_key,
)
from lightning_wgt.data.readers.datasets import catalog_of_dataset
from lightning_wgt.data.readers.folders import catalog_of_folders, would_be_read
from lightning_wgt.data.readers.manifest import catalog_of_manifest
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.privacy.noise import NoiseSource

Source = str | os.PathLike[str] | Dataset[Any]
Groups = Sequence[Any] | Callable[[Path], Any]
"""Each image's patient, in the order of `read_images`, or a function from an image's path to its patient."""

_SKIPPED_IN_A_NOTICE = 20


def read_images(
    source: Source,
    split: str = "train",
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    classes: Sequence[str | int] | None = None,
    intensity_range: Sequence[float] | None = None,
) -> ImageSet:
    """Read one split of a source as a `Dataset` of (float32 CHW image in [0, 1], label) with `.classes`.

    Every image is decoded once here, so a bad file is named now and not in the middle of a run. A `Dataset`'s random
    transform is applied once, under a secret seed.

    Args:
        source: Class folders, a CSV of paths and labels, a `.npz`, a folder of IDX files, or any `Dataset`.
        split: `"train"`, `"val"` or `"test"`. A source without splits is all `"train"`.
        size: Resize to this side or (height, width). Needed when sizes differ.
        channels: Convert to 1 (grey) or 3 (colour).
        classes: The class names, in label order. By default those of the source, in natural order.
        intensity_range: The stored values that mean black and white. By default the full range of the pixel type.
    """
    return Reader(source, ReadOptions.among(locals())).read(split)


class Reader:
    """A source whose splits can be read one by one.

    What a `Dataset` draws at random has a secret seed, unless the source is `public` or there is an `insecure_seed`.
    """

    def __init__(
        self,
        source: Source,
        options: ReadOptions,
        *,
        inspecting: bool = False,
        public: bool = False,
        insecure_seed: int | None = None,
    ) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the Dataset"
        self.options = options
        # An `ImageSet` that needs no conversion is used as it is, so it still says which settings were inferred.
        unchanged = isinstance(source, ImageSet) and options == ReadOptions()
        self._ready = source if unchanged and isinstance(source, ImageSet) else None
        self._intensity_range = intensity_range_of(source) or options.intensity_range
        self._inherited_groups = groups_of(source) if isinstance(source, ImageSet) else None
        if self._inherited_groups is None and has_groups(source):
            raise UsageError(
                "This Dataset wraps images with patients, which would be lost. Use the images' own .subset()."
            )
        noise = None if public else NoiseSource(insecure_seed)
        self.catalog = Catalog({}, []) if self._ready is not None else _open(source, options.labelled, noise)
        limits.check_classes(self.name, len(options.classes or self.catalog.classes))
        if (missing := self.catalog.missing) and not inspecting:
            more = f" `lightning-wgt inspect` lists all {len(missing)} such lines." if len(missing) > 1 else ""
            raise UsageError(missing[0] + more)
        if (skipped := self.catalog.skipped) and not inspecting:
            listing = ", ".join(f"{path} ({reason})" for path, reason in skipped[:_SKIPPED_IN_A_NOTICE])
            more = f" `lightning-wgt inspect` lists all {len(skipped)}." if len(skipped) > _SKIPPED_IN_A_NOTICE else ""
            notify(f"Skipped under {self.name}: {listing}.{more}")

    @property
    def splits(self) -> list[str]:
        return ["train"] if self._ready is not None else list(self.catalog.splits)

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
        records = self.catalog.splits[SPLITS[split.lower()]]()
        classes, labels = self.labels_of(records)
        if groups is None and len(records.groups):
            groups = records.groups
        patients = self._inherited_groups if groups is None else _patients(groups, len(labels), records)
        pixels, seen = decode_all(records, self.options)
        seen.report(f"the {split} images of {self.name}", self.options, grouped=patients is not None)
        twins, identities = (None, seen) if records.twins is None else decode_all(records.twins, self.options)
        settings = ("classes", "size", "channels") if self.options.labelled else ("size", "channels")
        inferred = [name for name in settings if getattr(self.options, name) is None]
        return ImageSet(
            pixels,
            labels,
            classes,
            inferred=inferred,
            intensity_range=self._intensity_range,
            fingerprints=np.array(identities.fingerprints, np.uint64),
            groups=patients,
            sites=np.array(records.sites) if len(records.sites) else None,
            twins=twins,
            repeatable=records.repeatable,
        )

    def labels_of(self, records: Records) -> tuple[list[str], list[int]]:
        if not self.options.labelled:
            return [UNLABELLED], [0] * len(records.labels)
        classes = list(self.options.classes or self.catalog.classes)
        numbers = {class_name(name): number for number, name in enumerate(classes)}
        if not any(name.isdecimal() for name in numbers):
            # Numbered labels, as arrays have, index the given names.
            numbers |= {str(number): number for number in range(len(classes))}
        in_any_spelling = {spelling_key(name): number for name, number in numbers.items()}
        found = {
            label: numbers.get(class_name(label), in_any_spelling.get(spelling_key(label), -1))
            for label in set(records.labels)
        }
        if unknown := sorted(label for label, number in found.items() if number < 0):
            raise UsageError(f"{self.name} has the class {unknown[0]!r}, which is not in classes={classes}. Add it.")
        return classes, [found[label] for label in records.labels]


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


def require_apart(out: Path, source: str, options: ReadOptions) -> None:
    """Refuse an output folder that a later run would read as a part of the source."""
    root = Path(source).expanduser()
    with suppress(OSError):  # Reading the source says what is wrong with it.
        if source and not arrays.idx_files(root) and would_be_read(root, out, labelled=options.labelled):
            raise UsageError(
                f"{out} lies among the images of {source}, so the next run would read it as data. "
                "Choose an --out outside that folder."
            )


def _open(source: Source, labelled: bool, noise: NoiseSource | None) -> Catalog:
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Dataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
            return catalog_of_dataset(source, labelled=labelled, key=None if noise is None else noise.key())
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
            return catalog_of_manifest(path, labelled=labelled)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    raise UsageError(
        f"{path} is not a data source. Give a folder of class folders or IDX files, a .npz, or a table saved as .csv."
    )
