"""`read_images`: one entry point for every kind of source."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from lightning_wgt.data import hygiene, limits, objections, pixels
from lightning_wgt.data.decoder import Facts, report
from lightning_wgt.data.decoding import Origin, decode_all
from lightning_wgt.data.images import (
    Annotations,
    ImageSet,
    Mask,
    Provenance,
    annotations_of,
    has_patients,
    inferred_settings,
    intensity_range_of,
    is_multilabel,
    patients_of,
    with_provenance,
)
from lightning_wgt.data.options import OLD_READING, ON, ColumnNames, ReadOptions
from lightning_wgt.data.own_patients import patients_in
from lightning_wgt.data.patients import PatientNames, Patients, hashed, require_files
from lightning_wgt.data.problems import Problem, by_cause, refuse
from lightning_wgt.data.readers import arrays
from lightning_wgt.data.readers.catalog import SPLITS, Catalog, FileRecords, Records, numbered
from lightning_wgt.data.readers.folders import BESIDE_THE_SPLITS, would_be_read
from lightning_wgt.data.readers.mask_files import MaskRecords
from lightning_wgt.data.readers.sources import Source, open_source
from lightning_wgt.data.structures import MaskFiles, Structures, witnesses_of
from lightning_wgt.data.volume_sources import mark_volumes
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
    patients: str | Literal[False] | None = None,
    drop_overlaps: bool = False,
    pixel_cache: bool | str | os.PathLike[str] | None = None,
    task: str | None = None,
) -> ImageSet:
    """Read one split of a source as a `Dataset` of images in [0, 1], channels first, with their labels.

    Every image is decoded once here, so a bad file is named now and not in the middle of a run. A `Dataset`'s random
    transform is applied once, under a secret seed.

    Args:
        source: Class folders, which may lie under `train/`, `val/` and `test/`. A CSV of paths and labels, which is
            called a manifest. A `.npz` with `train_images` and `train_labels` as in MedMNIST, or with `x_train` and
            `y_train`. A folder of IDX files. A release or its folder. A `Dataset` of pairs, or of dicts with `image`
            and `label`. Or `"embedded:digits"` for 5,000 MNIST digits.
        split: `"train"`, `"val"` or `"test"`. A source without splits is all `"train"`.
        size: Resize to this side or (height, width). Needed when sizes differ. Volumes take three sides, and by
            default about those that most of them have. Three sides also make each folder of DICOM slices a volume.
        channels: Convert to 1 (grey) or 3 (colour).
        classes: The class names, in label order. By default those of the source, in natural order.
        intensity_range: The stored values that mean black and white. By default an integer file has the range of its
            type or of the depth that it states, and floats have 0 to 1. CT in DICOM has −1024 to 3071 Hounsfield units,
            and other DICOM the range of `BitsStored`. Grey DICOM that would come out flat that way, or is signed and
            not CT, takes its own window, or else its own extremes. A volume takes its own percentiles. For DICOM the
            range is in rescaled units. Give one if the slices of a series must share a scale.
        columns: A manifest's own headers for `path`, `label`, `mask`, `patient`, `site` and `split`. `label` may be a
            list, with one column of 0 and 1 for each class. These headers need no naming: file, file name, image and
            image name for the path; class, category and target for the label; patient id, subject and MRN for the
            patient; hospital and centre for the site; set, subset and partition for the split.
        image_root: The folder below which a manifest's images lie, at any depth. By default the manifest's own. A path
            in the manifest may lack its first folders and its suffix, as long as only one file fits it.
        multilabel: An image may have any number of the classes. Its label is then a float vector over `.classes`.
        uncertain: What -1 means in a class's column: `"negative"`, `"positive"`, or `"drop"` to leave the image out.
        patients: A regular expression that finds the patient in a file's path, in its first group if it has one. By
            default a manifest's column names the patients, or else DICOM's PatientID. `"dicom"` insists on the
            latter, and False makes each image a unit of its own.
        drop_overlaps: Keep one of equal records. From `"val"` and `"test"`, also drop the images and patients that are
            in `"train"`, and from `"val"` those in `"test"`. Use those two for evaluation only.
        pixel_cache: A folder for the private copy of the decoded files, or False for none. By default a split of 64
            files or more is kept in the user's cache folder. Without a cache, up to 1 GiB of pixels stay in memory, and
            more are decoded again in each epoch. The results are the same either way.
        task: `"classification"`, `"multilabel"`, `"regression"` for a number, or `"segmentation"` for a mask. The
            `classes` of a mask are the background and then its structures.

    Pictures may be in any format that Pillow reads, or DICOM. JPEG-LS, lossless JPEG and 12-bit JPEG in DICOM need
    `pip install "pylibjpeg[all]"`. EXIF orientation is applied, inverted DICOM is turned back, and transparency is put
    on black. After resizing, pixels are rounded to 8 bits, or to 16 if their file has more than 8. A manifest may be
    separated by commas, semicolons, tabs or bars, and be in UTF-8, UTF-16, UTF-32 or Windows-1252.

    Larger inputs than these are refused, by their headers:

    - A picture of 80 million pixels, or a volume of 537 million values in 16 channels.
    - A `size` of 4,096 a side, or of 67 million voxels.
    - 10,000 classes, or 255 structures in masks.
    - An array of 32 GiB, which past 256 MiB may unpack to 200 times its stored size.
    - A manifest of 512 MiB, or folders that are 100 deep.
    """
    reader = Reader(source, ReadOptions.among(locals()))
    if not drop_overlaps:
        return reader.read(split)
    earlier = {"test": ["train"], "val": ["train", "test"]}.get(SPLITS.get(str(split).lower(), ""), [])
    others = [reader.read(other) for other in earlier if other in reader.splits]
    return hygiene.without_overlap(reader.read(split), *others)


class Reader:
    """A source whose splits can be read one by one.

    What a `Dataset` draws at random has a secret seed, unless the source is `public` or there is an `insecure_seed`.
    """

    def __init__(
        self,
        source: Source | Catalog,
        options: ReadOptions,
        *,
        inspecting: bool = False,
        public: bool = False,
        insecure_seed: int | None = None,
    ) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the Dataset"
        if options.labelled and is_multilabel(source):
            options = replace(options, multilabel=True)
        elif options.labelled and isinstance(source, ImageSet):
            options = replace(options, task=options.task or (None if source.task.gives_classes else source.task.key))
        if options.purpose in ("training", "pool") and os.environ.get(OLD_READING, "").lower() in ("1", *ON):
            options = replace(options, old_reading=True)
        self._named_patients: Callable[[], Any] = lambda: None
        if isinstance(source, Dataset) and not isinstance(source, ImageSet) and options.purpose == "training":
            if not options.old_reading:
                self._named_patients = partial(patients_in, source, options.patients)
            options = replace(options, patients=options.patients and None)
        self.options = options
        # An `ImageSet` that needs no conversion is used as it is, so it still says which settings were inferred.
        plain = replace(options, drop_overlaps=False, pixel_cache=None, old_reading=False)
        unchanged = isinstance(source, ImageSet) and plain == ReadOptions(task=source.task.key)
        self._ready = source if unchanged and isinstance(source, ImageSet) else None
        self._intensity_range = intensity_range_of(source) or options.intensity_range
        self._inherited_annotations = annotations_of(source)
        keeps_patients = isinstance(source, ImageSet) and options.patients is not False
        self._inherited_patients = patients_of(source) if keeps_patients and isinstance(source, ImageSet) else None
        if not keeps_patients and has_patients(source) and options.patients is None and options.purpose == "training":
            raise UsageError(
                "This Dataset wraps images with patients, which would be lost. Use the images' own .subset()."
            )
        if isinstance(source, str | os.PathLike) and isinstance(options.pixel_cache, str):
            require_apart(Path(options.pixel_cache).expanduser(), self.name, options, "pixel_cache")
        noise = None if public else NoiseSource(insecure_seed)
        self.catalog = Catalog({}, []) if self._ready is not None else open_source(source, options, noise)
        if self._ready is None and (fixed := options.target.fixed_classes(self.catalog.target)):
            self.catalog = replace(self.catalog, classes=fixed, spelt={}, classes_are_given=True)
        limits.check_classes(self.name, len(options.classes or self.catalog.classes))
        self.patients = Patients(self.catalog, options)
        self._has_given_classes = isinstance(source, ImageSet) and "classes" not in inferred_settings(source)
        found = objections.objections_to(source).items()
        self._inherited_objections = {name: words for name, words in found if getattr(options, name, None) is None}
        self._sizing = mark_volumes(self.name, self.catalog, options, self.patients)
        self.options = replace(options, size=self._sizing.size)
        self._masks: dict[str, tuple[MaskRecords, Any, list[Facts]]] = {}
        if not inspecting:
            refuse(self.catalog.faults)
            if self.catalog.skipped:
                notify(f"Skipped under {self.name}: {'; '.join(by_cause(self.catalog.skipped))}.")

    @property
    def splits(self) -> list[str]:
        return ["train"] if self._ready is not None else sorted(self.catalog.splits, key="train".__ne__)

    def read(self, split: str, groups: PatientNames | None = None) -> ImageSet:
        if SPLITS.get(str(split).lower()) not in self.splits:
            if not self.splits:
                raise UsageError(f"{self.name} holds no images. Check that it is the right source.")
            raise UsageError(
                f"{self.name} has no images in a split called {split!r}. It has: {', '.join(self.splits)}."
            )
        if self._ready is not None:
            ready = self._ready.subset(np.arange(len(self._ready)))
            return ready if groups is None else objections.with_patients(ready, hashed(groups, len(ready), None))
        records, options = self.catalog.splits[split := SPLITS[split.lower()]](), self.options
        has_mask_files = options.target.has_masks and records.masks is None
        if not has_mask_files:  # A wrong class shows before the files are decoded.
            classes, labels = self.labels_of(records)
        if options.patients:
            require_files(records, groups)
        # A mistake in either shows before the files are decoded.
        _refuse_among(self.patients.named(records))
        groups = self._named_patients() if groups is None else groups
        given = None if groups is None else hashed(groups, len(records.labels), records)
        self.patients.by_default &= given is None
        pixels, facts = decode_all(records, options, self.origin(split))
        report(facts, f"the {split} images of {self.name}", options)
        masks, in_masks = records.masks, dict[int, list[int]]()
        if has_mask_files:
            structures, in_masks, masks = self._masks_of(split, facts[0].shape[1:])
            classes, labels = (
                structures.classes,
                options.target.encoded(list(in_masks.values()), len(structures.classes)),
            )
        of_structures = witnesses_of(structures, in_masks, records.describe) if in_masks and split == "train" else {}
        named, found, witnesses = self.examine(split, records, dict(enumerate(facts)), of_structures)
        _refuse_among(named)
        if options.patients and len(named) > 1 == len(set(named)) and split == "train":
            notify(f"patients= finds one and the same patient, {named[0]!r}, for all {len(named):,} images.")
        for name in ("patients", "intensity_range", "repeats") if options.purpose == "training" else ():
            if name in found:
                notify(found[name])
        twins, identities = (None, facts) if records.twins is None else decode_all(records.twins, options)
        images = ImageSet(
            pixels,
            labels,
            classes,
            task=options.target,
            inferred=self._inferred(has_inferred_structures=has_mask_files and structures.is_inferred),
            intensity_range=self._intensity_range,
            fingerprints=np.array([image.fingerprint for image in identities], np.uint64),
            patients=hashed(named, len(labels), None) if named else self._inherited_patients,
            sites=np.array(records.sites) if len(records.sites) else None,
            twins=twins,
            repeatable=records.repeatable,
            annotations=self._annotations(records, classes),
            places=records.places,
            masks=masks,
        )
        keys = objections.record_keys(images)
        # Patients that are named later had no say in the size, so nothing bears it out for them.
        if self._sizing.sides_differ:
            witnesses["size", "The size of the volumes, for all that is known,"] = {}
        provenance = Provenance(
            {**self._inherited_objections, **self.catalog.objections, **found},
            {claim: keys[own.get(split, [])] for claim, own in witnesses.items()},
            options.old_reading,
            partial(_as_read_before, self.name, options, split) if isinstance(records, FileRecords) else None,
        )
        images = with_provenance(images, provenance)
        return images if given is None else objections.with_patients(images, given)

    def mask_decoder(self, split: str, sides: Sequence[int] | None) -> tuple[MaskRecords, ReadOptions, Origin]:
        records = self.catalog.splits[split]()
        assert isinstance(records, FileRecords)
        paths = [Path(str(label)) for label in records.labels]
        masks = MaskRecords(paths, records.labels, are_volumes=records.are_volumes, images=records.paths)
        options = ReadOptions(
            tuple(sides) if sides else None, image_root=self.options.image_root, pixel_cache=self.options.pixel_cache
        )
        return masks, options, self.origin(f"{split}-masks")

    def structures_in(self, values: Mapping[str, Sequence[Any]]) -> Structures:
        return Structures.of(values, self.options.classes, self.catalog.structures)

    def _masks_of(self, split: str, sides: Sequence[int]) -> tuple[Structures, dict[int, list[int]], list[Mask]]:
        """The structures are those of the training masks, so that the splits agree."""
        for name in {self.splits[0], split} - self._masks.keys():
            records, options, origin = self.mask_decoder(name, sides)
            self._masks[name] = records, *decode_all(records, options, origin)
        records, _, facts = self._masks[self.splits[0]]
        structures = self.structures_in({records.describe(n): own.values for n, own in enumerate(facts)})
        records, pixels, facts = self._masks[split]
        classes = [structures.classes_in(own.values, records.describe(n)) for n, own in enumerate(facts)]
        files = MaskFiles(records, pixels, classes, [own.fingerprint for own in facts], structures.written)
        return structures, dict(enumerate(classes)), files.masks()

    def examine(
        self, split: str, records: Records, facts: Mapping[int, Facts], more: objections.Witnesses | None = None
    ) -> tuple[Sequence[str | Problem], dict[str, str], objections.Witnesses]:
        """A split's patients, the objections to it, and what its settings rest on. `facts` has its usable images."""
        named, doubt = self.patients.of(split, records, {index: own.patient for index, own in facts.items()})
        known = named if self._inherited_patients is None else self._inherited_patients.tolist()

        def unit(name: str, index: int) -> Hashable:
            if not known:
                return name, index
            return known[index] if name == split else self.patients.of_one(name, index)

        witnesses = self._witnesses(split, facts) | (more or {})
        lone = objections.hanging_on_one_unit(witnesses, split, unit)
        found = {"patients": doubt, **objections.in_words(lone, "patient" if known else "image")}
        found["size"] = found.get("size") or self._sizing.doubt
        if (repeats := self.catalog.repeats) and not self.options.patients:
            found["repeats"] = (
                f"The old reading takes {repeats:,} repeated entries of {self.name} for images of their own, so ε does "
                f"not hold for their files. Start a new run in another folder, without {OLD_READING}."
            )
        if not self.options.old_reading:
            looks = ((records.describe(index), own.is_deep, own.look) for index, own in facts.items() if own.look)
            found["intensity_range"] = pixels.misfit(looks, self.options.intensity_range)
            if stacks := [index for index, own in facts.items() if own.has_more_frames]:
                found["frames"] = (
                    f"{len(stacks):,} files, such as {records.describe(stacks[0])}, have several frames, and all but "
                    "the first would be lost. To read them as volumes, give three sides in size= (--size). Or save the "
                    "frames as files of their own, and name their patients."
                )
        return named, {name: words for name, words in found.items() if words}, witnesses

    def _annotations(self, records: Records, classes: list[str]) -> Annotations | None:
        """The probabilities are dropped if `classes=` has changed what their columns stand for."""
        found = records.annotations or self._inherited_annotations
        return Annotations(found.families) if found and classes != self.catalog.classes else found

    def _inferred(self, *, has_inferred_structures: bool = False) -> list[str]:
        options = self.options
        names_classes = options.labelled and not self.catalog.classes_are_given and options.classes is None
        found = {
            "classes": has_inferred_structures
            or (names_classes and (options.target.gives_classes or not self.catalog.has_files)),
            "size": options.size is None or self._sizing.is_inferred,
            "channels": options.channels is None,
        }
        return [*(name for name, is_inferred in found.items() if is_inferred), *self.catalog.inferred]

    def _witnesses(self, split: str, facts: Mapping[int, Facts]) -> objections.Witnesses:
        inferred, channels = self._inferred(), max((own.stored_channels for own in facts.values()), default=1)
        found = (
            {}
            if "classes" not in inferred or self._has_given_classes
            else objections.witnesses_of_classes(self.catalog)
        )
        if "size" in inferred:
            found["size", "The image size"] = {split: list(facts)}
        if "channels" in inferred:
            alike = [index for index, own in facts.items() if own.stored_channels == channels]
            found["channels", f"That the images are {'colour' if channels > 1 else 'grey'}"] = {split: alike}
        if any(problem.cause == BESIDE_THE_SPLITS for problem in self.catalog.skipped):
            found["layout", "That the folders beside train are skipped"] = {split: list(facts)}
        return found

    def origin(self, split: str) -> Origin:
        return Path(self.name).expanduser(), split

    def labels_of(self, records: Records) -> tuple[list[str], NDArray[Any]]:
        if self.options.target.has_masks:  # Each label lists the classes that its mask holds.
            numbers = [[int(name) for name in label] for label in records.labels]
            return self.catalog.classes, self.options.target.encoded(numbers, len(self.catalog.classes))
        return numbered(records.labels, self.catalog.classes, self.options, self.name)


def _refuse_among(patients: Sequence[str | Problem]) -> None:
    refuse([patient for patient in patients if isinstance(patient, Problem)])


def _as_read_before(source: str, options: ReadOptions, split: str) -> ImageSet:
    images = Reader(source, replace(options, old_reading=True, pixel_cache=False)).read(split)
    return hygiene.without_repeats(images) if options.drop_overlaps else images


def require_classes(images: ImageSet) -> None:
    if len(images.classes) < 2 and images.task.gives_classes:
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
