"""A release as a source, as it was saved or exported."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_wgt.data import release_files as stored
from lightning_wgt.data.images import Annotations, masks_of, with_masks
from lightning_wgt.data.options import Columns, ReadOptions
from lightning_wgt.data.readers.arrays import catalog_of_arrays, catalog_of_npz
from lightning_wgt.data.readers.catalog import Catalog, Records
from lightning_wgt.data.readers.folders import catalog_of_folders
from lightning_wgt.data.readers.manifest import catalog_of_manifest
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.names import class_name, tidied

_EXPORTED = (stored.EXPORTED_ARRAYS, stored.EXPORTED_LABELS, stored.FIRST_EXPORTED_FOLDER)
_SPLITS = ("train", "val")


def catalog_of_release(path: Path, options: ReadOptions) -> Catalog | None:
    """None if `path` is no release, no export, and not the images of an export."""
    if (path / stored.MANIFEST).is_file():
        return _of_a_saved_one(path, options)
    folder = path.parent if path.name in (*_EXPORTED, *_SPLITS) else path
    if options.columns or not _is_export(folder):
        return None
    with stored.damage_explained(str(folder)):
        listed = json.loads((folder / stored.EXPORTED_CLASSES).read_bytes())
        classes, headers = [own["name"] for own in listed], [own["column"] for own in listed if "column" in own]
        written = list(map(tidied, headers)) or [class_name(own["folder"]) for own in listed]
    if (arrays := folder / stored.EXPORTED_ARRAYS).exists():
        return _annotated(catalog_of_npz(arrays, options, classes), lambda _: _stored_in(arrays))
    if headers and options.labelled and options.target.one_class_each:
        raise UsageError(f"{folder} holds multi-label images. Set multilabel=True (--multilabel).")
    if headers and path.name in _SPLITS:
        return None  # Without the table, its files have no labels.
    if headers:
        columns = Columns("path", tuple(headers))
        catalog = catalog_of_manifest(folder / stored.EXPORTED_LABELS, replace(options, columns=columns))
    else:
        root = first if (first := folder / stored.FIRST_EXPORTED_FOLDER).exists() else folder
        root = path if path.name in _SPLITS else root
        # The card and the table lie beside the folders, and are no reason for a notice.
        catalog = replace(
            catalog_of_folders(root, replace(options, classes=options.classes or tuple(written))), skipped=[]
        )
    catalog, given = _annotated(catalog, _in_file_names), set(map(class_name, options.classes or ()))
    if not options.labelled or (given >= set(written) and not given >= set(map(class_name, classes))):
        return catalog  # Whoever lists the folders' own names as the classes gets those.
    return _renamed(catalog, dict(zip(written, classes, strict=True)))


def _is_export(folder: Path) -> bool:
    has_documents = all((folder / name).is_file() for name in (stored.EXPORTED_CLASSES, stored.LEDGER))
    return has_documents and any((folder / name).exists() for name in _EXPORTED)


def _of_a_saved_one(folder: Path, options: ReadOptions) -> Catalog:
    content = stored.content_of(stored.files_in(folder), str(folder))
    images, labels = content.arrays["images"], content.arrays["labels"]
    if (
        options.labelled
        and options.target != content.task
        and not (options.target.gives_classes and content.task.gives_classes)
    ):
        raise UsageError(f"{folder} is a release for {content.task.name}. Set task={content.task.key!r} (--task).")
    if options.labelled and content.task.has_masks:
        return _with_masks(str(folder), content, options)
    labels = labels if options.labelled else labels.reshape(len(labels), -1)[:, 0] * 0
    # Readers of arrays take the last axis for the channels where both ends could be.
    splits = {"train": (lambda: images.transpose(0, 2, 3, 1), labels)}
    return _annotated(catalog_of_arrays(str(folder), splits, options, content.classes), lambda _: content.annotations)


def _with_masks(origin: str, content: stored.Content, options: ReadOptions) -> Catalog:
    images = content.arrays["images"]
    if options.size not in (None, images.shape[2:]):
        raise UsageError(f"{origin} holds masks of {images.shape[2]}×{images.shape[3]} pixels. Leave out size=.")
    splits = {"train": (lambda: images.transpose(0, 2, 3, 1), np.zeros(len(images), np.int64))}
    records = catalog_of_arrays(origin, splits, replace(options, task=None)).splits["train"]()
    records.masks = masks_of(with_masks(images, content.arrays["masks"], content.classes))
    records.labels = [tuple(map(str, row.nonzero()[0])) for row in content.arrays["labels"]]
    records.annotations = content.annotations
    return Catalog({"train": lambda: records}, content.classes, classes_are_given=True)


def _stored_in(file: Path) -> Annotations | None:
    with stored.damage_explained(str(file)), np.load(file) as arrays:
        return Annotations(arrays["families"], arrays["probabilities"]) if "families" in arrays else None


def _in_file_names(records: Any) -> Annotations | None:
    """A file's name starts with its family, unless an earlier version or a user has named it."""
    found = [match for path in records.paths if (match := re.fullmatch(r"([0-9]{1,12})-[0-9]+", path.stem))]
    return Annotations(np.array([int(match[1]) for match in found])) if len(found) == len(records.paths) else None


def _annotated(catalog: Catalog, find: Callable[[Records], Annotations | None]) -> Catalog:
    def opened(open_split: Callable[[], Records]) -> Records:
        records = open_split()
        records.annotations = find(records)
        return records

    return replace(catalog, splits={name: partial(opened, own) for name, own in catalog.splits.items()})


def _renamed(catalog: Catalog, names: dict[str, str]) -> Catalog:
    """Folders and headers hold a class's name in a form that is safe there."""
    for open_split in catalog.splits.values():
        records = open_split()
        records.labels = [
            names.get(label, label) if isinstance(label, str) else tuple(names[one] for one in label)
            for label in records.labels
        ]
    classes = [*names.values(), *(name for name in catalog.classes if name not in names)]
    return replace(catalog, classes=classes, spelt={})
