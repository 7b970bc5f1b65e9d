"""From a manifest's cells to labels. A row's label depends on its own cells and the options, never on another row."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.tasks.names import (
    MISSING,
    Label,
    RowError,
    in_natural_order,
    names_in,
    spelling_key,
    tidied,
)

ANSWERS = {
    "": "empty",
    "-1": "uncertain",
    **dict.fromkeys(("1", "true", "yes", "y"), "positive"),
    **dict.fromkeys(("0", "false", "no", "n"), "negative"),
}
"""What a cell can say in a column that stands for one class."""


_MEASUREMENT = re.compile(r"[-+]?\d*[.,]?\d+ ?[a-zµ%]{0,6}")
_MOST_NUMBERS, _FEW_NUMBERS = 20, 5


def answer_key(cell: str) -> str:
    sign, rest = re.fullmatch(r"([-−–]?)(.*)", cell, re.DOTALL).groups()  # type: ignore[union-attr]
    return "-" * bool(sign) + spelling_key(re.sub(r"^([01])(\.0*)?[eE][-+]?0+$", r"\1", rest))  # As NumPy writes 1.


class LabelCells:
    """`headers` names one column of labels, or a column for each class."""

    def __init__(self, headers: Sequence[str], options: ReadOptions) -> None:
        if options.uncertain is not None and len(headers) == 1:
            raise UsageError(
                "uncertain= (--uncertain) needs a label column for each class, but there is only one, whose cells are "
                "read as class names. Name at least two in columns= (--columns.label), or leave it out."
            )
        self.counts = Counter[str]()
        self._headers, self._options, self._task = list(map(tidied, headers)), options, options.target
        self._given = set(map(spelling_key, options.classes or ()))
        self._known: dict[tuple[str, ...], tuple[Label | None, Counter[str]]] = {}

    def label(self, cells: tuple[str, ...]) -> Label | None:
        """None if the row is to be left out."""
        if cells not in self._known:
            self._known[cells] = self._from_answers(cells) if len(cells) > 1 else self._from_names(cells[0])
        label, counts = self._known[cells]
        if counts:
            self.counts.update(counts)
        return label

    def _from_names(self, cell: str) -> tuple[Label, Counter[str]]:
        label = self._task.label_in_cell(cell, self._given)
        for name in names_in(label):
            if spelling_key(name) in MISSING - self._given:
                raise RowError(
                    f"has {name!r}", "its label is missing. Fill it in, delete the line, or list that class in classes="
                )
        return label, Counter(["empty"] * (not cell))

    def _from_answers(self, cells: Sequence[str]) -> tuple[Label | None, Counter[str]]:
        answers, meaning = [ANSWERS.get(answer_key(cell), "") for cell in cells], self._options.uncertain
        for header, cell, answer in zip(self._headers, cells, answers, strict=True):
            if not answer:
                why = "its value is missing" if spelling_key(cell) in MISSING else "that is not 1, 0, -1 or empty"
                raise RowError(f"has {cell!r} under {header}", f"{why}. Correct it or delete the line")
            if answer == "uncertain" and meaning is None:
                raise RowError(
                    f"has -1 under {header}",
                    "that marks an uncertain finding. Say what it means with uncertain= (--uncertain): negative, "
                    "positive, or drop to leave such images out",
                )
        counts = Counter(answer for answer in answers if answer in ("empty", "uncertain"))
        if meaning == "drop" and "uncertain" in answers:
            return None, counts
        answers = [meaning or "" if answer == "uncertain" else answer for answer in answers]
        names = [header for header, answer in zip(self._headers, answers, strict=True) if answer == "positive"]
        return self._task.label_of(names), counts

    def classes(self, path: Path, labels: Iterable[Label]) -> list[str]:
        if len(self._headers) > 1:
            return self._headers
        counts = Counter(name for label in labels for name in names_in(label))
        classes = _one_spelling_each(path, counts)
        if not self._given and self._headers:
            _require_class_labels(f"The column {self._headers[0]} of {path}", self._headers[0], classes, counts.total())
        if not self._given:
            self._task.check_class_names(path, classes)
        return classes


def _one_spelling_each(path: Path, names: Iterable[str]) -> list[str]:
    variants = defaultdict(set)
    for name in names:
        variants[spelling_key(name)].add(name)
    if mixed := sorted(sorted(own) for own in variants.values() if len(own) > 1):
        notify(
            f"{path} spells labels in several ways, such as {mixed[0]}. They are one class, unless classes= lists both."
        )
    numbered = all(key.isdecimal() for key in variants)
    return in_natural_order(
        key if numbered and not _plainest(own).isdecimal() else _plainest(own) for key, own in variants.items()
    )


def _plainest(spellings: set[str]) -> str:
    """The shortest spelling, and among equally short ones that in lower case."""
    return min(spellings, key=lambda name: (len(name), name.swapcase()))


def _require_class_labels(origin: str, header: str, classes: Collection[str], images: int) -> None:
    """Class names are published with a release, so they must not be a person's age, measurement or id."""
    keys, count = set(map(spelling_key, classes)), len(classes)
    is_numeric = sum(bool(_MEASUREMENT.fullmatch(key)) for key in keys) > 0.9 * count
    is_numbering = sum(str(number) in keys for number in range(count + 1)) >= 0.9 * count
    has_many = count > _MOST_NUMBERS or count > max(_FEW_NUMBERS, images / 2)
    is_age = "age" in re.findall("[a-z]+", header.lower())
    if (is_numeric and has_many and (is_age or not is_numbering)) or _MOST_NUMBERS < count > 0.9 * images:
        raise UsageError(
            f"{origin} has {count:,} different values in {images:,} rows, which look like ages, measurements or ids "
            "and not like class labels. Class names are published. Choose another column with columns= "
            "(--columns.label), or group the values. If they are classes, list them in classes= (--classes)."
        )
