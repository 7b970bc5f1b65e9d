"""A CSV file of paths and labels, and optionally splits, patients and sites."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from lightning_wgt.data.ordering import in_natural_order
from lightning_wgt.data.readers.catalog import (
    SPLITS,
    Catalog,
    FileRecords,
    class_name,
    opened,
    spelling_key,
)
from lightning_wgt.data.readers.table import read_rows
from lightning_wgt.errors import UsageError, notify

_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "imagefile", "file", "image", "imagename"),
    "label": ("label", "class", "classname", "labels", "category", "target"),
    "split": ("split", "subset", "set", "partition"),
    "patient": ("patient", "patientid", "patientno", "patientnumber", "subject", "subjectid", "mrn"),
    "site": ("site", "siteid", "hospital", "centre", "center"),
}
# What a spreadsheet or pandas leaves of a failed formula, an empty cell or a long number.
_LOST_VALUE = re.compile(r"#(N/A|[A-Z/0]+[!?])|NaN|\d[.,]\d+[eE]\+\d+")
_SEVERAL = {
    "split": "which makes results on held-out images look too good",
    "site": "and a site's guarantee is weaker for a person who is at several",
}


def catalog_of_manifest(path: Path, *, labelled: bool) -> Catalog:
    rows = read_rows(path, _COLUMNS, ("path", "label") if labelled else ("path",))
    if not rows:
        raise UsageError(f"{path} lists no images. Add a line with a path and a label for each.")
    files, listed = _Files(path.parent), dict[Path, tuple[str, str]]()
    splits: defaultdict[str, FileRecords] = defaultdict(FileRecords)
    missing = []
    for line, row in rows:
        where = f"Line {line} of {path}"
        for column, value in row.items():
            if not value and (labelled or column != "label"):
                raise UsageError(f"{where} has no {column}. Fill it in or delete the line.")
            if _LOST_VALUE.fullmatch(value):
                raise UsageError(f"{where} has {value} as its {column}: the value was lost. Store the column as text.")
        if (split := SPLITS.get(spelling_key(row.get("split", "train")))) is None:
            raise UsageError(f"{where} has the split {row['split']!r}. Use train, val or test.")
        row["split"], file, label = split, files.find(row["path"], where), _tidied(row.get("label", ""))
        if not file.is_file():
            missing.append(
                f"{where} names {row['path']}, which is not a file. Paths start at {path.parent.absolute()}."
            )
            continue
        earlier_label, earlier_split = listed.setdefault(file, (label, split))
        if spelling_key(earlier_label) != spelling_key(label):
            raise UsageError(f"{where} labels {file.name} {label!r}, and an earlier line {earlier_label!r}. Keep one.")
        if earlier_split != split:
            notify(f"{path} lists the same files under {earlier_split} and {split}, so results will look too good.")
        splits[split].paths.append(file)
        splits[split].labels.append(label)
        for column, values in (("patient", splits[split].groups), ("site", splits[split].sites)):
            values.extend([spelling_key(row[column])] if column in row else [])
    _report_spread_patients(path, [row for _, row in rows])
    classes = _classes(path, (label for records in splits.values() for label in records.labels))
    return Catalog({split: opened(records) for split, records in splits.items()}, classes, missing=missing)


def _tidied(cell: str) -> str:
    return class_name(" ".join(cell.split()))


def _classes(path: Path, labels: Iterable[str]) -> list[str]:
    """One spelling for each class. Records keep their own, so that no row's label depends on another row."""
    variants = defaultdict(set)
    for label in set(labels):
        variants[spelling_key(label)].add(label)
    if mixed := sorted(sorted(own) for own in variants.values() if len(own) > 1):
        notify(
            f"{path} spells labels in several ways, such as {mixed[0]}. They are one class, unless classes= lists both."
        )
    numbered = all(key.isdecimal() for key in variants)
    return in_natural_order(
        key if numbered and not _plainest(own).isdecimal() else _plainest(own) for key, own in variants.items()
    )


def _plainest(spellings: set[str]) -> str:
    """The shortest spelling, and among equally short ones that in lower case."""
    return min(spellings, key=lambda name: (len(name), name.swapcase()))


def _report_spread_patients(path: Path, rows: Iterable[dict[str, str]]) -> None:
    for column, consequence in _SEVERAL.items():
        places = defaultdict(set)
        for row in rows:
            if "patient" in row and column in row:
                places[spelling_key(row["patient"])].add(spelling_key(row[column]))
        if spread := {patient: own for patient, own in places.items() if len(own) > 1}:
            patient, own = next(iter(spread.items()))
            notify(
                f"{len(spread)} patients of {path} are in more than one {column}, {consequence}. "
                f"Patient {patient!r} is in {' and '.join(sorted(own, reverse=True))}."
            )


class _Files:
    """Finds files as Windows and macOS would, where letter case and the form of an accent do not matter."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def find(self, cell: str, where: str) -> Path:
        for text in (cell, cell.replace("\\", "/")):
            if (self._root / text).is_file():
                return self._root / text
        found = self._root
        for part in Path(text).parts:
            matches = (
                [found / part] if (found / part).exists() else self._listing(found).get(_tidied(part).casefold(), [])
            )
            if len(matches) > 1:
                raise UsageError(f"{where} could mean {matches[0]} or {matches[1]}. Spell it as the file is spelt.")
            found = matches[0] if matches else found / part
        return found

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
                self._listings[folder][_tidied(entry.name).casefold()].append(entry)
        return self._listings[folder]
