"""A user's own data module or data set: its images as a source, and any images in the form of its records."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from lightning_wgt.data import limits
from lightning_wgt.data.images import ImageSet, sites_of, wrapped_by
from lightning_wgt.data.loaders import LISTED_TWICE, for_each_record, lists_a_record_twice
from lightning_wgt.data.objections import objections_to
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.patients import hashed
from lightning_wgt.data.readers.arrays import labels_in, named
from lightning_wgt.data.readers.catalog import Catalog, opened
from lightning_wgt.data.readers.datasets import names_by_number
from lightning_wgt.data.readers.own_records import OwnLoader, OwnMasks, OwnRecords
from lightning_wgt.data.records import RecordForm, Scale, blank, first_of, image_and_label, values_of
from lightning_wgt.data.splits import Splits
from lightning_wgt.data.transforms import normalisation_in, transform_of
from lightning_wgt.data.value_ranges import Extremes
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.secret_seeds import generators_in, secretly_seeded
from lightning_wgt.tasks import CLASSIFICATION, REGRESSION, SEGMENTATION, Task
from lightning_wgt.tasks.base import ArrayLabels
from lightning_wgt.tasks.names import names_in
from lightning_wgt.tasks.segmentation import BACKGROUND

_LONE_SHAPE = (
    "A single image or patient has another size or other channels than all the rest, and the model's input would give "
    "it away. Bring every record to one size and colour within the Dataset, or remove that one."
)


def is_ready_for_a_module(source: Any) -> bool:
    """Whether it is a user's `Dataset` of float tensors with their channels first, and of numbers as labels."""
    if not isinstance(source, Dataset) or isinstance(source, IterableDataset) or _wraps_images(source):
        return False
    with secretly_seeded(0, generators_in(source)):
        image, label = image_and_label(first_of(source[0])) if len(source) else (None, None)  # type: ignore[arg-type]
    is_image = (
        torch.is_tensor(image)
        and image.is_floating_point()
        and (image.ndim == 4 or (image.ndim == 3 and len(image) in (1, 3)))
    )
    return is_image and not isinstance(label, str | bytes)


def _wraps_images(dataset: Any) -> bool:
    return isinstance(dataset, ImageSet) or any(map(_wraps_images, wrapped_by(dataset)))


