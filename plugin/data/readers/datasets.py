"""Any torch `Dataset` of (image, label) pairs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from lightning_wgt.console import progress
from lightning_wgt.data.images import unrounded
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pixels import Stored, channels_first
from lightning_wgt.data.readers.arrays import labels_in, named
from lightning_wgt.data.readers.catalog import Catalog, Records, opened
from lightning_wgt.data.readers.image_files import decode_picture
from lightning_wgt.data.readers.random_datasets import UNREPEATABLE, Read, Record, read_secretly
from lightning_wgt.data.records import image_and_label
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.tasks.names import Label, in_natural_order

_UNLIKE_PARTS = (
    "The parts of this Dataset have different classes, and one of them does not name its own. Give it .classes."
)


@dataclass
class DatasetRecords(Records):
    """One version of each record is kept, so a random transform cannot make one record look like several."""

    images: list[NDArray[Any]]
    labels: Sequence[Label]

    def load(self, index: int) -> Stored:
        return Stored(self.images[index])

    def describe(self, index: int) -> str:
        return f"record {index} of the Dataset"


def _image_of(record: Any) -> Any:
    if isinstance(record, Mapping):
        return image_and_label({**record, "label": 0})[0]
    return record[0] if isinstance(record, tuple | list) else record


def catalog_of_dataset(dataset: Any, options: ReadOptions, key: int | None) -> Catalog:
    """`key` seeds whatever the Dataset draws at random. A public one has no key, and draws as it always does."""
    count = None if isinstance(dataset, IterableDataset) else len(dataset)

    def read_one(index: int) -> Record:
        return _converted(dataset[index], index, options)

    def read_all() -> list[Record]:
        records: Iterable[Any] = dataset if count is None else (dataset[index] for index in range(count))
        return [_converted(record, n, options) for n, record in enumerate(progress(records, "Reading images", count))]

    with unrounded():
        by_index = None if count is None else read_one
        read = Read(read_all()) if key is None else read_secretly(dataset, read_all, by_index, key)
    if not read.records:
        raise UsageError("The Dataset has no images. Give it at least one for each class.")
    if not read.repeatable:
        notify(
            f"{UNREPEATABLE} Hold-outs will differ from run to run, and a cache cannot be used again. If the Dataset "
            "draws from a generator that it does not hold as an attribute, and its seed is known, any ε is false."
        )
    numbers, widths = [label for _, (label, _) in read.records], {columns for _, (_, columns) in read.records}
    labels, classes = _by_column(dataset, numbers, widths) if any(widths) else _classes(dataset, numbers, options)
    records = DatasetRecords([image for image, _ in read.records], labels)
    records.twins = None if read.twins is None else DatasetRecords([image for image, _ in read.twins], labels)
    records.repeatable = read.repeatable
    return Catalog({"train": opened(records)}, classes, spelt={} if any(widths) else {"train": labels})


def _converted(record: Any, index: int, options: ReadOptions) -> Record:
    image, label = image_and_label(record) if options.labelled else (_image_of(record), 0)
    try:
        values = _stored_values(image)
    except UsageError as error:
        raise UsageError(f"Cannot use record {index} of the Dataset: {error}.") from error
    (parsed,), columns = labels_in(np.asarray(label).reshape(1, -1), "the Dataset", options.target)
    return values, (parsed, columns)


def _classes(dataset: Any, numbers: list[Any], options: ReadOptions) -> tuple[Sequence[Label], list[str]]:
    """The labels by name where the data set names them, and its classes."""
    if options.labelled and (names := _names_of_unlike_parts(dataset)):
        if not all(number in own for number, own in zip(numbers, names, strict=True)):
            raise UsageError(_UNLIKE_PARTS)
        classes = in_natural_order(name for own in {id(own): own for own in names}.values() for name in own.values())
        return [own[number] for number, own in zip(numbers, names, strict=True)], classes
    own = names_by_number(dataset)
    if own.keys() >= set(numbers) and len(set(own.values())) == len(own):
        return [own[number] for number in numbers], list(own.values())
    return numbers, in_natural_order(numbers)


def _by_column(dataset: Any, numbers: list[Label], widths: set[int]) -> tuple[Sequence[Label], list[str]]:
    """The same for labels that are vectors, which have these `widths`."""
    if len(widths) > 1 or _names_of_unlike_parts(dataset):
        raise UsageError("The Dataset's label vectors do not all stand for the same classes. Give all parts the same.")
    own, (width,) = list(dict.fromkeys(names_by_number(dataset).values())), widths
    classes = own if len(own) == width else list(map(str, range(width)))
    return named(numbers, classes), classes


def names_by_number(dataset: Any) -> dict[str, str]:
    return (
        names_by_number(dataset.dataset)
        if isinstance(dataset, Subset)
        else _names_by_label(getattr(dataset, "classes", None))
    )


def _names_of_unlike_parts(dataset: Any) -> list[dict[str, str]]:
    """For each record, the names that its own part gives to labels. Empty unless the parts of `a + b` disagree.

    Parts that agree keep their numbers as names, by which stored caches know them.
    """

    def of_each_record(part: Any) -> list[dict[str, str]]:
        if isinstance(part, Subset):
            return list(map(of_each_record(part.dataset).__getitem__, part.indices))
        if isinstance(part, ConcatDataset) and not hasattr(part, "classes"):
            return [names for own in part.datasets for names in of_each_record(own)]
        return [names_by_number(part)] * len(part)

    names = of_each_record(dataset) if isinstance(dataset, Subset | ConcatDataset) else []
    # A part without names, or with its own numbers for names, says nothing about what its labels mean.
    telling = [own for own in {id(own): own for own in names}.values() if any(k != v for k, v in own.items())]
    return names if any(own != telling[0] for own in telling) else []


def _names_by_label(classes: Any) -> dict[str, str]:
    """A data set's `classes` may be a list of names, a mapping in either direction, or something else."""
    if isinstance(classes, Mapping):
        for pairs in (list(classes.items()), [(number, name) for name, number in classes.items()]):
            if all(isinstance(number, Integral) for number, _ in pairs):
                return {str(number): str(name) for number, name in sorted(pairs)}
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str | Mapping | set | frozenset)
    return {str(number): str(name) for number, name in enumerate(classes)} if is_list else {}


def _stored_values(image: Any) -> NDArray[Any]:
    if isinstance(image, Image.Image):
        return decode_picture(image).values
    if isinstance(image, torch.Tensor):
        values = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
        return channels_first(values, prefer_last=False).copy()
    return channels_first(np.array(image), prefer_last=True)
