"""An image has any number of the classes, which are called findings. A label is a row with a 0 or a 1 for each."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.base import BALANCED_ACCURACY, ArrayLabels, Measure, Task
from lightning_wgt.tasks.names import Label, tidied
from lightning_wgt.tasks.scores import ClassScores, accuracy_of, as_fields


class Multilabel(Task):
    key, name, one_class_each, dtype = "multilabel", "multi-label", False, np.float32
    # Most findings are rare, so a model that never finds any would have a high accuracy.
    ranking, other_measures = Measure("auroc", "mean AUROC"), (BALANCED_ACCURACY,)
    class_score, activation = "class_auroc", "sigmoid"
    legend = (
        "AUROC: how often an image with a finding scores above one without. Balanced: mean of recall and specificity."
    )

    def label_in_cell(self, cell: str, given: Collection[str]) -> Label:
        return tuple(sorted({tidied(part) for part in re.split("[|;]", cell) if part.strip()}))

    def label_of(self, names: Sequence[str]) -> Label:
        return tuple(names)

    def labels_in_array(self, array: NDArray[Any], origin: str) -> ArrayLabels:
        if array.ndim != 2 or array.shape[1] < 2 or array.dtype.kind not in "buif" or not np.isin(array, (0, 1)).all():
            raise UsageError(f"With multilabel, each image of {origin} needs a vector with a 0 or a 1 for each class.")
        return ArrayLabels([tuple(map(str, np.flatnonzero(row).tolist())) for row in array], array.shape[1])

    def check_class_names(self, manifest: Path, classes: Collection[str]) -> None:
        """A list of findings with an unknown separator would be published as one class's name."""

        def words_in(text: str) -> tuple[str, ...]:
            return tuple(re.findall(r"[^\W_]+", text.casefold()))

        known = set(map(words_in, classes)) - {()}
        for name in classes:
            words, parts = words_in(name), [words_in(part) for part in re.split("[,+&]", name)]
            joins_two = any({words[:cut], words[cut:]} <= known for cut in range(1, len(words)))
            if joins_two or any(part in known and part != words for part in parts) or re.match(r"""[\[({]['"]""", name):
                raise UsageError(
                    f"{manifest} has the label {name!r}. Separate an image's labels by | or ;, or list the "
                    "classes in classes=."
                )

    def encoded(self, numbers: Sequence[Sequence[int]], classes: int) -> NDArray[Any]:
        labels = np.zeros((len(numbers), classes), self.dtype)
        for row, own in zip(labels, numbers, strict=True):
            row[list(own)] = 1
        return labels

    def as_items(self, labels: NDArray[Any]) -> Any:
        return torch.from_numpy(labels)

    def in_class(self, labels: NDArray[Any], number: int) -> NDArray[np.bool_]:
        return labels[:, number] > 0

    def renumbered(self, labels: NDArray[Any], classes: Sequence[str], wanted: Sequence[str]) -> NDArray[Any]:
        if set(classes) != set(wanted):
            raise UsageError(
                "These multi-label releases have different classes, and a finding that one did not look for is not "
                "known to be absent. Make them all with the same classes=."
            )
        return labels[:, list(map(classes.index, wanted))]

    def as_targets(self, labels: torch.Tensor, axes: int | None = None) -> torch.Tensor:
        return labels.float().round()

    def loss(self, logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
        """Summed over the classes, so a gradient is about as long as in classification and suits the same clipping."""
        if labels.shape != logits.shape:
            raise UsageError("A multi-label Classifier needs a 0 or 1 for each class. Read with multilabel=True.")
        targets = labels.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(dim=1).mean()

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid()

    def decided(self, probabilities: torch.Tensor) -> torch.Tensor:
        return (probabilities > 0.5).float()

    def score_of_a_batch(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[str, torch.Tensor]:
        return "accuracy", ((logits > 0) == (labels > 0.5)).float().mean()

    def classes_of_units(self, labels: torch.Tensor, records: int, classes: int) -> torch.Tensor | None:
        return labels.unflatten(1, (records, classes)) > 0.5 if labels.shape[1] == records * classes else None

    def prior_logits(self, shares: torch.Tensor, least: float) -> torch.Tensor:
        return shares.logit(min(least, 0.5))

    def scores(
        self, logits: torch.Tensor, labels: NDArray[Any], classes: Sequence[str], patients: NDArray[Any] | None
    ) -> dict[str, Any]:
        """Accuracy is over all images and classes, and balanced accuracy is the mean of recall and specificity."""
        predicted = logits.double().nan_to_num(-1e300).numpy()  # Log odds do not round to one value near certainty.
        own = ClassScores(predicted, predicted > 0, labels > 0, classes, patients)
        by_class = {"recall": own.recall, "class_auroc": own.auroc, "specificity": own.specificity}
        found = as_fields(classes, by_class, [*(own.recall[name] for name in own.auroc), *own.specificity.values()])
        return found | accuracy_of((predicted > 0) == labels, patients)

    def chance(self, classes: int) -> float:
        return 0.5

    def check_scorable(self, test_labels: NDArray[Any]) -> None:
        if not np.ptp(test_labels, axis=0).any():
            raise UsageError("No finding has test images both with and without it, so none can be scored. Add images.")

    def membership_score(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """p is the chance that the answers for all classes are right."""
        log_p = functional.logsigmoid(logits * (2 * labels.to(logits.dtype) - 1)).sum(dim=1)
        return log_p - (-log_p.expm1()).log()

    def strata(self, labels: torch.Tensor) -> torch.Tensor:
        """Most sets of findings are rare, so an image counts under its rarest finding, or under none."""
        rarest_first = labels[:, labels.sum(dim=0).argsort(stable=True)]
        return functional.pad(rarest_first, (0, 1), value=1.0).argmax(dim=1)

    def labels_from_slope(self, slope: torch.Tensor, predicted: torch.Tensor, records: int) -> torch.Tensor:
        """Of one image, the slope is negative for just the findings that it has. Of several, it tells their shares."""
        if records == 1:
            return (slope < 0)[None].float()
        # The scale is the largest at which every share lies between 0 and 1.
        scale = (torch.where(slope > 0, predicted, 1 - predicted) / slope.abs().clamp_min(1e-300)).min()
        counts = ((predicted - scale * slope) * records).round()
        return (torch.rand(records, len(slope)).argsort(dim=0) < counts).float()