class OwnData:
    """`loaders` has one for each split. `module` is the data module that they came from, if there is one."""

    def __init__(
        self,
        loaders: Mapping[str, Any],
        options: ReadOptions,
        groups: Any = None,
        module: Any = None,
        *,
        reads_every_split: bool = True,
    ) -> None:
        self._reads_every_split = reads_every_split
        self.module, self._options, self._groups = module, options, groups
        self.loaded = {split: OwnLoader(loader, split, options.patients) for split, loader in loaders.items()}
        self.train = next(iter(self.loaded.values()))
        self.evaluated = self.loaded.get("test") or self.loaded.get("val") or self.train
        self.records = ConcatDataset[Any]([own.dataset for own in self.loaded.values()])
        """An `ImageSet` that was read from here knows each of its records' place among these."""

    # The form of the records

    @cached_property
    def form(self) -> RecordForm:
        return RecordForm(self.train.example, self._scale[0], self._shape)

    @property
    def _shape(self) -> tuple[int, ...] | None:
        shapes = {look.shape for look in self.train.looks}
        return shapes.pop() if len(shapes) == 1 and self.module is not None else None

    @property
    def is_scale_exact(self) -> bool:
        """Whether a black and a white pixel of a file are known to become just these values."""
        return self._scale[1]

    @property
    def has_a_given_range(self) -> bool:
        return self._options.intensity_range is not None

    @property
    def is_scale_inferred(self) -> bool:
        return self._scale[2]

    @cached_property
    def _scale(self) -> tuple[Scale, bool, bool]:
        image = image_and_label(self.train.example)[0]
        if given := self._options.intensity_range:
            return Scale(given[:1], given[1:]), True, False
        is_picture = isinstance(image, Image.Image) and image.mode[0] not in "IF"
        if is_picture or getattr(image, "dtype", None) in (torch.uint8, np.uint8):
            return Scale((0.0,), (255.0,)), True, False
        declared = normalisation_in(transform_of(self.train.dataset))
        if len(declared.black) <= len(values_of(image)) and self.extremes.lie_within(declared):
            return declared, True, False
        return *self.extremes.scale(), True

    @cached_property
    def extremes(self) -> Extremes:
        looks, patients = self.train.looks, self._patients(self.train)
        lowest, highest = (np.array([np.resize(look[end], self.channels) for look in looks]) for end in (1, 2))
        return Extremes(lowest, highest, np.arange(len(looks)) if patients is None else patients)

    @property
    def channels(self) -> int:
        return max(look.shape[0] for look in self.train.looks)

    @cached_property
    def size(self) -> tuple[int, ...]:
        """Where the records' sizes differ, it is the one that the user gives, or that their collation brings."""
        sizes = {look.shape[1:] for look in self.train.looks}
        if not self._options.size and len(sizes) > 1 and len(next(iter(sizes))) == 3:
            raise UsageError("The training volumes differ in size. Crop or resize them in the data set.")
        if not self._options.size and len(sizes) > 1:
            batches = (self.batch_of([self.black_record(sides)]) for sides in ((40, 56), (56, 40)))
            sizes = {tuple(image_and_label(batch)[0].shape[2:]) for batch in batches}
            if len(sizes) > 1:
                raise UsageError("The training images differ in size. Give the size to read them in as size= (--size).")
        return self._options.size or sizes.pop()

    @cached_property
    def shape_objection(self) -> str:
        """The records' size and channels count as public, so removing a unit must not change what is found of them."""
        patients, units = self._patients(self.train), dict[tuple[int, ...], set[Any]]()
        for index, look in enumerate(self.train.looks):
            units.setdefault(look.shape, set()).add(index if patients is None else patients[index])

        def found_without(unit: Any) -> Any:
            shapes = [shape for shape, own in units.items() if own != {unit}]
            has_one_size = self._options.size or len({shape[1:] for shape in shapes}) == 1
            return max((shape[0] for shape in shapes), default=0), has_one_size, self.module and len(shapes) == 1

        lone, found = {next(iter(own)) for own in units.values() if len(own) == 1}, found_without(None)
        return _LONE_SHAPE * any(found_without(unit) != found for unit in lone)

    def made_up(self, image: torch.Tensor, form: RecordForm | None = None) -> Any:
        """A record around an image in [0, 1]."""
        label = blank(like := image_and_label(self.train.example)[1], 0)
        if self.task.has_masks:
            label = torch.zeros(*np.shape(like)[: 1 - image.ndim], *image.shape[1:], dtype=torch.int64)
        return (form or self.form).record(image, label)

    def black_record(self, sides: tuple[int, ...] = ()) -> Any:
        """All its pixels are 0."""
        return self.made_up(
            torch.zeros(self.channels, *sides or self.size), RecordForm(self.train.example, Scale(), self._shape)
        )

    def batch_of(self, records: list[Any]) -> Any:
        """As the module is given them outside training, but before the batch hooks."""
        return self.evaluated.options["collate_fn"](records)

    # Classes and patients

    @cached_property
    def _numbers(self) -> dict[str, ArrayLabels]:
        found = {}
        for split, own in list(self.loaded.items())[: None if self._reads_every_split else 1]:
            if self.task.has_masks:
                found[split] = _classes_in_masks(own)
                continue
            if len({len(look.label) for look in own.looks}) > 1:
                raise UsageError(f"The labels of {own.name} differ in length. Give each record one class.")
            found[split] = labels_in(np.array([look.label for look in own.looks]), own.name, self._options.target)
            if self.task.gives_classes and not all(
                name.isdecimal() for label in found[split][0] for name in names_in(label)
            ):
                raise UsageError(
                    f"The labels of {own.name} must be the numbers of the module's outputs. For other numbers, set "
                    "task='regression' (--task regression)."
                )
        return found

    @cached_property
    def classes(self) -> list[str]:
        """In the order of their numbers, which is that of the module's outputs."""
        if fixed := self.task.fixed_classes(""):
            return list(self._options.classes or fixed)
        labels, columns = zip(*self._numbers.values(), strict=True)
        count = max(columns) or max(int(name) for own in labels for label in set(own) for name in names_in(label)) + 1
        given = self._options.classes
        if self.task.has_masks:
            structures = [name for place, name in enumerate(given or ()) if place or name.lower() != BACKGROUND]
            given = (BACKGROUND, *(structures or map(str, range(1, max(count, 2)))))
        if given and len(given) < count:
            raise UsageError(f"The labels run up to {count - 1}, and classes= names only {len(given)}. Name them all.")
        listed = (getattr(self.module, name, None) for name in ("classes", "class_names"))
        for names in (given, *listed, _names_in(self.train.dataset)):
            if isinstance(names, list | tuple) and len(set(map(str, names))) == len(names) >= count:
                return list(map(str, names))
        return list(map(str, range(count)))

    @property
    def has_class_names(self) -> bool:
        return self.classes != list(map(str, range(len(self.classes)))) or not self.task.gives_classes

    @property
    def skips_a_label(self) -> bool:
        """Whether some number below the highest label is no record's."""
        labels = {str(look.label[0]).removesuffix(".0") for look in self.train.looks}
        is_numbered = self.task == CLASSIFICATION and not self._options.classes and all(map(str.isdecimal, labels))
        return is_numbered and max(map(int, labels)) >= len(labels)

    @property
    def task(self) -> Task:
        has_masks = self._options.task is None and self.train.looks[0].mask_key
        return SEGMENTATION if has_masks else self._options.target

    @property
    def has_patients(self) -> bool:
        return self._patients(self.train) is not None

    def classes_of_one_unit(self) -> list[str]:
        """Those whose names were read off the data, and would give away the single unit that has them."""
        if self.task == REGRESSION:
            return []
        patients, units = self._patients(self.train), dict[str, set[Any]]()
        for index, label in enumerate(named(next(iter(self._numbers.values()))[0], self.classes)):
            for name in names_in(label):
                units.setdefault(name, set()).add(index if patients is None else patients[index])
        return [] if self._options.classes else [name for name, own in units.items() if len(own) < 2]

    def _patients(self, loaded: OwnLoader) -> NDArray[np.uint64] | None:
        if self._groups is not None and loaded is self.train:
            return hashed(self._groups, len(loaded.dataset), None)[loaded.indices]
        return None if (names := loaded.patients) is None else hashed(names.tolist(), len(names), None)

    # As a source

    def splits(
        self, val_fraction: float, test_fraction: float, seed: int | None = None, *, strict: bool = False
    ) -> Splits:
        if len({look.shape[1:] for look in self.train.looks}) > 1 and not self._options.size:
            self._options = replace(self._options, size=self.size)
        options = replace(self._options, intensity_range=None, patients=None, task=self.task.key)
        if len(self.size) == 3:  # Or each volume would be scaled once more, by its own values.
            options = replace(options, intensity_range=(0, 255))
        return Splits.read(self._catalog(NoiseSource(seed)), options, val_fraction, test_fraction, strict=strict)

    def _catalog(self, noise: NoiseSource) -> Catalog:
        labels = {
            split: named(numbers, self.classes) if self.task.gives_classes else numbers
            for split, (numbers, _) in self._numbers.items()
        }
        splits: dict[str, Callable[[], Any]] = {}
        for (split, own), start in zip(self.loaded.items(), [0, *self.records.cumulative_sizes], strict=False):
            sides = None if own is self.train else (self.channels, *self.size)
            records = OwnRecords(own, labels[split], self.form, sides).under(noise.key())
            patients, sites = self._patients(own), for_each_record(own.dataset, _sites_in)
            records.patients = () if patients is None else list(map(str, patients.tolist()))
            records.sites = () if sites is None else sites[own.indices].tolist()
            records.masks = OwnMasks(records, self.size).masks() if self.task.has_masks else None
            records.places = start + own.indices
            splits["test" if own is self.evaluated and own is not self.train else split] = opened(records)
        if "val" in self.loaded and "test" not in self.loaded:
            notify("The data module has no test loader, so its validation images are the test images.")
        objections = objections_to(self.train.dataset) | {"intensity_range": self.extremes.objection}
        objections["shape"] = self.shape_objection
        objections["repeats"] = LISTED_TWICE * lists_a_record_twice(self.train.dataset, self.train.indices)
        return Catalog(
            splits,
            self.classes,
            spelt={} if self.task == REGRESSION else {"train": named(self._numbers["train"].labels, self.classes)},
            objections={name: words for name, words in objections.items() if words},
            inferred=["intensity_range"] * self.is_scale_inferred,
        )

    def chances(self, images: ImageSet, places: NDArray[np.int64] | None) -> NDArray[np.float64] | None:
        """If the user's loader weighs its records, a weight for each of these. Synthetic classes get equal shares."""
        if self.train.weights is None or (places is None and not images.task.one_class_each):
            return None
        sizes = Counter(images.labels.tolist()) if places is None else None
        return self.train.weights[places] if sizes is None else np.array([1 / sizes[n] for n in images.labels.tolist()])


def _classes_in_masks(loaded: OwnLoader) -> ArrayLabels:
    numbers = {number for look in loaded.looks for number in look.label}
    if not all(look.mask_key for look in loaded.looks) or min(numbers) < 0 or max(numbers) >= limits.STRUCTURES:
        raise UsageError(
            f"Each record of {loaded.name} needs a mask of its image's size, in which the background is 0 and the "
            "structures are 1, 2 and so on."
        )
    return ArrayLabels([tuple(map(str, look.label)) for look in loaded.looks])


def _names_in(dataset: Any) -> list[str] | None:
    found = list(names_by_number(dataset).values())
    return found or next(filter(None, map(_names_in, wrapped_by(dataset))), None)


def _sites_in(dataset: Any) -> Any:
    return sites_of(dataset) if isinstance(dataset, ImageSet) else None
