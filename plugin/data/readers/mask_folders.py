"""A folder of images beside one of masks: `imagesTr` and `labelsTr` as in the Decathlon, or `images` and `masks`."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers import dicom
from lightning_wgt.data.readers.catalog import SPLITS, Catalog, FileRecords
from lightning_wgt.data.readers.image_files import why_not_an_image
from lightning_wgt.data.readers.listing import ListedFile, Listing
from lightning_wgt.data.readers.table import read_text
from lightning_wgt.data.readers.volumes import is_nifti, stem_of
from lightning_wgt.data.readers.walking import visible
from lightning_wgt.errors import UsageError

_CHANNEL, _OF_A_MASK = re.compile(r"_(\d{4})$"), re.compile(r"[-_ ](mask|seg|segmentation|label|gt)$")
_MOST_BYTES = 2**24
Pair = tuple[str, Path, Path | None]
"""A split, its folder of images, and that of their masks."""


def pairs_in(root: Path) -> list[Pair]:
    """Empty if the folder has no such layout."""
    folders = {entry.name.lower(): entry for entry in visible(root) if entry.is_dir()}
    if "imagestr" in folders or "imagests" in folders:
        ends = {"train": "tr", "test": "ts"}.items()
        return [
            (split, folders[f"images{n}"], folders.get(f"labels{n}")) for split, n in ends if f"images{n}" in folders
        ]
    if "images" in folders and (masks := folders.get("masks") or folders.get("labels")):
        return [("train", folders["images"], masks)]
    return [(SPLITS[name], *pair[1:]) for name, own in folders.items() if name in SPLITS for pair in pairs_in(own)[:1]]


def catalog_of_pairs(root: Path, pairs: list[Pair], options: ReadOptions) -> Catalog:
    listing, faults, skipped, channels = Listing(options), list[Problem](), list[Problem](), dict[Path, list[Path]]()
    for split, images, masks in pairs:
        if options.labelled and masks is None:
            (faults if split == "train" else skipped).append(
                Problem(str(images), "it has no folder of masks beside it")
            )
            continue
        found = _by_stem(masks, skipped) if masks and options.labelled else {}
        found = {_OF_A_MASK.sub("", stem): own for stem, own in found.items()} | found
        for stem, (first, *others) in _cases(_by_stem(images, skipped), found, options).items():
            channels[first] = others
            if options.labelled and len(found.get(stem, ())) != 1:
                faults.append(Problem(str(first), f"it has no mask of its name, or two, in {masks}. Give it one"))
            elif others and not all(is_nifti(file.name) for file in others):
                faults.append(Problem(str(first), "it has several files, which only NIfTI volumes may. Keep one"))
            else:
                mask = str(found[stem][0]) if options.labelled else ""
                listing.add(
                    ListedFile(str(first), first, "train" if options.purpose == "prediction" else split, mask, "")
                )
    catalog = listing.catalog(root, root)
    for records in (opened() for opened in catalog.splits.values()):
        assert isinstance(records, FileRecords)
        records.more_channels = channels
    return replace(
        catalog, faults=faults + catalog.faults, skipped=skipped, structures=_named_in(root / "dataset.json")
    )


def _by_stem(folder: Path, skipped: list[Problem]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for entry in visible(folder):
        if reason := None if entry.is_dir() and dicom.holds_slices(entry) else why_not_an_image(entry):
            skipped.append(Problem(str(entry), reason))
        else:
            found[stem_of(entry).casefold()].append(entry)
    return found


def _cases(images: dict[str, list[Path]], masks: dict[str, list[Path]], options: ReadOptions) -> dict[str, list[Path]]:
    """nnU-Net ends a name with the channel, from _0000 on. Other sets number their cases so, and their masks alike."""
    found = defaultdict[str, list[Path]](list)
    for stem, files in images.items():
        case = _CHANNEL.sub("", stem)
        is_channel = case in masks and stem not in masks if options.labelled else options.joins_channels
        found[case if is_channel else stem] += files
    return found


def _named_in(file: Path) -> dict[int, str]:
    """The Decathlon maps numbers to names, and nnU-Net names to numbers."""
    try:
        labels = json.loads(read_text(file, _MOST_BYTES)).get("labels", {}) if file.is_file() else {}
        pairs = [
            (key, value) if isinstance(value, str) and key.isdecimal() else (value, key)
            for key, value in labels.items()
        ]
        return {int(number): str(name) for number, name in pairs if not isinstance(number, list) and int(number)}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"Cannot read the labels in {file} ({error}). Repair or remove it.") from error
