"""What a source holds, before any pixel is converted."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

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


class Records:
    """The images of one split, each with its class name."""

    labels: Sequence[str]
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
    labels: list[str] = field(default_factory=list)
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
    skipped: list[tuple[Path, str]] = field(default_factory=list)
    """What was passed over, and why."""
    missing: list[str] = field(default_factory=list)
    """A message for each file that is listed but not there."""


def opened(records: Records) -> Callable[[], Records]:
    return lambda: records


def class_name(text: str) -> str:
    """One spelling of a name, whichever way the file system composes its accents."""
    return unicodedata.normalize("NFC", text)


def spelling_key(text: str) -> str:
    """The same key for all ways in which people and spreadsheets write a value: Cat and cat, or 7, 007 and 7.0."""
    text = " ".join(unicodedata.normalize("NFKC", text).split()).rstrip(".") or text
    whole = re.fullmatch(r"0*(\d+?)(?:[.,]0{1,2})?", text)
    return whole[1] if whole else text.casefold()
