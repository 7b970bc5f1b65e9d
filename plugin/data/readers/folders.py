"""One folder for each class, with or without `train/`, `val/` and `test/` above them."""

import re
from collections.abc import Iterator
from pathlib import Path

from lightning_wgt.data import limits
from lightning_wgt.data.ordering import in_natural_order
from lightning_wgt.data.readers.catalog import SPLITS, Catalog, FileRecords, class_name, opened
from lightning_wgt.data.readers.image_files import why_not_an_image
from lightning_wgt.errors import UsageError, notify

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}


def visible(folder: Path) -> list[Path]:
    """The folder's entries in natural order, without those that operating systems and editors leave behind."""
    names = (entry.name for entry in folder.iterdir())
    return [folder / name for name in in_natural_order(names) if name[0] != "." and name.lower() not in _SYSTEM_NAMES]


def catalog_of_folders(root: Path, *, labelled: bool) -> Catalog:
    skipped: list[tuple[Path, str]] = []
    splits: dict[str, FileRecords] = {}
    folders = {
        split: visible(folder) if labelled else [folder]
        for split, folder in _split_folders(root, skipped, labelled).items()
    }
    names = _class_names([[entry for entry in entries if entry.is_dir()] for entries in folders.values()])
    if labelled:
        _warn_of_splits_as_classes(root, list(names))
        _warn_of_splits_in_classes(root, list(names))
    limits.check_classes(str(root), len(set(names.values())))
    for split, entries in folders.items():
        records = splits[split] = FileRecords()
        skipped += [(entry, "not in a class folder") for entry in entries if entry not in names]
        for entry in filter(names.__contains__, entries):
            for file in _files_below(entry, set()):
                if reason := why_not_an_image(file):
                    skipped.append((file, reason))
                else:
                    records.paths.append(file)
                    records.labels.append(names[entry])
    if not any(records.paths for records in splits.values()):
        found = f" {len(skipped)} other entries were passed over, such as {skipped[0][0]}." if skipped else ""
        raise UsageError(f"No images in class folders under {root}.{found} Arrange them as {root}/<class>/<image>.")
    filled = {split: opened(records) for split, records in splits.items() if records.paths}
    return Catalog(filled, in_natural_order(names.values()), [(path.relative_to(root), why) for path, why in skipped])


def would_be_read(root: Path, folder: Path, *, labelled: bool) -> bool:
    """Whether a new `folder` would count as a class of the source `root`, or as a part of one."""
    folder = folder.resolve()
    return any(
        folder.is_relative_to(top) and not any(part.startswith(".") for part in folder.relative_to(top).parts)
        for top in map(Path.resolve, _split_folders(root, [], labelled).values())
    )


def _class_names(splits: list[list[Path]]) -> dict[Path, str]:
    """`train/Cat` and `test/cat` are one class, unless one split has both spellings, as for `A` and `a`."""
    names = {folder: class_name(folder.name) for folders in splits for folder in folders}
    if any(len({names[folder].casefold() for folder in folders}) < len(folders) for folders in splits):
        return names
    spellings: dict[str, str] = {}
    return {folder: spellings.setdefault(name.casefold(), name) for folder, name in names.items()}


def _warn_of_splits_as_classes(root: Path, folders: list[Path]) -> None:
    kinds = {kind for folder in folders for kind in ("train", "test") if folder.name.lower().startswith(kind)}
    if len(kinds) == 2 and len(folders) <= 3:
        notify(
            f"The folders {', '.join(folder.name for folder in folders)} under {root} are read as classes. If they are "
            "splits, name them train, val and test, and give each one folder for each class."
        )


def _warn_of_splits_in_classes(root: Path, folders: list[Path]) -> None:
    if folders and {"train", "test"} <= {_split_of(entry) for entry in folders[0].iterdir()}:
        notify(
            f"The train and test folders inside {folders[0]} are read as one, so test images will be trained on. "
            f"Arrange them as {root}/<split>/<class>/<image>."
        )


def _split_folders(root: Path, skipped: list[tuple[Path, str]], labelled: bool) -> dict[str, Path]:
    entries = visible(root)
    named = [entry for entry in entries if entry.is_dir() and _split_of(entry)]
    # A class may itself be called "valid" or "test": a split is a folder that holds class folders.
    if not any(child.is_dir() or not labelled for entry in named for child in visible(entry)):
        return {"train": root}
    splits: dict[str, Path] = {
        split: entry for split in ("train", "val", "test") for entry in named if _split_of(entry) == split
    }
    if len(splits) < len(named):
        raise UsageError(f"Two of {[entry.name for entry in named]} under {root} mean the same split. Merge them.")
    skipped.extend((entry, "not in train, val or test") for entry in entries if entry not in named)
    return splits


def _split_of(folder: Path) -> str | None:
    return SPLITS.get(re.sub(r"[ _-]?(set|data|images)$", "", folder.name.lower()))


def _files_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for entry in visible(folder):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in seen:
            yield from _files_below(entry, seen)
