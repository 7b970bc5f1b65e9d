"""From the names that a source gives its images to class numbers, or to a vector for each image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.problems import some_of
from lightning_wgt.data.readers.catalog import UNLABELLED, Label, class_name, spelling_key
from lightning_wgt.errors import UsageError, notify


def numbered(
    labels: Sequence[Label], in_source: Sequence[str], options: ReadOptions, origin: str
) -> tuple[list[str], NDArray[Any]]:
    """The classes, and the labels as an `ImageSet` holds them. `in_source` are the classes of all splits."""
    if not options.labelled:
        return [UNLABELLED], np.zeros(len(labels), np.int64)
    classes = list(options.classes or in_source)
    exact = {class_name(name): number for number, name in enumerate(classes)}
    if not any(name.isdecimal() for name in exact):
        # Numbered labels, as arrays have, index the given names.
        exact |= {str(number): number for number in range(len(classes))}
    in_any_spelling = {spelling_key(name): number for name, number in exact.items()}

    def number_of(name: str) -> int | None:
        return exact.get(class_name(name), in_any_spelling.get(spelling_key(name)))

    names = {label: [label] if isinstance(label, str) else label for label in set(labels)}
    numbers = {name: number_of(name) for own in names.values() for name in own}
    if unknown := sorted(name for name, number in numbers.items() if number is None):
        # Some findings may be left out on purpose. A listed class that the source lacks points to a slip instead.
        if not options.multilabel or len(set(map(number_of, in_source)) - {None}) < len(classes):
            raise UsageError(f"{origin} has the class {unknown[0]!r}, which is not in classes={classes}. Add it.")
        notify(f"These classes of {origin} are not in classes=, and are left out: {some_of(unknown, 20)}.")
    if not options.multilabel:
        return classes, np.array([numbers[names[label][0]] for label in labels], np.int64)
    vectors = {label: np.zeros(len(classes), np.float32) for label in names}
    for label, own in names.items():
        vectors[label][[number for name in own if (number := numbers[name]) is not None]] = 1
    return classes, np.stack([vectors[label] for label in labels])
