"""Which reader a source needs."""

import os
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from lightning_wgt.data.options import EMBEDDED_DIGITS, ReadOptions
from lightning_wgt.data.readers import arrays
from lightning_wgt.data.readers.catalog import Catalog
from lightning_wgt.data.readers.datasets import catalog_of_dataset
from lightning_wgt.data.readers.folders import catalog_of_folders
from lightning_wgt.data.readers.image_files import is_volume
from lightning_wgt.data.readers.manifest import catalog_of_manifest
from lightning_wgt.data.readers.mask_folders import catalog_of_pairs, pairs_in
from lightning_wgt.data.readers.releases import catalog_of_release
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.tasks.segmentation import SOURCES

Source = str | os.PathLike[str] | Dataset[Any]
TABLES = (".csv", ".tsv", ".txt")


def open_source(source: Source | Catalog, options: ReadOptions, noise: NoiseSource | None) -> Catalog:
    """`noise` seeds what a `Dataset` draws at random."""
    if isinstance(source, Catalog):
        _require_no_manifest_options("a data module", options)
        return source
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
    if not path.is_dir() and path.suffix.lower() in TABLES:
        return catalog_of_manifest(path, options)
    _require_no_manifest_options(str(path), options)
    pairs = pairs_in(path) if path.is_dir() else []
    if path.is_dir() and not pairs and options.joins_channels:
        pairs = [("train", path, None)]
    if pairs and (options.target.has_masks or not options.labelled):
        return catalog_of_pairs(path, pairs, options)
    if options.target.has_masks:
        raise UsageError(f"No masks were found in {path}. {SOURCES}")
    if pairs and not options.classes:
        raise UsageError(f"{path} holds images and their masks. Set task='segmentation' (--task segmentation).")
    if path.is_dir():
        return arrays.catalog_of_idx(path, options) if arrays.idx_files(path) else catalog_of_folders(path, options)
    if path.suffix.lower() == ".npz":
        return arrays.catalog_of_npz(path, options)
    if is_volume(path.name):
        raise UsageError(f"{path} is a single volume. Give the folder that holds it, or a manifest that lists it.")
    raise UsageError(
        f"{path} is not a data source. Give a folder of class folders or IDX files, a .npz, or a table saved as .csv."
    )


def _require_no_manifest_options(name: str, options: ReadOptions) -> None:
    for option in ("columns", "image_root", "uncertain"):
        if getattr(options, option) is not None:
            raise UsageError(f"{option} says how to read a manifest, and {name} is none. Give the CSV as the source.")
