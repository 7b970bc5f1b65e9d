"""What a source holds, before any pixel is converted."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.images import Annotations, Mask
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.pixels import Stored
from lightning_wgt.data.problems import Problem, some_of
from lightning_wgt.data.readers.image_files import decode_file
from lightning_wgt.data.readers.volumes import read_volume
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.tasks.names import Label, class_name, names_in, spelling_key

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
    """The images of one split, each with its label."""

    labels: Sequence[Label]
    patients: Sequence[str] = ()
    """Each image's patient, if the source names them."""
    sites: Sequence[str] = ()
    twins: "Records | None" = None
    """The same records under a fixed seed, if the source draws them at random."""
    repeatable: bool = True
    """Whether these records can be recognised in another read of the source."""
    annotations: Annotations | None = None
    """Of a release. The probabilities are in the order of the catalog's classes."""
    masks: Sequence[Mask] | None = None
    """If they are not in files."""
    places: NDArray[np.int64] | None = None
    """Of a user's data module: each record's index among all of its records."""

    def load(self, index: int) -> Stored:
        raise NotImplementedError

    def describe(self, index: int) -> str:
        """Where a user finds this image, for an error message."""
        raise NotImplementedError


@dataclass
class FileRecords(Records):
    paths: list[Path] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    patients: list[str] = field(default_factory=list)
    sites: list[str] = field(default_factory=list)
    cells: list[Sequence[str]] = field(default_factory=list)
    """For prediction and scoring, each file's first row in a manifest."""
    aliases: dict[Path, list[Path]] = field(default_factory=dict)
    """All paths of each file that the source lists more than once."""
    more_channels: dict[Path, list[Path]] = field(default_factory=dict)
    """The further files of each volume that has one for each channel."""
    are_volumes: bool = False

    def load(self, index: int) -> Stored:
        return read_volume(self.files_of(index)) if self.are_volumes else decode_file(self.paths[index])

    def files_of(self, index: int) -> list[Path]:
        """All that a record is made from."""
        return [self.paths[index], *self.more_channels.get(self.paths[index], ())]

    def part(self, indices: list[int]) -> "FileRecords":
        """It may travel to another process, so it holds what these records need and no more."""
        paths = [self.paths[index] for index in indices]
        more = {path: self.more_channels[path] for path in paths if path in self.more_channels}
        return FileRecords(paths, more_channels=more, are_volumes=self.are_volumes)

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
    spelt: Mapping[str, Sequence[Label]] = field(default_factory=dict)
    """Each split's labels as they are written, if the class names follow from them."""
    header: Sequence[str] = ()
    """Of a manifest."""
    roles: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The places in `header` of the path, the label and so on."""
    unused_patient_column: str = ""
    """The header of a column that may name patients, and is not read."""
    repeats: int = 0
    """How often a file would count again in one guarantee. Only the old reading lets that happen."""
    objections: Mapping[str, str] = field(default_factory=dict)
    """Why no budget may be spent on it, as far as its reader knows."""
    has_files: bool = False
    """Whether its records are `FileRecords`, which are then open already."""
    target: str = ""
    """What the source calls its labels."""
    structures: Mapping[int, str] = field(default_factory=dict)
    """The names that the source gives to the values of its masks."""
    inferred: Sequence[str] = ()
    """The settings that its reader took from the private records."""


def opened(records: Records) -> Callable[[], Records]:
    return lambda: records


def numbered(
    labels: Sequence[Label], in_source: Sequence[str], options: ReadOptions, origin: str
) -> tuple[list[str], NDArray[Any]]:
    """The classes, and the labels as an `ImageSet` holds them. `in_source` are the classes of all splits."""
    if not options.labelled:
        return [UNLABELLED], np.zeros(len(labels), np.int64)
    if not options.target.gives_classes:
        try:
            return list(options.classes or in_source), np.array([float(str(label)) for label in labels], np.float32)
        except ValueError as error:
            raise UsageError(
                f"Regression needs a number for each image of {origin} ({error}). List them in a manifest."
            ) from error
    classes = list(options.classes or in_source)
    exact = {class_name(name): number for number, name in enumerate(classes)}
    if not any(name.isdecimal() for name in exact):
        # Numbered labels, as arrays have, index the given names.
        exact |= {str(number): number for number in range(len(classes))}
    in_any_spelling = {spelling_key(name): number for name, number in exact.items()}

    def number_of(name: str) -> int | None:
        return exact.get(class_name(name), in_any_spelling.get(spelling_key(name)))

    names = {label: names_in(label) for label in set(labels)}
    numbers = {name: number_of(name) for own in names.values() for name in own}
    if unknown := sorted(name for name, number in numbers.items() if number is None):
        # Some findings may be left out on purpose. A listed class that the source lacks points to a slip instead.
        if options.target.one_class_each or len(set(map(number_of, in_source)) - {None}) < len(classes):
            raise UsageError(f"{origin} has the class {unknown[0]!r}, which is not in classes={classes}. Add it.")
        notify(f"These classes of {origin} are not in classes=, and are left out: {some_of(unknown, 20)}.")
    known = {label: [n for name in own if (n := numbers[name]) is not None] for label, own in names.items()}
    return classes, options.target.encoded([known[label] for label in labels], len(classes))
