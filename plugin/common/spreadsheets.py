"""Tables that people will open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that looks like a formula, and some start a cell at a semicolon or a tab too."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)


def write_table(file: Path, rows: Iterable[Sequence[str]]) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace", newline="") as content:
        csv.writer(content).writerows(rows)
