"""The rows of a text table, however a spreadsheet saved it or a person typed it."""

import csv
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import chardet

from lightning_wgt.data import limits
from lightning_wgt.errors import UsageError, notify

Spellings = Mapping[str, Sequence[str]]
"""For each column, the headings that mean it, in lower case and letters only. The earlier ones win."""

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b\u200e\u200f\x1a"))


def read_text(path: Path, most_bytes: int = limits.TEXT_BYTES) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, without the characters that programs pad or mark text with."""
    if path.stat().st_size > most_bytes:
        raise UsageError(
            f"{path} is larger than the limit of {most_bytes // 2**20} MiB. Check that it is the right file."
        )
    content = path.read_bytes()
    # chardet would take zeros at the end for a sign of UTF-16. It names no encoding for text with control characters.
    found = chardet.detect(content.rstrip(b"\0"), include_encodings=_ENCODINGS, max_bytes=most_bytes)
    return content.decode(found["encoding"] or "cp1252", errors="replace").translate(_INVISIBLE)


def read_rows(path: Path, spellings: Spellings, required: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """The numbered lines below the header, which is the first line that names the `required` columns."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        try:
            as_read = [(reader.line_num, cells) for cells in reader]
        except csv.Error:
            continue
        lines = [(line, [cell.strip() for cell in cells]) for line, cells in as_read]
        for position, (_, header) in enumerate(lines):
            names = ["".join(filter(str.isalpha, cell)).lower() for cell in header]
            found = {column: [name for name in own if name in names] for column, own in spellings.items()}
            if all(found[column] for column in required):
                columns = {column: _place(path, names, own[0]) for column, own in found.items() if own}
                _check_quotes(path, as_read[position:], delimiter)
                if unused := [cell for place, cell in enumerate(header) if cell and place not in columns.values()]:
                    notify(
                        f"These columns of {path} are not used: {', '.join(unused)}. Used are: {', '.join(spellings)}."
                    )
                body = [(line, cells) for line, cells in lines[position + 1 :] if cells != header and _has_data(cells)]
                return [(line, _row(path, line, cells, len(header), columns)) for line, cells in body]
    raise UsageError(f"{path} has no header line with the columns {' and '.join(required)}. Add one, or rename them.")


def _has_data(cells: list[str]) -> bool:
    """Empty lines and comments have none. A path may begin with #, so a comment has a space after it or is alone."""
    return any(cells) and not (cells[0].startswith("# ") or (cells[0].startswith("#") and not any(cells[1:])))


def _check_quotes(path: Path, lines: list[tuple[int, list[str]]], delimiter: str) -> None:
    """Refuse a quote that was left open, which makes later rows a part of one cell. `lines` starts with the header."""
    separators = max(len(lines[0][1]) - 1, 1)
    for (before, _), (line, cells) in itertools.pairwise(lines):
        swallowed = [part for cell in cells for part in cell.splitlines()[1:]]
        if line > before + 1 and any(
            re.search(r"\w\.[a-zA-Z]{3,4}\b", p) or p.count(delimiter) >= separators > 1 for p in swallowed
        ):
            raise UsageError(
                f"Line {before + 1} of {path} opens a quote that takes in later rows. Remove it, or close it."
            )


def _place(path: Path, names: list[str], name: str) -> int:
    if names.count(name) > 1:
        raise UsageError(f"{path} has {names.count(name)} columns called {name}. Keep one, and rename the others.")
    return names.index(name)


def _row(path: Path, line: int, cells: list[str], width: int, columns: dict[str, int]) -> dict[str, str]:
    if any(cells[width:]):
        raise UsageError(
            f"Line {line} of {path} has more cells than the header. Put quotes around a name that holds the separator."
        )
    return {column: cells[place] if place < len(cells) else "" for column, place in columns.items()}
