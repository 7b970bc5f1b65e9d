"""The folders of the pixel cache: which there are, which are in use, and removing those that are stale."""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout

from lightning_wgt.files import lock_at

FORMAT = 2
"""A part of each folder's name, so another version never reads these shards. It must also change with the decoding."""
ABOUT, IN_USE, LOCK = "about.json", "in-use", "lock"
DAYS_KEPT = 30
_ROOT_LOCK = ".lightning-wgt.lock"
_FOLDER = re.compile(r"(train|val|test)-[0-9a-f]{16}")
_FILE = re.compile(rf"\.?([0-9a-f]{{16}}\.shard|{ABOUT})(\.[0-9a-f]{{8}}\.partial)?|{IN_USE}|{LOCK}")


class About(NamedTuple):
    source: str
    images: str
    """The folder of the split's first file, since a manifest can outlive its images."""
    options: dict[str, Any]
    format: int = FORMAT


class Copy(NamedTuple):
    """The decoded images of one split."""

    folder: Path
    about: About | None
    """None if it is damaged, or of the first format."""
    bytes: int
    idle_days: float

    def __str__(self) -> str:
        origin = f"{self.about.source} {json.dumps(self.about.options)}" if self.about else "an earlier version"
        return f"{self.folder.name}: {self.bytes / 1e6:,.1f} MB, last used {self.idle_days:.0f} days ago, of {origin}"

    def is_stale(self, latest: About | None = None) -> bool:
        """`latest` is what is being read now."""
        if self.about is None or self.idle_days > DAYS_KEPT:
            return True
        is_replaced = latest is not None and latest.source == self.about.source and latest.options != self.about.options
        return is_replaced or not all(map(os.path.exists, (self.about.source, self.about.images)))


def root_of(place: bool | str | None) -> Path:
    if isinstance(place, str):
        return Path(place).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightning-wgt", "pixels").absolute()


def take(folder: Path) -> int:
    """Create a folder if needed, and keep it from being removed until the descriptor that is returned is closed."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    with lock_at(folder.parent / _ROOT_LOCK):
        folder.mkdir(0o700, exist_ok=True)
        (folder / IN_USE).touch(0o600)
        return _locked(folder / IN_USE, shared=True)


def remove(root: Path, is_unwanted: Callable[[Copy], bool]) -> list[Copy]:
    """Delete the unwanted copies that no run is using, and return all that are left."""
    if not _copies_in(root):
        return []
    with lock_at(root / _ROOT_LOCK):
        for copy in filter(is_unwanted, _copies_in(root)):
            with suppress(OSError, Timeout):  # It is in use, or the user has put other files into it.
                os.close(_locked(copy.folder / IN_USE, shared=False))
                lock_at(copy.folder / LOCK).acquire(timeout=0).lock.release()  # The first format has only this one.
                for file in _own_files(copy.folder):
                    file.unlink()
                copy.folder.rmdir()
        return _copies_in(root)


def _locked(file: Path, *, shared: bool) -> int:
    """filelock has no shared locks. Windows has none either, but refuses to delete a file that is mapped."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
    return descriptor


def _copies_in(root: Path) -> list[Copy]:
    copies = []
    for folder in sorted(root.glob("*-*")):
        with suppress(OSError):  # Another run is changing it.
            if _FOLDER.fullmatch(folder.name) and not folder.is_symlink() and (files := _own_files(folder)):
                found = [file.stat() for file in files]
                idle = (time.time() - max(own.st_mtime for own in found)) / 86_400
                copies.append(Copy(folder, _about(folder), sum(own.st_size for own in found), idle))
    return copies


def _own_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if _FILE.fullmatch(file.name)]


def _about(folder: Path) -> About | None:
    try:
        return About(**json.loads((folder / ABOUT).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
