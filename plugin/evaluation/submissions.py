"""Predictions that somebody has saved, as a table or as a folder of masks, and the images that they are for."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from lightning_wgt.data.problems import some_of
from lightning_wgt.data.readers.catalog import FileRecords
from lightning_wgt.data.readers.columns import positions
from lightning_wgt.data.readers.mask_files import MaskRecords, Value
from lightning_wgt.data.readers.table import read_text, table_in
from lightning_wgt.data.readers.walking import files_below
from lightning_wgt.data.structures import Structures
from lightning_wgt.errors import UsageError
from lightning_wgt.evaluation.mask_files import loaded
from lightning_wgt.tasks.names import class_name, spelling_key, tidied

_SUFFIX = re.compile(r"\.(nii\.gz|[a-z]{3,4})$")
_NAMES_SHOWN, _ROUNDING = 5, 0.05


class PredictionTable:
    """In the form that `predict` writes: a path, a label, and a probability for each class. Either may be left out."""

    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise UsageError(f"The predictions {file} do not exist. Check the path.")
        table = table_in(file, read_text(file), lambda cells: len(cells) > 1 and bool(positions(cells, "path")))
        if table is None or not table.rows:
            raise UsageError(f"{file} needs a header with path, label and each class, and a line for each image.")
        self._file, self._rows = file, table.rows
        path, label = (positions(table.header, name)[:1] for name in ("path", "label"))
        others = (place for place, cell in enumerate(table.header) if cell and place not in (*path, *label))
        # A column without any number holds remarks.
        self._places = [place for place in others if not all(math.isnan(_number(own[place])) for _, own in table.rows)]
        self.paths = [_as_meant(cells[path[0]]) for _, cells in table.rows]
        self.classes = [re.sub("^class (path|label)$", r"\1", _as_meant(table.header[n])) for n in self._places]
        self._labels = [_as_meant(cells[label[0]]) for _, cells in table.rows] if label else None
        if len(set(map(spelling_key, self.classes))) < len(self.classes):
            raise UsageError(f"{file} has two columns for one class. Keep one.")

    @property
    def likely_task(self) -> str:
        if self._labels is None:
            return "regression" if len(self.classes) == 1 else "classification"
        is_a_set = (not own or ("|" in own and own not in self.classes) for own in self._labels)
        return "multilabel" if any(is_a_set) and self.classes and not self._add_up() else "classification"

    def numbers(self, low: float = -math.inf, high: float = math.inf) -> torch.Tensor:
        """A column for each of the `classes`."""
        rows = [[_number(cells[place]) for place in self._places] for _, cells in self._rows]
        values = torch.tensor(rows, dtype=torch.float64)
        for row, column in (~(values.isfinite() & (low <= values) & (values <= high))).nonzero()[:1].tolist():
            (line, cells), kind = self._rows[row], "number" if low < 0 else "probability from 0 to 1"
            raise UsageError(
                f"Line {line} of {self._file} has {cells[self._places[column]]!r} for {self.classes[column]!r}, "
                f"which is no {kind}."
            )
        return values

    def chances(self, *, one_class_each: bool) -> torch.Tensor | None:
        if self.classes and one_class_each and not self._add_up():
            raise UsageError(
                f"The probabilities of {some_of(self.classes, _NAMES_SHOWN)} in {self._file} do not add up to 1 in "
                "every line. Give a column for each class, or add --multilabel if an image may have several."
            )
        return self.numbers(0, 1) if self.classes else None

    def answers(self, classes: Sequence[str], *, one_class_each: bool) -> torch.Tensor | None:
        """For each line and class, whether its label names that class."""
        if self._labels is None:
            return None
        numbers = {spelling_key(name): number for number, name in enumerate(classes)}
        found = torch.zeros(len(self._labels), len(classes), dtype=torch.int64)
        for row, cell in enumerate(self._labels):
            for name in [cell] if one_class_each else filter(None, map(tidied, re.split("[|;]", cell))):
                if spelling_key(name) not in numbers:
                    raise UsageError(
                        f"Line {self._rows[row][0]} of {self._file} has the label {name!r}, and the classes are "
                        f"{some_of(classes, 20)}."
                    )
                found[row, numbers[spelling_key(name)]] = 1
        return found

    def _add_up(self) -> bool:
        return bool(((self.numbers(0, 1).sum(dim=1) - 1).abs() <= _ROUNDING).all())


def _as_meant(cell: str) -> str:
    """`predict` puts an apostrophe before what a spreadsheet would take for a formula."""
    return re.sub(r"(^|[;\t\r\n])'(?=[\s\"]*[=+\-@])", r"\1", cell)


def _number(cell: str) -> float:
    try:
        return float(cell.replace("−", "-").replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return math.nan


def matched(
    given: Sequence[str], scored: Sequence[str], others: Sequence[str], origin: Path, notes: list[str]
) -> list[int]:
    """For each of the `scored` images, the number of its prediction. `others` are those of the source's other splits.

    Predictions may come from another machine, so their paths may all begin with one folder that the data's lack.
    """
    endings = defaultdict[tuple[str, ...], list[int]](list)
    for index, name in enumerate([*scored, *others]):
        for ending in _endings(name):
            endings[ending].append(index)
    fits: dict[int, tuple[int, tuple[str, ...]]] = {}
    for number, name in enumerate(given):
        own = _endings(name)
        ending = next((ending for ending in own if ending in endings), ())
        # Of several images that a short path fits, it means the one that is scored.
        fitting = [index for index in endings.get(ending, ()) if index < len(scored)] or endings.get(ending, [])[:1]
        if len(fitting) > 1 and len(ending) == len(own[0]):
            both = " or ".join(scored[index] for index in fitting[:2])
            raise UsageError(f"{origin} has a prediction for {name}, which could mean {both}. Give more of its path.")
        if len(fitting) == 1:
            fits[number] = fitting[0], own[0][: -len(ending)]
    start = max((starts := Counter(start for _, start in fits.values())), key=starts.__getitem__, default=())
    fits = {number: own for number, own in fits.items() if own[1] in (start, ())}
    claims = defaultdict[int, list[int]](list)
    for number, (index, _) in fits.items():
        claims[index].append(number)
    faults = {
        "has no prediction for": [name for index, name in enumerate(scored) if not claims[index]],
        "has two predictions for": [name for index, name in enumerate(scored) if len(claims[index]) > 1],
        "has extra predictions, for images that the data lacks:": [own for n, own in enumerate(given) if n not in fits],
    }
    if found := [f"{origin} {fault} {some_of(own, _NAMES_SHOWN)}." for fault, own in faults.items() if own]:
        raise UsageError(f"{' '.join(found)} Each image that is scored needs exactly one.")
    notes += [f"The paths differ at their start: {given[claims[0][0]]} was taken for {scored[0]}, and so on."] * bool(
        start
    )
    return [claims[index][0] for index in range(len(scored))]


def _endings(path: str) -> list[tuple[str, ...]]:
    """The longest comes first, and each with its suffix before the same without. A mask's suffix is not its image's."""
    path = re.sub(r"^(image \d+ of the \w+ split) of .*", r"\1", class_name(path).casefold())  # It is of an array.
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")] or [""]
    names = dict.fromkeys([parts[-1], _SUFFIX.sub("", parts[-1])])
    return [(*parts[start:-1], name) for start in range(len(parts)) for name in names]


class PredictedMasks:
    """A folder with a mask for each image, under the image's own name."""

    def __init__(
        self, folder: Path, images: FileRecords, others: Sequence[str], structures: Structures, notes: list[str]
    ) -> None:
        files = [Path(file) for file in files_below(folder) if _SUFFIX.search(str(file).casefold())]
        files = [file for file in files if file.suffix.lower() not in (".csv", ".txt", ".json")]
        numbers = matched(
            [str(file.relative_to(folder)) for file in files], list(map(str, images.paths)), others, folder, notes
        )
        self._records = MaskRecords([files[n] for n in numbers], are_volumes=images.are_volumes, images=images.paths)
        self._structures = structures

    def __getitem__(self, index: int) -> torch.Tensor:
        (places, values), structures = loaded(self._records, index), self._structures
        # `predict` saves a class's number in a palette, whose colours need not be those of the true masks.
        numbered = {str(value): number for number, value in enumerate(structures.written)}

        def class_of(value: Value) -> int:
            number = numbered.get(str(value).partition(" ")[0])
            return structures.classes_in([value], self._records.describe(index))[0] if number is None else number

        return torch.tensor(list(map(class_of, values)), dtype=torch.uint8)[places]
