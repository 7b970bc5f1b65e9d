"""A CSV file of paths and labels, and optionally splits, patients and sites."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.catalog import SPLITS, Catalog, Records
from lightning_wgt.data.readers.columns import read_manifest, unused_patient_column
from lightning_wgt.data.readers.files import FileFinder
from lightning_wgt.data.readers.label_cells import LabelCells
from lightning_wgt.data.readers.listing import ListedFile, Listing
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.tasks.names import MISSING, RowError, spelling_key, tidied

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
    unused = unused_patient_column(table.header, places)
    roles, label_places = dict(places), places.pop("label", [])
    for role in ("patient", "site", "split") if options.purpose == "prediction" else ():
        places.pop(role, None)
    keeps_cells = options.purpose in ("prediction", "scoring")
    unchecked = {"training": (), "scoring": ("patient", "site")}.get(options.purpose, ("patient",))
    labels = LabelCells([table.header[place] for place in label_places], options)
    faults, listing = [], Listing(options)
    for line, cells in table.rows:
        where = f"Line {line} of {path.name}"
        try:
            row = {role: cells[place] for role, (place,) in places.items()}
            label_cells = tuple(cells[place] for place in label_places)
            checked = {role: cell for role, cell in row.items() if role not in unchecked}
            is_a_name = len(label_cells) == 1 and options.target.gives_classes
            _check(checked, label_cells if is_a_name else (), cells[len(table.header) :])
            if (label := labels.label(label_cells) if label_cells else "") is None:
                for file in files.find(row["path"]):
                    listing.leave_out(file)
                continue
            split, file = _split_of(row), _file_of(row["path"], files, root)
            if options.target.has_masks and (label := str(_file_of(str(label), files, root))) == str(file):
                raise RowError(f"names {row['path']}", "its mask is the image itself. Give the mask's path")
        except RowError as error:
            shown, cause = error.args
            faults.append(Problem(f"{where} {shown}".strip(), cause))
            continue
        patient, site = (spelling_key(row[role] or "-") if role in row else "" for role in ("patient", "site"))
        listing.add(ListedFile(where, file, split, label, label, patient, site, cells * keeps_cells))
    catalog = listing.catalog(path, root)
    if options.purpose == "training":
        _report(path, {split: records() for split, records in catalog.splits.items()}, labels, options)
    written = (label for own in catalog.spelt.values() for label in own)
    classes = labels.classes(path, written) if options.target.gives_classes else []
    return replace(
        catalog, classes=classes, faults=faults + catalog.faults, cells=labels.counts,
        classes_are_given=len(label_places) > 1, unused_patient_column=unused, header=table.header, roles=roles,
        target=tidied(table.header[label_places[0]]) if label_places else "",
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


def _report(path: Path, splits: dict[str, Records], labels: LabelCells, options: ReadOptions) -> None:
    if not options.target.one_class_each and (count := labels.counts["empty"]):
        notify(f"{count:,} label cells of {path} are empty, and are read as no such finding.")
    if not options.drop_overlaps:
        in_splits = ((patient, split) for split, records in splits.items() for patient in records.patients)
        consequence = "which makes results look too good, unless you set drop_overlaps=True (--drop-overlaps)"
        _report_spread_patients(path, in_splits, f"split, {consequence}")
    at_sites = (pair for records in splits.values() for pair in zip(records.patients, records.sites, strict=False))
    _report_spread_patients(path, at_sites, "site, so the sites cannot each spend a budget on them")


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
