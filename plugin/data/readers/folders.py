"""One folder for each class, with or without `train/`, `val/` and `test/` above them."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lightning_wgt.data import limits
from lightning_wgt.data.options import OLD_READING, ReadOptions
from lightning_wgt.data.problems import Problem, by_cause, some_of
from lightning_wgt.data.readers import dicom
from lightning_wgt.data.readers.catalog import SPLITS, Catalog
from lightning_wgt.data.readers.image_files import VOLUME, is_volume, why_not_an_image
from lightning_wgt.data.readers.listing import ListedFile, Listing
from lightning_wgt.data.readers.volumes import has_frames, is_nifti
from lightning_wgt.data.readers.walking import files_below, visible
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.tasks.names import class_name, in_natural_order

# Downloads come in folders such as images_001 or part_2, which are no classes.
_PART_OF_A_DOWNLOAD = re.compile(r"(?<![a-z])(part|images?|imgs?|batch)(?![a-z])", re.IGNORECASE)
BESIDE_THE_SPLITS = "not in train, val or test"


def catalog_of_folders(root: Path, options: ReadOptions) -> Catalog:
    labelled = options.labelled
    skipped: list[tuple[Path, str]] = []
    tops = {"train": root} if options.purpose == "prediction" else _split_folders(root, skipped, labelled)
    folders = {split: visible(folder) if labelled else [folder] for split, folder in tops.items()}
    names = _class_names([[entry for entry in entries if entry.is_dir()] for entries in folders.values()])
    if labelled:
        _point_to_tables(root, list(names), options)
        _refuse_splits_as_classes(root, list(names), options)
        _refuse_splits_in_classes(root, list(names), options)
    limits.check_classes(str(root), len(set(names.values())))
    counts = Counter(
        (names[entry].casefold(), split) for split, own in folders.items() for entry in own if entry in names
    )
    listing, twins = Listing(options), dict(pair for pair, count in counts.items() if count > 1)
    for split, entries in folders.items():
        skipped += [(entry, _why_it_has_no_class(entry)) for entry in entries if entry not in names]
        for entry in filter(names.__contains__, entries):
            label, spelt = (names[entry], class_name(entry.name)) if labelled else ("", "")
            # Only the split that has both `A` and `a` keeps them apart, so only its images bear those names out.
            spelt = spelt if twins.get(spelt.casefold(), split) == split else ""
            for name in _records_below(entry, options):
                if reason := None if (file := Path(name)).is_dir() else why_not_an_image(file):
                    skipped.append((file, reason))
                else:
                    listing.add(ListedFile(name, file, split, label, spelt))
    catalog, passed_over = listing.catalog(root, root), [Problem(str(p.relative_to(root)), why) for p, why in skipped]
    if not catalog.splits:
        found = f" Passed over: {'; '.join(by_cause(passed_over))}." if skipped else ""
        if not labelled:
            raise UsageError(f"There are no images under {root}.{found} Check the path.")
        cure = "" if any(why == VOLUME for _, why in skipped) else f" Arrange them as {root}/<class>/<image>."
        raise UsageError(f"No images in class folders under {root}.{found}{cure}{_about_tables(root)}")
    return replace(catalog, classes=in_natural_order(names.values()), skipped=passed_over)


def _records_below(folder: Path, options: ReadOptions) -> Iterable[str]:
    """With the size of a volume, the single DICOM slices in a folder are one record, which that folder stands for."""
    names = files_below(folder)
    if len(options.size or ()) < 3:
        return names
    is_slice = {file: file.is_file() and dicom.is_dicom(file) and not has_frames(file) for file in map(Path, names)}
    return dict.fromkeys(str(file.parent if own else file) for file, own in is_slice.items())


def _why_it_has_no_class(file: Path) -> str:
    return VOLUME if is_volume(file.name) and not is_nifti(file.name) else "not in a class folder"


def _about_tables(root: Path) -> str:
    tables = [str(entry) for entry in visible(root) if entry.suffix.lower() in (".csv", ".tsv")]
    return f" If the labels are in {some_of(tables)}, give that file as the source." if tables else ""


def _point_to_tables(root: Path, folders: list[Path], options: ReadOptions) -> None:
    if not folders or options.classes or not (advice := _about_tables(root)):
        return
    names = some_of([folder.name for folder in folders])
    if all(_PART_OF_A_DOWNLOAD.search(folder.name) for folder in folders):
        raise UsageError(
            f"The folders {names} under {root} do not look like classes.{advice} If they are, list them in classes=."
        )
    notify(f"The folders {names} under {root} are read as classes.{advice}")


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


def _refuse_splits_as_classes(root: Path, folders: list[Path], options: ReadOptions) -> None:
    kinds = {kind for folder in folders for kind in ("train", "test") if folder.name.lower().startswith(kind)}
    if len(kinds) == 2 and len(folders) <= 3 and not (options.classes or options.old_reading):
        raise UsageError(
            f"The folders {', '.join(folder.name for folder in folders)} under {root} look like splits. Name them "
            "train, val and test, each with one folder for each class. If they are classes, list them in classes=."
        )


def _refuse_splits_in_classes(root: Path, folders: list[Path], options: ReadOptions) -> None:
    for folder in () if options.old_reading else folders:
        if {"train", "test"} <= {_split_of(Path(own.name)) for own in os.scandir(folder) if own.is_dir()}:
            raise UsageError(
                f"{folder} is a class with train and test folders inside, so test images would be trained on. Arrange "
                f"them as {root}/<split>/<class>/<image>, or set {OLD_READING}=1 in the environment to go on with a "
                "run that read them as one."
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
    skipped.extend((entry, BESIDE_THE_SPLITS) for entry in entries if entry not in named)
    return splits


def _split_of(folder: Path) -> str | None:
    return SPLITS.get(re.sub(r"[ _-]?(set|data|images)$", "", folder.name.lower()))
