"""One folder for each class, with or without `train/`, `val/` and `test/` above them."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from lightning_wgt.data.catalog import SPLITS, Catalog, FileRecords, class_name, in_natural_order, opened
from lightning_wgt.errors import UsageError, notify

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}
_LISTED = 20


def visible(folder: Path) -> list[Path]:
    """The folder's entries in natural order, without those that operating systems and editors leave behind."""
    names = (entry.name for entry in folder.iterdir())
    return [folder / name for name in in_natural_order(names) if name[0] != "." and name.lower() not in _SYSTEM_NAMES]


def catalog_of_folders(root: Path, *, labelled: bool) -> Catalog:
    skipped: list[Path] = []
    splits: dict[str, FileRecords] = {}
    names: list[str] = []
    for split, folder in _split_folders(root, skipped, labelled).items():
        records = splits[split] = FileRecords()
        for entry in visible(folder) if labelled else [folder]:
            if not entry.is_dir():
                skipped.append(entry)
                continue
            names.append(class_name(entry.name))
            for file in _files_below(entry, set()):
                if _is_image(file):
                    records.paths.append(file)
                    records.labels.append(names[-1])
                else:
                    skipped.append(file)
    if not any(records.paths for records in splits.values()):
        found = f" {len(skipped)} other entries were passed over, such as {skipped[0]}." if skipped else ""
        raise UsageError(f"No images in class folders under {root}.{found} Arrange them as {root}/<class>/<image>.")
    if skipped:
        more = f", and {len(skipped) - _LISTED} more" if len(skipped) > _LISTED else ""
        listing = ", ".join(str(path.relative_to(root)) for path in skipped[:_LISTED])
        notify(f"Skipped under {root}, as not images or not in a class folder: {listing}{more}.")
    return Catalog(
        {split: opened(records) for split, records in splits.items() if records.paths}, in_natural_order(names)
    )


def _split_folders(root: Path, skipped: list[Path], labelled: bool) -> dict[str, Path]:
    entries = visible(root)
    named = [entry for entry in entries if entry.is_dir() and entry.name.lower() in SPLITS]
    # A class may itself be called "valid" or "test": a split is a folder that holds class folders.
    if not any(child.is_dir() or not labelled for entry in named for child in visible(entry)):
        return {"train": root}
    splits = {SPLITS[entry.name.lower()]: entry for entry in named}
    if len(splits) < len(named):
        raise UsageError(f"Two of {[entry.name for entry in named]} under {root} mean the same split. Merge them.")
    skipped.extend(entry for entry in entries if entry not in named)
    return splits


def _files_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for entry in visible(folder):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:
            yield from _files_below(entry, seen)


def _is_image(file: Path) -> bool:
    """A file named like an image counts as one, so that damage to it is an error and not a silent loss."""
    kind = Image.registered_extensions().get(file.suffix.lower())
    if kind in Image.OPEN and kind not in ("EPS", "HDF5", "MPEG", "WMF", "BUFR", "GRIB"):
        return True
    if not file.is_file():
        return False
    try:
        with Image.open(file, formats=("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP")):
            return True
    except (OSError, ValueError):
        return False
