"""Each image has one number, such as an age. A model has one output, which is that number in its own unit."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.base import ArrayLabels, Measure, Task
from lightning_wgt.tasks.names import Label, RowError
from lightning_wgt.tasks.scores import resampled

LARGEST = 1e12


class Regression(Task):
    key, name, gives_classes, one_class_each, dtype = "regression", "regression", False, True, np.float32
    ranking = Measure("mae", "mean error", ".4g", lower_is_better=True)
    class_score, activation = "", ""
    legend = "Mean error: how far a prediction lies from the true number, on average and in that number's unit."

    def label_in_cell(self, cell: str, given: Collection[str]) -> Label:
        if re.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}", cell):
            raise RowError(f"has {cell!r}", "that could be a fraction or a thousand. Write it with a point, or without")
        try:
            value = float(cell.replace("−", "-").replace(",", "."))
        except ValueError:
            value = math.nan
        if not abs(value) <= LARGEST:
            raise RowError(
                f"has {cell!r}", f"that is no number up to {LARGEST:g}. Write one without a unit, or delete the line"
            )
        return repr(value)

    def label_of(self, names: Sequence[str]) -> Label:
        raise RowError("", "regression needs one column of numbers. Name one in columns= (--columns.label)")

    def labels_in_array(self, array: NDArray[Any], origin: str) -> ArrayLabels:
        if array.size != len(array) or array.dtype.kind not in "buif" or not (np.abs(array) <= LARGEST).all():
            raise UsageError(f"For regression, each image of {origin} needs one finite number as its label.")
        return ArrayLabels([repr(float(value)) for value in array.flatten()])

    def fixed_classes(self, target: str) -> list[str]:
        return [target or "value"]

    def encoded(self, numbers: Sequence[Sequence[int]], classes: int) -> NDArray[Any]:
        return np.array([number for (number,) in numbers], self.dtype)

    def as_items(self, labels: NDArray[Any]) -> Any:
        return torch.from_numpy(labels)

    def in_class(self, labels: NDArray[Any], number: int) -> NDArray[np.bool_]:
        return np.ones(len(labels), bool)

    def renumbered(self, labels: NDArray[Any], classes: Sequence[str], wanted: Sequence[str]) -> NDArray[Any]:
        if list(classes) != list(wanted):
            raise UsageError(f"These releases hold different numbers, {' and '.join(wanted)}. Combine those of one.")
        return labels

    def as_targets(self, labels: torch.Tensor, axes: int | None = None) -> torch.Tensor:
        return labels.flatten().float()

    def as_logits(self, output: torch.Tensor, images: torch.Tensor, classes: int | None) -> torch.Tensor:
        return output.reshape(images.shape[0], 1)

    def loss(self, logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        return (logits[:, 0] - labels).abs().mean()

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits

    def decided(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities[:, 0]

    def score_of_a_batch(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[str, torch.Tensor]:
        return "mae", self.loss(logits, labels)

    def scores(
        self, logits: torch.Tensor, labels: NDArray[Any], classes: Sequence[str], patients: NDArray[Any] | None
    ) -> dict[str, Any]:
        errors = (logits.double() - torch.from_numpy(labels)[:, None]).abs().nan_to_num(LARGEST, LARGEST)
        found = resampled(errors.numpy(), patients)[-1]
        assert found is not None
        return {"mae": found.value, "mae_interval": found.interval}

    def constant(self, targets: Iterable[torch.Tensor], classes: int) -> torch.Tensor:
        """The median, which no other constant beats on these records."""
        return torch.stack(list(targets)).median()[None]

    def membership_score(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return -(logits[:, 0] - labels).abs().clamp_min(1e-12).log()


def checked_range(given: Sequence[float] | None) -> list[float] | None:
    if given is None:
        return None
    ends = list(given) if isinstance(given, Sequence) else []
    if len(ends) != 2 or not all(isinstance(end, Real) for end in ends) or not -LARGEST <= ends[0] < ends[1] <= LARGEST:
        raise UsageError(f"target_range must be the lowest and then the highest value to expect, not {given!r}.")
    return list(map(float, ends))
