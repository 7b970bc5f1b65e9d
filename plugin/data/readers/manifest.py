"""A CSV file of paths and labels, and optionally splits, patients and sites."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.catalog import SPLITS, Catalog, FileRecords, Label, opened, spelling_key
from lightning_wgt.data.readers.columns import read_manifest
from lightning_wgt.data.readers.files import FileFinder
from lightning_wgt.data.readers.label_cells import MISSING, LabelCells, RowError
from lightning_wgt.errors import UsageError, notify

# What a spreadsheet leaves of a failed formula or a long number.
_LOST_VALUE = re.compile(r"#(N/A|[A-Z/0]+[!?])|NaN|\d[.,]\d+[eE]\+\d+")
NO_PATIENT = MISSING | {"", "none", "unknown", "unk", "n.a", "-", "anon", "anonymous", "anonymized", "anonymised"}
"""Taken as one patient, these would hide that their images may belong to patients who are named."""


def catalog_of_manifest(path: Path, options: ReadOptions) -> Catalog:
    root = path.parent if options.image_root is None else Path(options.image_root).expanduser()
    if not root.is_dir():
        raise UsageError(f"image_root (--image-root) must be a folder, and {root} is none. Check the path.")
    files = FileFinder(root)
    table, places = read_manifest(path, options, files)
    if not table.rows:
        raise UsageError(f"{path} lists no images. Add a line with a path and a label for each.")
    label_places = places.pop("label", [])
    labels = LabelCells([table.header[place] for place in label_places], options)
    splits: defaultdict[str, FileRecords] = defaultdict(FileRecords)
    faults, listed = [], dict[Path, tuple[Label, str, dict[str, str]]]()
    for line, cells in table.rows:
        try:
            row = {role: cells[place] for role, (place,) in places.items()}
            label_cells = tuple(cells[place] for place in label_places)
            _check(row, label_cells if len(label_cells) == 1 else (), cells[len(table.header) :])
            if (label := labels.label(label_cells) if label_cells else "") is None:
                continue
            split, file = _split_of(row), _file_of(row["path"], files, root)
            earlier_label, earlier_split, earlier = listed.setdefault(file, (label, split, row))
            if earlier_label != label and _keys(earlier_label) != _keys(label):
                raise RowError(f"labels {file.name} {label!r}", "an earlier line gives it another label. Keep one")
            if (
                earlier["path"] != row["path"]
                and len({spelling_key(own.get("patient", "")) for own in (earlier, row)}) > 1
            ):
                raise RowError(
                    f"and {earlier['path']} both lead to {file}",
                    "their patients differ, so one of the two files is missing. Restore it or delete its line",
                )
        except RowError as error:
            shown, cause = error.args
            faults.append(Problem(f"Line {line} of {path.name} {shown}".strip(), cause))
            continue
        if earlier_split != split and not options.drop_overlaps:
            notify(f"{path} lists the same files under {earlier_split} and {split}, so results will look too good.")
        records = splits[split]
        records.paths.append(file)
        records.labels.append(label)
        for role, values in (("patient", records.groups), ("site", records.sites)):
            if role in row:
                values.append(spelling_key(row[role]))
    _report(path, splits, labels, options)
    classes = labels.classes(path, (label for records in splits.values() for label in records.labels))
    return Catalog(
        {split: opened(records) for split, records in splits.items()}, classes, faults=faults, cells=labels.counts,
        classes_are_given=len(label_places) > 1, root=root,
    )  # fmt: skip


def _check(row: dict[str, str], label_cells: Iterable[str], beyond_the_header: list[str]) -> None:
    if any(beyond_the_header):
        raise RowError("", "it has more cells than the header. Put quotes around a name that holds the separator")
    for role, value in (*row.items(), *(("label", cell) for cell in label_cells)):
        if not value and role != "label":
            raise RowError("", f"it has no {role}. Fill it in or delete the line")
        if _LOST_VALUE.fullmatch(value):
            raise RowError(f"has {value}", f"its {role} is missing, as the value was lost. Store the column as text")
    if "patient" in row and spelling_key(row["patient"]) in NO_PATIENT:
        raise RowError(f"has {row['patient']!r}", "its patient is missing. Fill it in or delete the line")


def _split_of(row: dict[str, str]) -> str:
    if (split := SPLITS.get(spelling_key(row.get("split", "train")))) is None:
        raise RowError(f"has the split {row['split']!r}", "that is not train, val or test. Use one of those")
    return split


def _file_of(cell: str, files: FileFinder, root: Path) -> Path:
    found = files.find(cell)
    if not found:
        raise RowError(
            f"names {cell}",
            f"no such file lies below {root.absolute()}. If the images are elsewhere, set image_root= (--image-root)",
        )
    if len(found) > 1:
        raise RowError(
            f"could mean {found[0]} or {found[1]}",
            "two files fit. Remove one, give more of the path, or narrow the search with image_root= (--image-root)",
        )
    return found[0]


def _keys(label: Label) -> set[str]:
    return set(map(spelling_key, [label] if isinstance(label, str) else label))


def _report(path: Path, splits: dict[str, FileRecords], labels: LabelCells, options: ReadOptions) -> None:
    if options.multilabel and (count := labels.counts["empty"]):
        notify(f"{count:,} label cells of {path} are empty, and are read as no such finding.")
    if not options.drop_overlaps:
        in_splits = ((patient, split) for split, records in splits.items() for patient in records.groups)
        consequence = "which makes results look too good, unless you set drop_overlaps=True (--drop-overlaps)"
        _report_spread_patients(path, in_splits, f"split, {consequence}")
    at_sites = (pair for records in splits.values() for pair in zip(records.groups, records.sites, strict=False))
    _report_spread_patients(path, at_sites, "site, and a site's guarantee is weaker for a person who is at several")


def _report_spread_patients(path: Path, pairs: Iterable[tuple[str, str]], what: str) -> None:
    places = defaultdict(set)
    for patient, place in pairs:
        places[patient].add(place)
    if spread := {patient: own for patient, own in places.items() if len(own) > 1}:
        patient, own = next(iter(spread.items()))
        notify(
            f"{len(spread)} patients of {path} are in more than one {what}. "
            f"Patient {patient!r} is in {' and '.join(sorted(own, reverse=True))}."
        )
