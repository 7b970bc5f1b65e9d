"""Decoded images on disk, which later runs and other ranks map into memory. They are as private as their files.

A split has one folder of shards. A shard is written whole or not at all, and never changed: a line of JSON with each
image's key, checksum and facts, a line with that line's checksum, and then the pixels. The key follows from a file's
path, size and times.
"""

import hashlib
import json
import math
import os
import secrets
import shutil
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from lightning_wgt import console
from lightning_wgt.data import cache_folders
from lightning_wgt.data.decoder import Facts
from lightning_wgt.data.images import Pixels
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import write_file

FEWEST_FILES = 64
"""Fewer are decoded so quickly that a second copy of them is kept only on request."""
CURE = "Choose another folder with pixel_cache= (--pixel-cache FOLDER), or switch it off (--pixel-cache off)."


class CachedImage(NamedTuple):
    facts: Facts
    shard: str
    start: int
    checksum: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.facts.shape) * self.facts.itemsize

    def is_whole_in(self, content: NDArray[np.uint8]) -> bool:
        return zlib.crc32(content[self.start : self.end].data) == self.checksum

    def pixels_in(self, content: NDArray[np.uint8]) -> Pixels:
        return content[self.start : self.end].view(f"<u{self.facts.itemsize}").reshape(self.facts.shape)


def key_of(paths: Sequence[Path]) -> str:
    """The time of the last change to the inode also moves when a copy restores the time of modification."""
    try:
        files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
        states = [(file, file.stat()) for file in files]
    except OSError:  # Decoding the file says what is wrong with it.
        return ""
    text = "\n".join(f"{file} {own.st_size} {own.st_mtime_ns} {own.st_ctime_ns} {own.st_ino}" for file, own in states)
    return hashlib.blake2b(os.fsencode(text), digest_size=16).hexdigest()


class PixelCache:
    """While one exists, no other run removes its folder as stale."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        weakref.finalize(self, os.close, cache_folders.take(folder))

    @classmethod
    def open(
        cls, source: Path, split: str, options: ReadOptions, paths: Sequence[Path], bytes_each: int
    ) -> "PixelCache | None":
        """None if the images are to be read without a cache. That gives the same pixels."""
        place, files = options.pixel_cache, len(paths)
        if place is False:
            return None
        try:
            folder, about = cache_folders.root_of(place) / _name(source, split, options), _about(source, paths, options)
            cache_folders.remove(folder.parent, lambda copy: copy.folder != folder and copy.is_stale(about))
            is_new = not folder.exists()
            if is_new and place is None and files < FEWEST_FILES:
                return None
            cache = cls(folder)
            write_file(folder / cache_folders.ABOUT, json.dumps(about._asdict()).encode())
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
        return cache

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.folder / cache_folders.LOCK, mode=0o600)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            console.say(f"Waiting for another process, which decodes the same images into {self.folder}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def entries(self, keys: Sequence[str]) -> dict[str, CachedImage]:
        """What is stored for these keys. All else is deleted, so a changed or removed file leaves no pixels behind."""
        wanted, found = set(keys), dict[str, CachedImage]()
        for shard in list(self.folder.glob("*.shard")):
            own = _entries_in(shard)
            current = {key: entry for key, entry in own.items() if key in wanted and key not in found}
            if not own or len(current) < len(own):
                content = _mapped(str(shard))
                whole = {key: entry for key, entry in current.items() if entry.is_whole_in(content)}
                current = self.add([(key, entry.facts, entry.pixels_in(content)) for key, entry in whole.items()])
                with suppress(OSError):  # Windows keeps a file that another run has mapped.
                    shard.unlink()
            found |= current
        for unfinished in self.folder.glob(".*.shard.*.partial"):
            unfinished.unlink(missing_ok=True)
        return found

    def add(self, images: Sequence[tuple[str, Facts, Pixels]]) -> dict[str, CachedImage]:
        if not images:
            return {}
        shard = self.folder / f"{secrets.token_hex(8)}.shard"
        contents = [np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data for _, _, pixels in images]
        rows = [[key, zlib.crc32(own), *facts] for (key, facts, _), own in zip(images, contents, strict=True)]
        header = json.dumps(rows).encode() + b"\n"
        try:
            write_file(shard, b"".join([header, b"%d\n" % zlib.crc32(header), *contents]))
        except OSError as error:
            raise UsageError(f"Cannot write the pixel cache {self.folder}: {error.strerror}. {CURE}") from error
        return _entries_in(shard)


class MappedImages:
    """Gives an image by its index, from `decode` if its shard is gone or damaged.

    An image is checked when it is first used, so that a start need not read the whole cache.
    """

    def __init__(self, entries: Sequence[CachedImage], decode: Callable[[int], Pixels]) -> None:
        self._entries, self._decode = entries, decode
        self._is_checked = np.zeros(len(entries), dtype=bool)
        self._contents: dict[str, NDArray[np.uint8]] = {}
        with suppress(OSError):
            self._in_use = PixelCache(folder) if (folder := Path(entries[0].shard).parent).exists() else None
        for shard in {entry.shard for entry in entries}:
            with suppress(OSError, RuntimeError):
                self._contents[shard] = _mapped(shard)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedImages, (self._entries, self._decode)

    def __call__(self, index: int) -> Pixels:
        entry = self._entries[index]
        if (content := self._contents.get(entry.shard)) is None:
            return self._decode(index)
        if not self._is_checked[index] and not entry.is_whole_in(content):
            notify(f"{entry.shard} is damaged, so its images are decoded again.")
            with suppress(OSError):  # The next read then makes it anew.
                Path(entry.shard).unlink()
            return self._decode(index)
        self._is_checked[index] = True
        return entry.pixels_in(content)


def _about(source: Path, paths: Sequence[Path], options: ReadOptions) -> cache_folders.About:
    # A mix of grey and colour is read first without `channels` and then with 3, so those must not replace each other.
    values: dict[str, Any] = {
        "size": options.size,
        "grey": options.channels == 1,
        "intensity_range": options.intensity_range,
    }
    values |= {"image_root": options.image_root, "old_reading": options.old_reading}
    given = json.loads(json.dumps({name: value for name, value in values.items() if value}))
    return cache_folders.About(str(source.resolve()), str(paths[0].absolute().parent), given)


def _name(source: Path, split: str, options: ReadOptions) -> str:
    # Hosts that share a home folder may each have other images at one path, and the folder's inode tells them apart.
    inode = (source if source.is_dir() else source.parent).stat().st_ino
    pixel_options = options.size, options.channels, options.intensity_range, options.old_reading
    identity = ascii([cache_folders.FORMAT, str(source.resolve()), inode, options.image_root, split, pixel_options])
    return f"{split}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _entries_in(shard: Path) -> dict[str, CachedImage]:
    """None if the shard is damaged, so that its images are decoded again."""
    entries, name = {}, str(shard)
    try:
        with shard.open("rb") as file:
            header, checksum, start = file.readline(), int(file.readline()), file.tell()
        for key, own, *facts in json.loads(header) if zlib.crc32(header) == checksum else ():
            entry = entries[key] = CachedImage(Facts(*facts), name, start, own)
            start = entry.end
    except (OSError, ValueError, TypeError):
        return {}
    return entries if start == shard.stat().st_size else {}


def _mapped(shard: str) -> NDArray[np.uint8]:
    """NumPy's own maps each keep a file open, and a large split has more shards than a process may have open."""
    return torch.from_file(shard, shared=False, size=Path(shard).stat().st_size, dtype=torch.uint8).numpy()
