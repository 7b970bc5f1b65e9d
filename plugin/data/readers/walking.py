"""Listing the files below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from lightning_wgt.data import limits
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.names import in_natural_order

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}


def visible(folder: Path) -> list[Path]:
    """The folder's entries in natural order, without those that operating systems and editors leave behind."""
    return [folder / entry.name for entry in _entries(str(folder), ordered=True)]


def files_below(folder: Path, *, ordered: bool = True) -> Iterator[str]:
    """Links are followed, and a folder that several of them reach is listed once."""
    seen = set()

    def walk(own: str, depth: int) -> Iterator[str]:
        if depth > limits.FOLDER_DEPTH:
            raise UsageError(f"The folders below {folder} nest past the limit of {limits.FOLDER_DEPTH}. Flatten them.")
        status = Path(own).stat()
        if (identity := (status.st_dev, status.st_ino or own)) not in seen:
            seen.add(identity)
            for entry in _entries(own, ordered=ordered):
                yield from walk(entry.path, depth + 1) if os.path.isdir(entry) else [entry.path]  # noqa: PTH112

    return walk(str(folder), 0)


def _entries(folder: str, *, ordered: bool) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = {one.name: one for one in listing if one.name[0] != "." and one.name.lower() not in _SYSTEM_NAMES}
    return [entries[name] for name in (in_natural_order(entries) if ordered else entries)]
