"""Writes that leave either the whole new content or none of it."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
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


def make_folder(folder: Path) -> None:
    """Create `folder` if needed and prove that it can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".{secrets.token_hex(4)}.probe"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another one.") from error


@contextmanager
def sole_writer(out: Path, lock_file: Path) -> Iterator[None]:
    """Refuse other commands on the folder `out`. The lock ends with the process, however that ends."""
    make_folder(lock_file.parent)
    try:
        lock = FileLock(lock_file).acquire(timeout=0)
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


def write_file(path: Path, content: bytes, *, private: bool = False) -> None:
    """A `private` file can be read by its owner alone."""
    with replacing(path) as scratch:
        scratch.touch(0o600 if private else 0o666)
        scratch.write_bytes(content)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Create `folder` with `files` in it. Fails, changing nothing, if it exists and is not empty."""
    with replacing(folder) as scratch:
        scratch.mkdir()
        for name, content in files.items():
            (scratch / name).write_bytes(content)
