"""A CSV file of paths and labels, and optionally splits and patients."""

import codecs
import csv
import io
from pathlib import Path

from lightning_wgt.data.catalog import SPLITS, Catalog, FileRecords, class_name, in_natural_order, opened
from lightning_wgt.errors import UsageError

_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class"),
    "split": ("split",),
    "patient": ("patient", "patientid"),
}


def decode_text(content: bytes) -> str:
    """Text as editors and spreadsheets save it: UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def catalog_of_manifest(path: Path) -> Catalog:
    splits: dict[str, FileRecords] = {}
    for line, row in _rows(path):
        for column, value in row.items():
            if not value:
                raise UsageError(f"Line {line} of {path} has no {column}. Fill it in or delete the line.")
        split = SPLITS.get(row.get("split", "train").lower())
        if split is None:
            raise UsageError(f"Line {line} of {path} has the split {row['split']!r}. Use train, val or test.")
        file = path.parent / row["path"].replace("\\", "/")
        if not file.is_file():
            raise UsageError(f"Line {line} of {path} names {file}, which is not a file. Paths start at {path.parent}.")
        records = splits.setdefault(split, FileRecords())
        records.paths.append(file)
        if "patient" in row:
            records.groups.append(" ".join(row["patient"].split()).casefold())
        records.labels.append(class_name(" ".join(row["label"].split())))
    if not splits:
        raise UsageError(f"{path} lists no images. Add a line with a path and a label for each.")
    classes = in_natural_order(label for records in splits.values() for label in records.labels)
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise UsageError(f"{path} has the labels {other!r} and {name!r}, which differ only in case. Use one.")
    return Catalog({split: opened(records) for split, records in splits.items()}, classes)


def _rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    """The lines below the header, which is the first line that names a path and a label column."""
    text = decode_text(path.read_bytes()).replace("\0", "")  # Fixed-width exports pad with it.
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        for position, (_, header) in enumerate(lines):
            columns = _columns_of(header)
            if "path" in columns and "label" in columns:
                return [
                    (line, {name: cells[index] if index < len(cells) else "" for name, index in columns.items()})
                    for line, cells in lines[position + 1 :]
                    if any(cells) and cells != header
                ]
    raise UsageError(f"{path} has no header line with the columns path and label. Add one.")


def _columns_of(header: list[str]) -> dict[str, int]:
    names = ["".join(filter(str.isalpha, cell)).lower() for cell in header]
    found = {
        column: [names.index(name) for name in spellings if name in names] for column, spellings in _COLUMNS.items()
    }
    return {column: indices[0] for column, indices in found.items() if indices}
