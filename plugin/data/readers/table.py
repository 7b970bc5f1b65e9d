"""The rows of a text table, however a spreadsheet saved it or a person typed it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import chardet

from lightning_wgt.data import limits
from lightning_wgt.errors import UsageError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b\u200e\u200f\x1a"))
_DELIMITERS = ",;\t|"


class Table(NamedTuple):
    header: list[str]
    rows: list[tuple[int, list[str]]]
    """Each with its line number, and with at least as many cells as the header."""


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


def table_in(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The lines below the first one that `is_header` accepts, under any separator."""
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            lines = _lines(text, delimiter)
            for line, cells in itertools.islice(lines, limits.LINES_ABOVE_A_HEADER):
                if is_header(header := [cell.strip() for cell in cells]):
                    below = list(lines)
                    _check_quotes(path, [(line, cells), *below], delimiter)
                    rows = ((number, [cell.strip() for cell in own]) for number, own in below)
                    return Table(header, [
                        (number, own + [""] * (len(header) - len(own)))
                        for number, own in rows
                        if own != header and _has_data(own)
                    ])  # fmt: skip
    return None


def likely_table(path: Path, text: str) -> Table | None:
    """For a message, when no header was recognised: the first line whose cells are mostly filled is taken for it."""
    best: tuple[int, list[str]] = (0, [])
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            start = itertools.islice(_lines(text, delimiter), limits.LINES_ABOVE_A_HEADER)
            lines = [[cell.strip() for cell in cells] for _, cells in start if any(cells) and _has_data(cells)]
            # A separator that is merely a part of some cells leaves most lines whole.
            if lines and (usual := sorted(map(len, lines))[(len(lines) - 1) // 2]) > best[0]:
                best = usual, next((cells for cells in lines if 2 * sum(map(bool, cells)) > usual), lines[0])
    return table_in(path, text, best[1].__eq__) if best[0] else None


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    return ((reader.line_num, cells) for cells in reader)


def _has_data(cells: list[str]) -> bool:
    """Empty lines and comments have none. A path may begin with #, so a comment has a space after it or is alone."""
    return any(cells) and not (cells[0].startswith("# ") or (cells[0].startswith("#") and not any(cells[1:])))


def _check_quotes(path: Path, lines: list[tuple[int, list[str]]], delimiter: str) -> None:
    """Refuse a quote that was left open, which makes later rows a part of one cell. `lines` starts with the header."""
    separators = max(len(lines[0][1]) - 1, 1)
    for (before, _), (line, cells) in itertools.pairwise(lines):
        swallowed = [part for cell in cells for part in cell.splitlines()[1:]] if line > before + 1 else ()
        if any(re.search(r"\w\.[a-zA-Z]{3,4}\b", p) or p.count(delimiter) >= separators > 1 for p in swallowed):
            raise UsageError(
                f"Line {before + 1} of {path} opens a quote that takes in later rows. Remove it, or close it."
            )
