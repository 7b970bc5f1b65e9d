"""Writes that leave either the whole new content or none of it.

A file can be read by its owner alone, unless the caller says that it is `public`. The umask then decides.
"""

import csv
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_wgt.errors import UsageError


def checksum_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def sync_folder(folder: Path) -> None:
    """Make a rename or a new file in `folder` survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(folder: Path, *, private: bool = False) -> None:
    """Create `folder` if needed and prove that it can be written to. Only the owner can enter a new `private` one."""
    try:
        folder.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
        probe = folder / f".{secrets.token_hex(4)}.probe"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another one.") from error


def lock_at(path: Path) -> FileLock:
    return FileLock(path, mode=0o600)


@contextmanager
def sole_writer(out: Path, lock_file: Path) -> Iterator[None]:
    """Refuse other commands on the folder `out`. The lock ends with the process, however that ends."""
    make_folder(lock_file.parent)
    try:
        lock = lock_at(lock_file).acquire(timeout=0)
    except Timeout as error:
        raise UsageError(f"Another run is writing to {out}. Wait for it, or choose another --out.") from error
    with lock:
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move the file or folder made there into place on success."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield scratch
        for file in filter(Path.is_file, scratch.iterdir() if scratch.is_dir() else [scratch]):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        scratch.replace(path)
        sync_folder(path.parent)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            scratch.unlink(missing_ok=True)


def write_file(path: Path, content: bytes, *, public: bool = False) -> None:
    with replacing(path) as scratch:
        _write(scratch, content, public)


def write_folder(folder: Path, files: Mapping[str, bytes], *, public: bool = False) -> None:
    """Create `folder` with `files` in it. Fails, changing nothing, if it exists and is not empty."""
    with replacing(folder) as scratch:
        scratch.mkdir(0o777 if public else 0o700)
        for name, content in files.items():
            _write(scratch / name, content, public)


def write_count(path: Path, count: int, *, public: bool = False) -> None:
    """For a number that only grows. It is overwritten in place, which is quick and never leaves the file empty."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666 if public else 0o600), "w") as file:
        file.write(f"{count}\n")


def read_count(path: Path) -> int:
    """0 if none was written."""
    try:
        return int(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return 0


def _write(path: Path, content: bytes, public: bool) -> None:
    path.touch(0o666 if public else 0o600)
    path.write_bytes(content)


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that looks like a formula, and some start a cell at a semicolon or a tab too."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)


def class_columns(classes: Sequence[str], others: Collection[str]) -> list[str]:
    """A header for each class. A class may itself have the name of one of the `others`, such as "label"."""
    return [as_text(f"class {name}" if name in others else name) for name in classes]


def write_table(file: Path, rows: Iterable[Sequence[str]]) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace", newline="") as content:
        csv.writer(content).writerows(rows)
