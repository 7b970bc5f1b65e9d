"""What a source holds, before any pixel is converted."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.image_files import decode_file
from lightning_wgt.data.readers.stored import Stored

UNLABELLED = "all"
"""The one class of images that are read without labels."""

SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

Label = str | tuple[str, ...]
"""A class's name, or in multi-label data the names of all that an image has."""


class Records:
    """The images of one split, each with its label."""

    labels: Sequence[Label]
    groups: Sequence[str] = ()
    """Each image's patient, if the source names them."""
    sites: Sequence[str] = ()
    twins: "Records | None" = None
    """The same records under a fixed seed, if the source draws them at random."""
    repeatable: bool = True
    """Whether these records can be recognised in another read of the source."""

    def load(self, index: int) -> Stored:
        raise NotImplementedError

    def describe(self, index: int) -> str:
        """Where a user finds this image, for an error message."""
        raise NotImplementedError


@dataclass
class FileRecords(Records):
    paths: list[Path] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    sites: list[str] = field(default_factory=list)

    def load(self, index: int) -> Stored:
        return decode_file(self.paths[index])

    def describe(self, index: int) -> str:
        return str(self.paths[index])


@dataclass
class Catalog:
    """`splits` opens a split on demand. `classes` spans all splits, so that labels stay aligned between them."""

    splits: dict[str, Callable[[], Records]]
    classes: list[str]
    skipped: list[Problem] = field(default_factory=list)
    """What was passed over."""
    faults: list[Problem] = field(default_factory=list)
    """Rows that cannot be used. Only an inspection goes on past them."""
    cells: Counter[str] = field(default_factory=Counter)
    """How many labels were `"empty"` or `"uncertain"`."""
    classes_are_given: bool = False
    """Whether the user named the classes, as the columns to read."""
    root: Path = field(default_factory=Path)
    """Where the paths of image files start."""


def opened(records: Records) -> Callable[[], Records]:
    return lambda: records


def class_name(text: str) -> str:
    """One spelling of a name, whichever way the file system composes its accents."""
    return unicodedata.normalize("NFC", text)


@lru_cache(2**12)
def spelling_key(text: str) -> str:
    """The same key for all ways in which people and spreadsheets write a value: Cat and cat, or 7, 007 and 7.0."""
    text = " ".join(unicodedata.normalize("NFKC", text).split()).rstrip(".") or text
    whole = re.fullmatch(r"0*(\d+?)(?:[.,]0{1,2})?", text)
    return whole[1] if whole else text.casefold()
