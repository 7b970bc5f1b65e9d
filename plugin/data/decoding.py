"""Decoding every image of a split once, so that whatever is wrong shows before any budget is spent."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.console import progress
from lightning_wgt.data.decoder import Decoder, Facts
from lightning_wgt.data.images import LazyPixels, Pixels, RoundedPixels, as_floats
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pixel_cache import FEWEST_FILES, CachedImage, MappedImages, PixelCache, key_of
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.catalog import FileRecords, Records
from lightning_wgt.errors import UsageError
from lightning_wgt.processes import cores, in_parallel

BYTES_KEPT_IN_MEMORY = 2**30
_BYTES_IN_A_JOB, _FEWEST_IN_A_JOB, _MOST_IN_A_JOB, _JOBS_FOR_EACH_CORE = 2**25, 16, 256, 16

Origin = tuple[Path, str]
"""The source and the split, by which a pixel cache is named."""
Outcome = tuple[Facts | Problem, Pixels | CachedImage | None]
"""What became of a record, and its pixels or their place in the cache."""


class _Job(NamedTuple):
    decoder: Decoder
    indices: Sequence[int]
    sides: tuple[int, ...] | None
    """Only images of this height and width are kept, so a few huge ones among small ones take no room."""
    cache: PixelCache | None
    keys: Sequence[str]


def _run(job: _Job) -> list[Outcome]:
    outcomes: list[Outcome] = [
        (found, pixels if pixels is not None and pixels.shape[1:] == job.sides else None)
        for found, pixels in map(job.decoder.examine, job.indices)
    ]
    if job.cache is None:
        return outcomes
    keyed: list[Any] = [(key, *outcome) for key, outcome in zip(job.keys, outcomes, strict=True)]
    entries = job.cache.add([image for image in keyed if image[2] is not None])
    return [(found, entries.get(key)) for key, found, _ in keyed]


def decode_each(
    decoder: Decoder, origin: Origin | None, *, in_memory: bool
) -> Generator[tuple[int, Outcome], None, None]:
    """Every record once: those that the cache holds, and then the others in their order. Close it when done."""
    records, count = decoder.records, len(decoder.records.labels)
    for index in range(count):  # The first usable image tells how much room all will take.
        first, sample = decoder.examine(index)
        if sample is not None:
            break
        yield index, (first, None)
    else:
        return
    cache, keys, wanted = None, dict[int, str](), range(index, count)
    if isinstance(records, FileRecords) and origin is not None:
        cache = PixelCache.open(*origin, decoder.options, records.paths, sample.nbytes)
        keys = {index: key_of(records.files_of(index)) for index in wanted} if cache else {}
    is_kept = cache is not None or (in_memory and count * sample.nbytes <= BYTES_KEPT_IN_MEMORY)
    with cache.locked() if cache else nullcontext():
        stored = cache.entries(list(keys.values())) if cache else {}
        yield from ((index, (stored[key].facts, stored[key])) for index, key in keys.items() if key in stored)
        missing = [index for index in wanted if keys.get(index) not in stored]
        step = min(max(len(missing) // (_JOBS_FOR_EACH_CORE * cores()), _FEWEST_IN_A_JOB), _MOST_IN_A_JOB)
        step = max(min(step, _BYTES_IN_A_JOB // sample.nbytes), 1)
        sides = sample.shape[1:] if is_kept else None
        jobs = [
            _Job(*_only(decoder, part), sides, cache, [keys.get(index, "") for index in part])
            for part in (missing[start : start + step] for start in range(0, len(missing), step))
        ]
        is_slow = isinstance(records, FileRecords) and len(missing) >= FEWEST_FILES
        with in_parallel(_run, jobs) if is_slow else nullcontext(map(_run, jobs)) as results:
            yield from zip(missing, progress(_flat(results), "Reading images", len(missing)), strict=True)


def _only(decoder: Decoder, indices: list[int]) -> tuple[Decoder, Sequence[int]]:
    """A job may travel to another process, so it carries the paths of its own files alone."""
    if not isinstance(records := decoder.records, FileRecords):
        return decoder, indices
    return replace(decoder, records=records.part(indices)), range(len(indices))


def _flat(results: Iterator[list[Outcome]]) -> Iterator[Outcome]:
    try:
        yield from chain.from_iterable(results)
    except BrokenExecutor as error:
        raise UsageError(
            "A process died while it decoded images, for lack of memory or on a damaged file. What is cached is kept, "
            "so try again."
        ) from error


def decode_all(
    records: Records, options: ReadOptions, origin: Origin | None = None
) -> tuple[Pixels | LazyPixels, list[Facts]]:
    """The pixels and the facts of a split, all of whose images must be usable and of one form."""
    decoder, count = Decoder(records, options), len(records.labels)
    facts: dict[int, Facts] = {}
    entries: dict[int, CachedImage] = {}
    memory = _Memory(count)
    load: Callable[[int], Pixels] = decoder
    with closing(decode_each(decoder, origin, in_memory=True)) as outcomes:
        for index, (found, pixels) in outcomes:
            if isinstance(found, Problem):
                raise UsageError(f"Cannot use {found} `lightning-wgt inspect` lists all such faults.")
            if not facts:
                first_index, first = index, found
            is_fixed = options.size is None or first.depth
            if found.shape[1:] != first.shape[1:] or (found.channels != first.channels and is_fixed):
                raise UsageError(
                    f"{records.describe(index)} is {found.form}, but {records.describe(first_index)} is {first.form}. "
                    "Give all images one form with size= and channels= (--size, --channels)."
                )
            if found.channels != first.channels:
                break
            facts[index] = found
            if isinstance(pixels, CachedImage):
                entries[index] = pixels
            else:
                memory.add(index, pixels)
            if len(entries) == count:  # The cache is still held here, so no other run can remove it first.
                load = MappedImages([entries[index] for index in range(count)], decoder)
    if len(facts) < count:
        # With size= the user has asked for one form, so a colour image among grey ones makes them all colour.
        del memory
        return decode_all(records, replace(options, channels=3), origin)
    held = LazyPixels(load, count, first.shape) if memory.pixels is None else memory.pixels
    ordered = [facts[index] for index in range(count)]
    was_rounded = np.array([image.was_rounded for image in ordered])
    return RoundedPixels(held, was_rounded, decoder.unrounded) if was_rounded.any() else held, ordered


class _Memory:
    """Holds a split's images in the widest of their types, and gives up if that would pass the limit."""

    def __init__(self, count: int) -> None:
        self.pixels: NDArray[Any] | None = None
        self._count, self._has_given_up = count, False

    def add(self, index: int, image: Pixels | None) -> None:
        if image is None or self._has_given_up or self._count * image.nbytes > BYTES_KEPT_IN_MEMORY:
            self.pixels, self._has_given_up = None, True
            return
        if self.pixels is None:
            self.pixels = np.zeros((self._count, *image.shape), image.dtype)
        if image.itemsize > self.pixels.itemsize:
            self.pixels = _widened(self.pixels, image.dtype)
        self.pixels[index] = _widened(image, self.pixels.dtype)


def _widened(pixels: NDArray[Any], dtype: np.dtype[Any]) -> Pixels:
    """The same greys exactly, since 255 times 257 is 65,535."""
    if pixels.dtype == dtype:
        return pixels
    return as_floats(pixels) if dtype.kind == "f" else pixels * np.uint16(257)
