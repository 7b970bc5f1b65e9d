"""Which class each value of a source's masks stands for. Like class names, the structures are public settings."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_wgt.data import limits
from lightning_wgt.data.images import Mask, MaskSource, Pixels, fingerprint
from lightning_wgt.data.readers.mask_files import WHITE, MaskRecords, Value
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.segmentation import BACKGROUND

_NAMES_OF_THE_BACKGROUND = (BACKGROUND, "bg", "0")


@dataclass(frozen=True)
class Structures:
    classes: list[str]
    """The background comes first."""
    numbers: Mapping[Value, int]
    """The class of each value. A palette's entries go by their colours."""
    written: list[int]
    """What a predicted mask holds for each class."""
    is_inferred: bool

    @classmethod
    def of(
        cls, masks: Mapping[str, Sequence[Value]], given: Sequence[str] | None, named: Mapping[int, str]
    ) -> "Structures":
        """`masks` has the values of each training mask. `given` is the option `classes`, and `named` the source's."""
        names = [
            name for place, name in enumerate(given or ()) if place or name.lower() not in _NAMES_OF_THE_BACKGROUND
        ]
        lists_values = bool(names) and all(re.fullmatch(r"\d+|#[0-9a-fA-F]{6}", name) for name in names)
        found = _found_in(masks, [] if not lists_values else names)
        are_numbers = all(isinstance(value, int) and value != WHITE for value in found.values())
        if lists_values:
            listed: list[Value] = [int(name) if name.isdecimal() else name.lower() for name in names]
        elif not names and named:
            listed, names = [*sorted(named)], [named[value] for value in sorted(named)]
        elif names and are_numbers and max(map(int, found.values()), default=0) <= len(names):
            listed = list(range(1, len(names) + 1))
        else:
            listed = sorted(set(found.values()), key=lambda value: (isinstance(value, str), value))
            if names and len(names) != len(listed):
                raise UsageError(f"The masks hold the values {listed}, and classes= names {len(names)}. Name each.")
            names = names or [str(1 if listed == [WHITE] else value) for value in listed]
            return cls._with(names, listed, found, is_inferred=True)
        return cls._with(names, listed, found, is_inferred=False)

    @classmethod
    def _with(
        cls, names: list[str], listed: list[Value], found: dict[Value, Value], *, is_inferred: bool
    ) -> "Structures":
        if not 0 < len(listed) <= limits.STRUCTURES:
            raise UsageError(
                f"The training masks hold {len(listed)} structures, and 1 to {limits.STRUCTURES} are needed."
            )
        numbers: dict[Value, int] = {0: 0} | {value: place for place, value in enumerate(listed, 1)}
        numbers |= {1: 1, WHITE: 1} if listed in ([1], [WHITE]) else {}
        numbers |= {value: numbers[meant] for value, meant in found.items() if meant in numbers}
        are_numbers = all(isinstance(value, int) and value != WHITE for value in listed)
        written: Any = [0, *listed] if are_numbers else list(range(len(listed) + 1))
        return cls([BACKGROUND, *names], numbers, written, is_inferred)

    def classes_in(self, values: Sequence[Value], file: str) -> list[int]:
        if unknown := [value for value in map(_colour_of, values) if value not in self.numbers]:
            raise UsageError(
                f"Cannot use {file}: it has the value {unknown[0]}, which is none of the structures "
                f"{', '.join(self.classes[1:])}. Correct the mask, or list all values in classes= (--classes)."
            )
        return [self.numbers[_colour_of(value)] for value in values]


def _colour_of(value: Value) -> Value:
    return value.rpartition(" ")[2] if isinstance(value, str) else value


def _found_in(masks: Mapping[str, Sequence[Value]], listed: Sequence[str]) -> dict[Value, Value]:
    """Each value that is no background, and what it means. A palette's colour means its place there.

    No mask may change what another one means, so masks that disagree are refused, unless their values are `listed`.
    """
    places: dict[Value, set[str]] = {}
    for value in {value for values in masks.values() for value in values} - {0}:
        places.setdefault(_colour_of(value), set()).add(str(value).rpartition(" ")[0])
    numbers = [next(iter(own)) for own in places.values() if len(own) == 1]
    if any(name.startswith("#") for name in listed):
        return {value: value for value in places}
    if any(own != {""} for own in places.values()):
        if len(set(numbers) - {"", "0"}) != len(places):
            raise UsageError(
                "Some masks have a palette, and others have none or another. Save them all alike, or list the colours "
                f"of the structures in classes= (--classes). They hold {', '.join(sorted(map(str, places))[:20])}."
            )
        return dict(zip(places, map(int, numbers), strict=True))
    is_one_structure = places.keys() == {1, WHITE} and len(listed) < 2
    if is_one_structure and (both := [name for name, own in masks.items() if {1, WHITE} <= set(own)]):
        raise UsageError(
            f"{both[0]} has both 1 and 255. If those are two structures, set classes=[1, 255] (--classes)."
        )
    return {value: 1 if is_one_structure else value for value in places}


class MaskFiles(MaskSource):
    """The masks of one split. `pixels` holds places in each mask's own list of classes."""

    def __init__(
        self, records: MaskRecords, pixels: Any, classes: list[list[int]], hashes: Sequence[int], written: list[int]
    ) -> None:
        self._records, self._pixels, self._classes, self._hashes, self.written = (
            records,
            pixels,
            classes,
            hashes,
            written,
        )

    def masks(self) -> list[Mask]:
        keys = (fingerprint(f"{own} {classes}") for own, classes in zip(self._hashes, self._classes, strict=True))
        return [Mask(self, index, key) for index, key in enumerate(keys)]

    def at(self, index: int) -> torch.Tensor:
        places: Pixels = self._pixels[np.array([index])][0, 0]
        return self._numbered(index, places if places.dtype == np.uint8 else np.rint(places * 255))

    def as_saved(self, index: int) -> torch.Tensor:
        return self._numbered(index, self._records.load(index).values[0])

    def _numbered(self, index: int, places: Any) -> torch.Tensor:
        return torch.from_numpy(np.array(self._classes[index], np.uint8)[places.astype(np.uint8)])


def witnesses_of(structures: Structures, classes: Mapping[int, list[int]], describe: Callable[[int], str]) -> Any:
    """For each structure that was read off the masks, the records that hold it."""
    found = {}
    for number, name in enumerate(structures.classes[1:] if structures.is_inferred else (), 1):
        records = [index for index, own in classes.items() if number in own]
        found["classes", f"The structure {name!r}, as in {describe(records[0])},"] = {"train": records}
    return found
