"""Which reader a source needs."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from lightning_wgt.data import release_files as stored
from lightning_wgt.data.options import EMBEDDED_DIGITS, Columns, ReadOptions
from lightning_wgt.data.readers import arrays
from lightning_wgt.data.readers.arrays import catalog_of_arrays, catalog_of_npz
from lightning_wgt.data.readers.catalog import Catalog
from lightning_wgt.data.readers.datasets import catalog_of_dataset
from lightning_wgt.data.readers.folders import catalog_of_folders
from lightning_wgt.data.readers.image_files import VOLUME, is_volume
from lightning_wgt.data.readers.manifest import catalog_of_manifest
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.tasks.names import class_name, tidied

Source = str | os.PathLike[str] | Dataset[Any]
_TABLES = (".csv", ".tsv", ".txt")
_EXPORTED = (stored.EXPORTED_ARRAYS, stored.EXPORTED_LABELS, stored.EXPORTED_FOLDER)


def open_source(source: Source, options: ReadOptions, noise: NoiseSource | None) -> Catalog:
    """`noise` seeds what a `Dataset` draws at random."""
    if not isinstance(source, str | os.PathLike):
        if not (isinstance(source, Dataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__"))):
            raise UsageError(f"The source must be a path or a Dataset, not {type(source).__name__}.")
        _require_no_manifest_options("a Dataset", options)
        return catalog_of_dataset(source, options, None if noise is None else noise.key())
    if source == EMBEDDED_DIGITS:
        _require_no_manifest_options(EMBEDDED_DIGITS, options)
        return arrays.catalog_of_digits(options)
    path = Path(source).expanduser()
    try:
        if not os.fspath(source) or not path.exists():
            raise UsageError(f"The data source {os.fspath(source)!r} does not exist. Check the path.")
        return catalog_of_release(path, options) or _open_path(path, options)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _open_path(path: Path, options: ReadOptions) -> Catalog:
    if not path.is_dir() and path.suffix.lower() in _TABLES:
        return catalog_of_manifest(path, options)
    _require_no_manifest_options(str(path), options)
    if path.is_dir():
        return arrays.catalog_of_idx(path, options) if arrays.idx_files(path) else catalog_of_folders(path, options)
    if path.suffix.lower() == ".npz":
        return arrays.catalog_of_npz(path, options)
    if is_volume(path.name):
        raise UsageError(f"Cannot use {path}: {VOLUME}.")
    raise UsageError(
        f"{path} is not a data source. Give a folder of class folders or IDX files, a .npz, or a table saved as .csv."
    )


def _require_no_manifest_options(name: str, options: ReadOptions) -> None:
    for option in ("columns", "image_root", "uncertain"):
        if getattr(options, option) is not None:
            raise UsageError(f"{option} says how to read a manifest, and {name} is none. Give the CSV as the source.")


def catalog_of_release(path: Path, options: ReadOptions) -> Catalog | None:
    """None if `path` is no release, no export, and not the images of an export."""
    if (path / stored.MANIFEST).is_file():
        content = stored.content_of(stored.files_in(path), str(path))
        images, labels = content.arrays["images"], content.arrays["labels"]
        labels = labels if options.labelled else labels.reshape(len(labels), -1)[:, 0] * 0
        # Readers of arrays take the last axis for the channels where both ends could be.
        splits = {"train": (lambda: images.transpose(0, 2, 3, 1), labels)}
        return catalog_of_arrays(str(path), splits, options, content.classes)
    folder = path.parent if path.name in _EXPORTED else path
    present = [folder / name for name in _EXPORTED if (folder / name).exists()]
    if (
        options.columns
        or not present
        or not all((folder / n).is_file() for n in (stored.EXPORTED_CLASSES, stored.LEDGER))
    ):
        return None
    with stored.damage_explained(str(folder)):
        listed = json.loads((folder / stored.EXPORTED_CLASSES).read_bytes())
        classes, headers = [own["name"] for own in listed], [own["column"] for own in listed if "column" in own]
        written = list(map(tidied, headers)) or [class_name(own["folder"]) for own in listed]
    if present[0].name == stored.EXPORTED_ARRAYS:
        return catalog_of_npz(present[0], options, classes)
    if present[0].name == stored.EXPORTED_FOLDER:
        catalog = catalog_of_folders(present[0], options)
    elif options.labelled and options.task.one_class_each:
        raise UsageError(f"{folder} holds multi-label images. Set multilabel=True (--multilabel).")
    else:
        catalog = catalog_of_manifest(present[0], replace(options, columns=Columns("path", tuple(headers))))
    given = set(map(class_name, options.classes or ()))
    if not options.labelled or (given >= set(written) and not given >= set(map(class_name, classes))):
        return catalog  # Whoever lists the folders' own names as the classes gets those.
    return _renamed(catalog, dict(zip(written, classes, strict=True)))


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
