"""Decoded images on disk, which later runs and other ranks map into memory. They are as private as their files.

A split has one folder of shards. A shard is written whole or not at all, and never changed: one line of JSON with each
image's key and facts, and then their pixels. The key follows from a file's path, size and times.
"""

import hashlib
import json
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from lightning_wgt.common import console
from lightning_wgt.common.files import replacing
from lightning_wgt.data.decoder import Facts
from lightning_wgt.data.images import Pixels
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.errors import UsageError, notify

FORMAT = 1
"""A part of each folder's name, so another version never reads these shards. It must also change with the decoding."""
FEWEST_FILES = 64
"""Fewer are decoded so quickly that a second copy of them is kept only on request."""
CURE = "Choose another folder with pixel_cache= (--pixel-cache FOLDER), or switch it off (--pixel-cache off)."


class Entry(NamedTuple):
    facts: Facts
    shard: str
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.facts.shape) * self.facts.itemsize

    def pixels_in(self, content: NDArray[np.uint8]) -> Pixels:
        return content[self.start : self.end].view(f"<u{self.facts.itemsize}").reshape(self.facts.shape)


def key_of(file: Path) -> str:
    """The time of the last change to the inode also moves when a copy restores the time of modification."""
    try:
        status = file.stat()
    except OSError:  # Decoding the file says what is wrong with it.
        return ""
    text = f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return hashlib.blake2b(os.fsencode(text), digest_size=16).hexdigest()


class PixelCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def open(cls, source: Path, split: str, options: ReadOptions, files: int, bytes_each: int) -> "PixelCache | None":
        """None if the images are to be read without a cache. That gives the same pixels."""
        place = options.pixel_cache
        if place is False:
            return None
        try:
            folder = _root(place) / _name(source, split, options)
            is_new = not folder.exists()
            if is_new and place is None and files < FEWEST_FILES:
                return None
            for own in (folder.parent, folder):
                own.mkdir(0o700, parents=True, exist_ok=True)
            (folder / "lock").touch(0o600)
            missing = files * bytes_each - sum(shard.stat().st_size for shard in folder.glob("*.shard"))
            # A cache that nobody asked for must not fill the disk.
            if missing > shutil.disk_usage(folder).free / (2 if place is None else 1):
                raise OSError(f"{folder.parent} lacks room for {missing / 2**30:.1f} GiB, or else set a smaller size=")
        except (OSError, RuntimeError) as error:
            if place is not None:
                raise UsageError(f"The pixel cache cannot be used: {error}. {CURE}") from error
            notify(f"Going on without a pixel cache, which is slower: {error}. {CURE}")
            return None
        if is_new and place is None:
            notify(f"Keeping a private copy of the decoded {split} images in {folder}. {CURE}")
        return cls(folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.folder / "lock", mode=0o600)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            console.say(f"Waiting for another process, which decodes the same images into {self.folder}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def entries(self, keys: Sequence[str]) -> dict[str, Entry]:
        """What is stored for these keys. All else is deleted, so a changed or removed file leaves no pixels behind."""
        wanted, found = set(keys), dict[str, Entry]()
        for shard in list(self.folder.glob("*.shard")):
            own = _entries_in(shard)
            current = {key: entry for key, entry in own.items() if key in wanted and key not in found}
            if not own or len(current) < len(own):
                content = _mapped(str(shard))
                current = self.add([(key, entry.facts, entry.pixels_in(content)) for key, entry in current.items()])
                with suppress(OSError):  # Windows keeps a file that another run has mapped.
                    shard.unlink()
            found |= current
        for unfinished in self.folder.glob(".*.partial"):
            unfinished.unlink(missing_ok=True)
        return found

    def add(self, images: Sequence[tuple[str, Facts, Pixels]]) -> dict[str, Entry]:
        if not images:
            return {}
        shard = self.folder / f"{secrets.token_hex(8)}.shard"
        try:
            with replacing(shard) as scratch:
                scratch.touch(0o600)
                with scratch.open("wb") as file:
                    file.write(json.dumps([[key, *facts] for key, facts, _ in images]).encode() + b"\n")
                    for _, _, pixels in images:
                        file.write(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data)
        except OSError as error:
            raise UsageError(f"Cannot write the pixel cache {self.folder}: {error.strerror}. {CURE}") from error
        return _entries_in(shard)


class MappedImages:
    """Gives an image by its index. If its shard is gone when another process wants to map it, `decode` is asked."""

    def __init__(self, entries: Sequence[Entry], decode: Callable[[int], Pixels]) -> None:
        self._entries, self._decode = entries, decode
        self._contents: dict[str, NDArray[np.uint8]] = {}
        for shard in {entry.shard for entry in entries}:
            with suppress(OSError, RuntimeError):
                self._contents[shard] = _mapped(shard)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedImages, (self._entries, self._decode)

    def __call__(self, index: int) -> Pixels:
        entry = self._entries[index]
        content = self._contents.get(entry.shard)
        return self._decode(index) if content is None else entry.pixels_in(content)


def _root(place: bool | str | None) -> Path:
    if isinstance(place, str):
        return Path(place).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightning-wgt", "pixels").absolute()


def _name(source: Path, split: str, options: ReadOptions) -> str:
    # Hosts that share a home folder may each have other images at one path, and the folder's inode tells them apart.
    inode = (source if source.is_dir() else source.parent).stat().st_ino
    pixel_options = options.size, options.channels, options.intensity_range
    identity = ascii([FORMAT, str(source.resolve()), inode, options.image_root, split, pixel_options])
    return f"{split}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _entries_in(shard: Path) -> dict[str, Entry]:
    """None if the shard is damaged, so that its images are decoded again."""
    entries, name = {}, str(shard)
    try:
        with shard.open("rb") as file:
            rows, start = json.loads(file.readline()), file.tell()
        for key, *facts in rows:
            entry = entries[key] = Entry(Facts(*facts), name, start)
            start = entry.end
    except (OSError, ValueError, TypeError):
        return {}
    return entries if start == shard.stat().st_size else {}


def _mapped(shard: str) -> NDArray[np.uint8]:
    """NumPy's own maps each keep a file open, and a large split has more shards than a process may have open."""
    return torch.from_file(shard, shared=False, size=Path(shard).stat().st_size, dtype=torch.uint8).numpy()
