"""All that the rest of the package needs to know about a kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.names import Label


class ArrayLabels(NamedTuple):
    labels: Sequence[Label]
    columns: int = 0
    """The number of classes, if the array has a column for each. Otherwise its values tell the classes."""


class Measure(NamedTuple):
    key: str
    """In `results.json`."""
    title: str
    form: str = ".1%"
    lower_is_better: bool = False

    def shown(self, value: float) -> str:
        return format(value, self.form)

    @property
    def header(self) -> str:
        return self.title[0].upper() + self.title[1:] + " %" * (self.factor > 1)

    @property
    def factor(self) -> int:
        """On a chart."""
        return 100 if self.form.endswith("%") else 1


ACCURACY, BALANCED_ACCURACY = Measure("accuracy", "accuracy"), Measure("balanced_accuracy", "balanced accuracy")
AUROC = Measure("auroc", "AUROC")


@dataclass(frozen=True)
class Task(ABC):
    """A task holds no state, so two objects of one kind are equal.

    A `Label` is one record's target as a source names it. `labels` are the targets of many records as numbers, with
    the records along the first axis. `logits` are a model's outputs for them.
    """

    key: ClassVar[str]
    """As `task=` takes it."""
    name: ClassVar[str]
    gives_classes: ClassVar[bool] = True
    """Whether a model's answer for a record is its classes."""
    has_masks: ClassVar[bool] = False
    """Whether the target is a mask. `labels` then say only which classes each mask holds."""
    one_class_each: ClassVar[bool]
    """Whether every record, or every pixel of a mask, has exactly one label."""
    dtype: ClassVar[type[np.generic]]
    """Of `labels`."""

    ranking: ClassVar[Measure]
    """The score that chooses the best model, and that charts show."""
    other_measures: ClassVar[Sequence[Measure]] = ()
    """Those that a table shows beside it."""
    class_score: ClassVar[str]
    """The key of the score that is shown for each class."""
    legend: ClassVar[str]
    """Explains the scores under the table in the terminal."""
    activation: ClassVar[str]
    """The name of the function in `probabilities`, for a model's card."""

    def require_among(self, supported: Collection["Task"], method: str, cure: str = "") -> None:
        """The one place where a `method` refuses a task that it does not support."""
        if self not in supported:
            names = " and ".join(task.name for task in supported)
            raise UsageError(f"{method} supports {names}, and this data is for {self.name}. {cure}".strip())

    # Reading

    @abstractmethod
    def label_in_cell(self, cell: str, given: Collection[str]) -> Label:
        """Of a manifest's one column of labels, or a `RowError`. `given` has the spelling keys of `classes=`."""

    @abstractmethod
    def label_of(self, names: Sequence[str]) -> Label:
        """Of a record that a source puts in these classes, or a `RowError`."""

    @abstractmethod
    def labels_in_array(self, array: NDArray[Any], origin: str) -> ArrayLabels: ...

    def check_class_names(self, manifest: Path, classes: Collection[str]) -> None:
        """Refuse names that were read off a manifest and that point to a mistake in it."""
        return

    @abstractmethod
    def encoded(self, numbers: Sequence[Sequence[int]], classes: int) -> NDArray[Any]:
        """The labels of records that are in the classes with these numbers."""

    # Labels

    @abstractmethod
    def as_items(self, labels: NDArray[Any]) -> Any:
        """What a `Dataset` gives beside each image."""

    @abstractmethod
    def in_class(self, labels: NDArray[Any], number: int) -> NDArray[np.bool_]: ...

    @abstractmethod
    def renumbered(self, labels: NDArray[Any], classes: Sequence[str], wanted: Sequence[str]) -> NDArray[Any]:
        """Labels over `classes`, as labels over the `wanted` ones."""

    def fixed_classes(self, target: str) -> list[str] | None:
        """The names of a model's outputs, if they do not follow from the labels. `target` is what those are called."""
        return None

    @abstractmethod
    def as_targets(self, labels: torch.Tensor, axes: int | None = None) -> torch.Tensor:
        """The labels of a user's batch, in the type and the shape that `loss` takes. `axes` counts an image's."""

    def as_logits(self, output: torch.Tensor, images: torch.Tensor, classes: int | None) -> torch.Tensor:
        """A user's output likewise. A single logit z becomes (0, z), whose cross-entropy is the binary one of z."""
        logits = output.reshape(images.shape[0], -1)
        return torch.nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits[:, :classes]

    # Training

    @abstractmethod
    def loss(self, logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        """The mean over the records. `labels` may also be `probabilities`."""

    @abstractmethod
    def probabilities(self, logits: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def decided(self, probabilities: torch.Tensor) -> torch.Tensor:
        """The most likely labels."""

    @abstractmethod
    def score_of_a_batch(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Its name and its value, for the logs."""

    def classes_of_units(self, labels: torch.Tensor, records: int, classes: int) -> torch.Tensor | None:
        """Whether each record of each unit is in each class. `labels` has a flat row for each unit.

        None if they are not labels of this task.
        """
        return None

    def prior_logits(self, shares: torch.Tensor, least: float) -> torch.Tensor:
        """The logits of a model that knows only the share of the records in each class. No share is below `least`."""
        return torch.zeros_like(shares)

    # Scores

    def outcome(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """What `scores` needs to know of one record."""
        return logits

    @abstractmethod
    def scores(
        self, logits: torch.Tensor, labels: NDArray[Any], classes: Sequence[str], patients: NDArray[Any] | None
    ) -> dict[str, Any]:
        """The fields of a run in `results.json`. `logits` holds each record's `outcome`."""

    def chance(self, classes: int) -> float | None:
        """The `ranking` score of a model that has learnt nothing. None if that of `constant` must be measured."""
        return None

    def constant(self, targets: Iterable[torch.Tensor], classes: int) -> torch.Tensor:
        """The logits of one answer for all records, which suits these."""
        raise NotImplementedError

    def check_scorable(self, test_labels: NDArray[Any]) -> None:
        """Refuse test images that would give no score."""
        return

    # Attacks

    @abstractmethod
    def membership_score(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """log(p / (1 − p)) of the true label. It ranks records as the loss does, but does not round to zero."""

    def strata(self, labels: torch.Tensor) -> torch.Tensor:
        """A number for each record. Members and outsiders are compared with an equal mix of these."""
        return torch.zeros(len(labels), dtype=torch.int64)

    def labels_from_slope(self, slope: torch.Tensor, predicted: torch.Tensor, records: int) -> torch.Tensor:
        """A batch's labels, from the gradient of the last bias: (mean prediction − share of each class) · a scale.

        Gradient inversion needs this, and so applies only where the task `gives_classes`.
        """
        raise NotImplementedError
