"""`read_images`: one entry point for every kind of source."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data import hygiene, limits
from lightning_wgt.data.decoder import report
from lightning_wgt.data.decoding import Origin, decode_all
from lightning_wgt.data.images import ImageSet, groups_of, has_groups, intensity_range_of, is_multilabel
from lightning_wgt.data.labels import numbered
from lightning_wgt.data.options import DICOM, ColumnNames, ReadOptions
from lightning_wgt.data.patients import Groups, hashed, patient_of, require_files
from lightning_wgt.data.problems import Problem, by_cause, refuse
from lightning_wgt.data.readers import arrays
from lightning_wgt.data.readers.catalog import SPLITS, Catalog, Records
from lightning_wgt.data.readers.folders import would_be_read
from lightning_wgt.data.readers.sources import Source, open_source
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.privacy.noise import NoiseSource


def read_images(
    source: Source,
    split: str = "train",
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    classes: Sequence[str | int] | None = None,
    intensity_range: Sequence[float] | None = None,
    columns: ColumnNames | None = None,
    image_root: str | os.PathLike[str] | None = None,
    multilabel: bool = False,
    *,
    uncertain: str | None = None,
    patients: str | None = None,
    drop_overlaps: bool = False,
    pixel_cache: bool | str | os.PathLike[str] | None = None,
) -> ImageSet:
    """Read one split of a source as a `Dataset` of (float32 CHW image in [0, 1], label) with `.classes`.

    Every image is decoded once here, so a bad file is named now and not in the middle of a run. A `Dataset`'s random
    transform is applied once, under a secret seed.

    Args:
        source: Class folders, a CSV of paths and labels, a `.npz`, a folder of IDX files, a release, or any
            `Dataset`.
        split: `"train"`, `"val"` or `"test"`. A source without splits is all `"train"`.
        size: Resize to this side or (height, width). Needed when sizes differ.
        channels: Convert to 1 (grey) or 3 (colour).
        classes: The class names, in label order. By default those of the source, in natural order.
        intensity_range: The stored values that mean black and white. By default the full range of the pixel type.
        columns: A manifest's own headers for `path`, `label`, `patient`, `site` and `split`. `label` may be a list,
            with one column of 0 and 1 for each class.
        image_root: The folder below which a manifest's images lie, at any depth. By default the manifest's own.
        multilabel: An image may have any number of the classes. Its label is then a float vector over `.classes`.
        uncertain: What -1 means in a class's column: `"negative"`, `"positive"`, or `"drop"` to leave the image out.
        patients: `"dicom"` takes each file's PatientID. Any other text is a regular expression that finds the patient
            in a file's path, in its first group if it has one.
        drop_overlaps: Keep one of equal records. From `"val"` and `"test"`, also drop the images and patients that are
            in `"train"`, and from `"val"` those in `"test"`. Use those two for evaluation only.
        pixel_cache: A folder for the private copy of the decoded files, or False for none. By default a split of 64
            files or more is kept in the user's cache folder.
    """
    reader = Reader(source, ReadOptions.among(locals()))
    images = reader.read(split)
    if not drop_overlaps:
        return images
    others = {"train": [], "test": ["train"], "val": ["train", "test"]}[SPLITS[split.lower()]]
    return hygiene.without_overlap(images, *(reader.read(other) for other in others if other in reader.splits))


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
        if options.labelled and is_multilabel(source):
            options = replace(options, multilabel=True)
        self.options = options
        # An `ImageSet` that needs no conversion is used as it is, so it still says which settings were inferred.
        plain = replace(options, drop_overlaps=False, pixel_cache=None)
        unchanged = isinstance(source, ImageSet) and plain == ReadOptions(multilabel=source.multilabel)
        self._ready = source if unchanged and isinstance(source, ImageSet) else None
        self._intensity_range = intensity_range_of(source) or options.intensity_range
        self._inherited_groups = groups_of(source) if isinstance(source, ImageSet) else None
        if self._inherited_groups is None and has_groups(source):
            raise UsageError(
                "This Dataset wraps images with patients, which would be lost. Use the images' own .subset()."
            )
        if isinstance(source, str | os.PathLike) and isinstance(options.pixel_cache, str):
            require_apart(Path(options.pixel_cache).expanduser(), self.name, options, "pixel_cache")
        noise = None if public else NoiseSource(insecure_seed)
        self.catalog = Catalog({}, []) if self._ready is not None else open_source(source, options, noise)
        limits.check_classes(self.name, len(options.classes or self.catalog.classes))
        if not inspecting:
            refuse(self.catalog.faults)
            if self.catalog.skipped:
                notify(f"Skipped under {self.name}: {'; '.join(by_cause(self.catalog.skipped))}.")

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
            ready._groups = ready._groups if groups is None else hashed(groups, len(ready), None)
            return ready
        records = self.catalog.splits[split := SPLITS[split.lower()]]()
        classes, labels = self.labels_of(records)
        if (option := self.options.patients) is not None:
            require_files(records, groups)
        if option != DICOM:  # A mistake then shows before the files are decoded.
            groups = self._patients_in(records) if groups is None else groups
        patients = self._inherited_groups if groups is None else hashed(groups, len(labels), records)
        pixels, facts = decode_all(records, self.options, self.origin(split))
        if option == DICOM:
            patients = hashed(self._patients_in(records, [image.patient for image in facts]) or (), len(labels), None)
        report(facts, f"the {split} images of {self.name}", self.options, grouped=patients is not None)
        twins, identities = (None, facts) if records.twins is None else decode_all(records.twins, self.options)
        names_classes = self.options.labelled and not self.catalog.classes_are_given
        settings = ("classes", "size", "channels") if names_classes else ("size", "channels")
        inferred = [name for name in settings if getattr(self.options, name) is None]
        return ImageSet(
            pixels,
            labels,
            classes,
            inferred=inferred,
            intensity_range=self._intensity_range,
            fingerprints=np.array([image.fingerprint for image in identities], np.uint64),
            groups=patients,
            sites=np.array(records.sites) if len(records.sites) else None,
            twins=twins,
            repeatable=records.repeatable,
        )

    def origin(self, split: str) -> Origin:
        return Path(self.name).expanduser(), split

    def labels_of(self, records: Records) -> tuple[list[str], NDArray[Any]]:
        return numbered(records.labels, self.catalog.classes, self.options, self.name)

    def patients_of(self, records: Records, patient_ids: Sequence[str] = ()) -> Sequence[str | Problem]:
        """Empty if the source and the options name none. `patient_ids` are those in the files' DICOM headers."""
        if (option := self.options.patients) is None:
            return records.groups
        files = require_files(records, None).paths
        pairs = zip(files, patient_ids or [""] * len(files), strict=True)
        return [patient_of(file, option, self.catalog.root, own) for file, own in pairs]

    def _patients_in(self, records: Records, patient_ids: Sequence[str] = ()) -> Sequence[Any] | None:
        patients = self.patients_of(records, patient_ids)
        refuse([patient for patient in patients if isinstance(patient, Problem)])
        if self.options.patients and len(patients) > 1 == len(set(patients)):
            notify(f"patients= finds one and the same patient, {patients[0]!r}, for all {len(patients):,} images.")
        return patients or None


def require_classes(images: ImageSet) -> None:
    if len(images.classes) < 2:
        found = f"only the class {images.classes[0]!r}" if images.classes else "no class"
        raise UsageError(
            f"The data has {found}, and a classifier needs at least two. "
            "Point at the folder that holds one folder for each class, or list them all in classes= (--classes)."
        )


def require_apart(out: Path, source: str, options: ReadOptions, option: str = "--out") -> None:
    """Refuse an output folder that a later run would read as a part of the source."""
    root = Path(source).expanduser()
    with suppress(OSError):  # Reading the source says what is wrong with it.
        if source and not arrays.idx_files(root) and would_be_read(root, out, labelled=options.labelled):
            raise UsageError(
                f"{out} lies among the images of {source}, so the next run would read it as data. "
                f"Choose a folder for {option} outside that one."
            )
