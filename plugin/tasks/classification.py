"""Each image is in one class. A label is that class's number."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.base import ACCURACY, AUROC, BALANCED_ACCURACY, ArrayLabels, Task
from lightning_wgt.tasks.names import Label, RowError, class_name, spelling_key, tidied
from lightning_wgt.tasks.scores import ClassScores, accuracy_of, as_fields


class Classification(Task):
    key, name, one_class_each, dtype = "classification", "classification", True, np.int64
    ranking, other_measures = BALANCED_ACCURACY, (ACCURACY, AUROC)  # Plain accuracy rewards ignoring a rare class.
    class_score, activation = "recall", "softmax"
    legend = "Recall: the share of a class that is recognised. Balanced accuracy: its mean over the classes."

    def label_in_cell(self, cell: str, given: Collection[str]) -> Label:
        if not cell:
            raise RowError("", "it has no label. Fill it in or delete the line")
        if sum(bool(part.strip()) for part in cell.split("|")) > 1 and spelling_key(cell) not in given:
            raise RowError(f"has {cell!r}", "that is several labels. Set multilabel=True (--multilabel)")
        return tidied(cell)

    def label_of(self, names: Sequence[str]) -> Label:
        if len(names) != 1:
            raise RowError(
                f"has {len(names)} classes",
                "it must have a 1 in exactly one of the label columns. If not, set multilabel=True (--multilabel)",
            )
        return names[0]

    def labels_in_array(self, array: NDArray[Any], origin: str) -> ArrayLabels:
        """A column of whole numbers or of text."""
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        if array.ndim != 1:
            raise UsageError(
                f"The labels of {origin} have the shape {array.shape}. Give one class for each image, "
                "or set multilabel=True (--multilabel)."
            )
        if array.dtype.kind in "US":
            names = (name.decode(errors="replace") if isinstance(name, bytes) else name for name in array.tolist())
            return ArrayLabels(list(map(class_name, names)))
        if array.dtype.kind not in "buif" or not (np.isfinite(array) & (array >= 0) & (array == array // 1)).all():
            raise UsageError(f"The labels of {origin} must be class names, or whole numbers from 0 up.")
        return ArrayLabels([str(int(label)) for label in array.tolist()])

    def encoded(self, numbers: Sequence[Sequence[int]], classes: int) -> NDArray[Any]:
        return np.array([number for (number,) in numbers], self.dtype)

    def as_items(self, labels: NDArray[Any]) -> Any:
        return labels.tolist()

    def in_class(self, labels: NDArray[Any], number: int) -> NDArray[np.bool_]:
        return labels == number

    def renumbered(self, labels: NDArray[Any], classes: Sequence[str], wanted: Sequence[str]) -> NDArray[Any]:
        return np.array(list(map(wanted.index, classes)))[labels]

    def as_targets(self, labels: torch.Tensor, axes: int | None = None) -> torch.Tensor:
        """Probabilities count as the class that they favour."""
        return labels.argmax(dim=1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.flatten().long()

    def loss(self, logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(dim=1)

    def decided(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities.argmax(dim=1)

    def score_of_a_batch(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[str, torch.Tensor]:
        return "accuracy", (logits.argmax(dim=1) == labels).float().mean()

    def classes_of_units(self, labels: torch.Tensor, records: int, classes: int) -> torch.Tensor | None:
        if labels.shape[1] != records or labels.is_floating_point():
            return None
        return labels[..., None] == torch.arange(classes)

    def prior_logits(self, shares: torch.Tensor, least: float) -> torch.Tensor:
        logarithms = shares.clamp_min(least).log()
        # The shares add up to about 0 if the batches had no class numbers to count.
        return (logarithms - logarithms.mean()) * (shares.sum() > 0.5)

    def scores(
        self, logits: torch.Tensor, labels: NDArray[Any], classes: Sequence[str], patients: NDArray[Any] | None
    ) -> dict[str, Any]:
        predicted, numbers = logits.double().log_softmax(dim=1).nan_to_num(-1e300).numpy(), np.arange(len(classes))
        answers = predicted.argmax(axis=1)
        own = ClassScores(predicted, answers[:, None] == numbers, labels[:, None] == numbers, classes, patients)
        confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
        np.add.at(confusion, (labels, answers), 1)
        found = as_fields(classes, {"recall": own.recall, "class_auroc": own.auroc}, [*own.recall.values()])
        return found | accuracy_of(answers == labels, patients) | {"confusion": confusion.tolist()}

    def chance(self, classes: int) -> float:
        return 1 / max(classes, 2)

    def membership_score(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        true = logits.gather(1, labels[:, None])[:, 0]
        return true - logits.scatter(1, labels[:, None], -math.inf).logsumexp(dim=1)

    def strata(self, labels: torch.Tensor) -> torch.Tensor:
        return labels

    def labels_from_slope(self, slope: torch.Tensor, predicted: torch.Tensor, records: int) -> torch.Tensor:
        if records == 1:
            return slope.argmin()[None]
        # The scale is the one at which the class with the steepest slope is absent.
        shares = (predicted.mean() - slope * predicted.mean() / slope.max().clamp_min(1e-300)).clamp_min(0) + 1e-12
        wanted, labels = shares / shares.sum() * records, []
        for _ in range(records):
            labels.append(int(wanted.argmax()))
            wanted[labels[-1]] -= 1
        return torch.tensor(labels)
