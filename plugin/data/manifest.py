"""A CSV file of paths and labels, and optionally splits, patients and sites."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from lightning_wgt.data.catalog import SPLITS, Catalog, FileRecords, class_name, in_natural_order, opened
from lightning_wgt.data.table import read_rows
from lightning_wgt.errors import UsageError, notify

_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "imagefile", "file", "image"),
    "label": ("label", "class", "classname", "labels", "category"),
    "split": ("split", "subset"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "site": ("site", "siteid", "hospital", "centre", "center"),
}
_SEVERAL = {
    "split": "which makes results on held-out images look too good",
    "site": "and a site's guarantee is weaker for a person who is at several",
}


def catalog_of_manifest(path: Path, *, labelled: bool) -> Catalog:
    rows = read_rows(path, _COLUMNS, ("path", "label") if labelled else ("path",))
    if not rows:
        raise UsageError(f"{path} lists no images. Add a line with a path and a label for each.")
    names = _one_spelling_each(path, [row.get("label", "") for _, row in rows])
    files, labels = _Files(path.parent), dict[Path, str]()
    splits: defaultdict[str, FileRecords] = defaultdict(FileRecords)
    for line, row in rows:
        where = f"Line {line} of {path}"
        for column, value in row.items():
            if not value and (labelled or column != "label"):
                raise UsageError(f"{where} has no {column}. Fill it in or delete the line.")
        if (split := SPLITS.get(_key(row.get("split", "train")))) is None:
            raise UsageError(f"{where} has the split {row['split']!r}. Use train, val or test.")
        row["split"], file, label = split, files.find(row["path"], where), names[row.get("label", "")]
        if labels.setdefault(file, label) != label:
            raise UsageError(f"{where} labels {file.name} {label!r}, and an earlier line {labels[file]!r}. Keep one.")
        splits[split].paths.append(file)
        splits[split].labels.append(label)
        for column, values in (("patient", splits[split].groups), ("site", splits[split].sites)):
            values.extend([_key(row[column])] if column in row else [])
    _report_spread_patients(path, [row for _, row in rows])
    return Catalog({split: opened(records) for split, records in splits.items()}, in_natural_order(names.values()))


def _tidied(cell: str) -> str:
    return class_name(" ".join(cell.split()))


def _key(cell: str) -> str:
    """Equal for what people and spreadsheets write for one value: Cat and cat, or 7, 007 and 7.0."""
    whole = re.fullmatch(r"0*(\d+?)(?:[.,]0{1,2})?", cell)
    return whole[1] if whole else _tidied(cell).casefold()


def _one_spelling_each(path: Path, labels: list[str]) -> dict[str, str]:
    variants: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(labels).items():
        variants[_key(label)][_tidied(label)] += count
    if mixed := [sorted(own) for own in variants.values() if len(own) > 1]:
        notify(f"{path} spells labels in several ways, such as {mixed[0]}. They are read as one class.")
    chosen = {key: own.most_common(1)[0][0] for key, own in variants.items()}
    if all(key.isdecimal() for key in chosen):
        chosen = {key: name if name.isdecimal() else key for key, name in chosen.items()}
    return {label: chosen[_key(label)] for label in set(labels)}


def _report_spread_patients(path: Path, rows: Iterable[dict[str, str]]) -> None:
    for column, consequence in _SEVERAL.items():
        places = defaultdict(set)
        for row in rows:
            if "patient" in row and column in row:
                places[_key(row["patient"])].add(_key(row[column]))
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
        if not found.is_file():
            raise UsageError(f"{where} names {cell}, which is not a file. Paths start at {self._root.absolute()}.")
        return found

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
                self._listings[folder][_tidied(entry.name).casefold()].append(entry)
        return self._listings[folder]
