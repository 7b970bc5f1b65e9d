"""Any torch `Dataset` of (image, label) pairs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from lightning_wgt.common.progress import progress
from lightning_wgt.data.ordering import in_natural_order
from lightning_wgt.data.readers.arrays import label_names
from lightning_wgt.data.readers.catalog import Catalog, Records, opened
from lightning_wgt.data.readers.draws import UNREPEATABLE, Read, Record, read_secretly
from lightning_wgt.data.readers.image_files import decode_picture
from lightning_wgt.data.readers.stored import Stored, channels_first
from lightning_wgt.errors import UsageError, notify


@dataclass
class DatasetRecords(Records):
    """One version of each record is kept, so a random transform cannot make one record look like several."""

    images: list[NDArray[Any]]
    labels: list[str]

    def load(self, index: int) -> Stored:
        return Stored(self.images[index])

    def describe(self, index: int) -> str:
        return f"record {index} of the Dataset"


def image_and_label(record: Any) -> tuple[Any, Any]:
    if isinstance(record, Mapping):
        images = [record[key] for key in ("image", "img", "pixel_values", "x") if key in record]
        labels = [record[key] for key in ("label", "labels", "target", "y") if key in record]
        if images and labels:
            return images[0], labels[0]
    elif isinstance(record, tuple | list) and len(record) >= 2:
        return record[0], record[1]
    raise UsageError("Each record of the Dataset must be (image, label), or a dict with the keys image and label.")


def _image_of(record: Any) -> Any:
    if isinstance(record, Mapping):
        return image_and_label({**record, "label": 0})[0]
    return record[0] if isinstance(record, tuple | list) else record


def catalog_of_dataset(dataset: Any, *, labelled: bool, key: int | None) -> Catalog:
    """`key` seeds whatever the Dataset draws at random. A public one has no key, and draws as it always does."""
    count = None if isinstance(dataset, IterableDataset) else len(dataset)

    def read_one(index: int) -> Record:
        return _converted(dataset[index], index, labelled)

    def read_all() -> list[Record]:
        records: Iterable[Any] = dataset if count is None else (dataset[index] for index in range(count))
        return [_converted(record, n, labelled) for n, record in enumerate(progress(records, "Reading images", count))]

    read = (
        Read(read_all()) if key is None else read_secretly(dataset, read_all, None if count is None else read_one, key)
    )
    if not read.records:
        raise UsageError("The Dataset has no images. Give it at least one for each class.")
    if not read.repeatable:
        notify(
            f"{UNREPEATABLE} Hold-outs will differ from run to run, and a cache cannot be used again. If the Dataset "
            "draws from a generator that it does not hold as an attribute, and its seed is known, any ε is false."
        )
    labels = [label for _, label in read.records]
    names = _names_by_label(getattr(_unwrapped(dataset), "classes", None))
    is_named = names.keys() >= set(labels) and len(set(names.values())) == len(names)
    labels = [names[label] for label in labels] if is_named else labels
    records = DatasetRecords([image for image, _ in read.records], labels)
    records.twins = None if read.twins is None else DatasetRecords([image for image, _ in read.twins], labels)
    records.repeatable = read.repeatable
    return Catalog({"train": opened(records)}, list(names.values()) if is_named else in_natural_order(labels))


def _converted(record: Any, index: int, labelled: bool) -> Record:
    image, label = image_and_label(record) if labelled else (_image_of(record), 0)
    try:
        values = _stored_values(image)
    except UsageError as error:
        raise UsageError(f"Cannot use record {index} of the Dataset: {error}.") from error
    return values, label_names(np.asarray(label).reshape(1, -1), "the Dataset")[0]


def _unwrapped(dataset: Any) -> Any:
    return _unwrapped(dataset.dataset) if isinstance(dataset, Subset) else dataset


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
