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

from lightning_wgt._progress import progress
from lightning_wgt.data.arrays import label_names
from lightning_wgt.data.catalog import Catalog, Records, in_natural_order, opened
from lightning_wgt.data.image_files import decode_picture
from lightning_wgt.data.stored import Stored, channels_first
from lightning_wgt.errors import UsageError


@dataclass
class DatasetRecords(Records):
    """Each record is read once, so a random transform cannot make one record look like several."""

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


def catalog_of_dataset(dataset: Any, *, labelled: bool) -> Catalog:
    count = None if isinstance(dataset, IterableDataset) else len(dataset)
    records: Iterable[Any] = dataset if count is None else (dataset[index] for index in range(count))
    images: list[NDArray[Any]] = []
    labels: list[str] = []
    for record in progress(records, "Reading images", count):
        image, label = image_and_label(record) if labelled else (_image_of(record), 0)
        try:
            images.append(_stored_values(image))
        except UsageError as error:
            raise UsageError(f"Cannot use record {len(images)} of the Dataset: {error}.") from error
        labels.extend(label_names(np.asarray(label).reshape(1, -1), "the Dataset"))
    if not images:
        raise UsageError("The Dataset has no images. Give it at least one for each class.")
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = _names_by_label(getattr(dataset, "classes", None))
    if names.keys() >= set(labels) and len(set(names.values())) == len(names):
        records_by_name = DatasetRecords(images, [names[label] for label in labels])
        return Catalog({"train": opened(records_by_name)}, list(names.values()))
    return Catalog({"train": opened(DatasetRecords(images, labels))}, in_natural_order(labels))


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
