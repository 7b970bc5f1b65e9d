"""How well a model does on the test images, over all and for each class."""

import math
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats

from lightning_wgt.data.images import ImageSet, groups_of

_IMAGES_AT_A_TIME = 256


@torch.no_grad()
def log_probabilities(model: torch.nn.Module, images: ImageSet) -> NDArray[np.float64]:
    model.eval()
    logits = [model(part) for batch in images.batches() for part in batch.split(_IMAGES_AT_A_TIME)]
    return torch.cat(logits).double().log_softmax(dim=1).nan_to_num(-1e300).numpy()


def scores(predicted: NDArray[np.float64], images: ImageSet) -> dict[str, Any]:
    """`predicted` has a score for each image and class. A class without test images has no recall, and is left out.

    Intervals are at 95%. A patient's images are alike, so where patients are named, their number sets the width.
    """
    classes, labels, patients = images.classes, images.labels, groups_of(images)
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    np.add.at(confusion, (labels, predicted.argmax(axis=1)), 1)
    recall: dict[str, Any] = dict.fromkeys(classes)
    intervals, areas = recall.copy(), []
    for label in np.unique(labels):
        is_own, name = labels == label, classes[label]
        recall[name] = confusion[label, label] / is_own.sum()
        intervals[name] = _wilson(recall[name], is_own.sum() if patients is None else len(np.unique(patients[is_own])))
        if not is_own.all():
            pairs = is_own.sum() * (~is_own).sum()
            areas.append(stats.mannwhitneyu(predicted[is_own, label], predicted[~is_own, label]).statistic / pairs)
    known = [(recall[name], *intervals[name]) for name in classes if recall[name] is not None]
    balanced = fmean(value for value, _, _ in known)
    # The classes' errors are independent, so the distances to their intervals' ends add as squares (Zou and Donner).
    below, above = (math.hypot(*(row[0] - row[end] for row in known)) / len(known) for end in (1, 2))
    return {
        "accuracy": float(np.trace(confusion) / len(labels)),
        "balanced_accuracy": balanced,
        "balanced_accuracy_interval": [balanced - below, balanced + above],
        "auroc": fmean(areas) if areas else None,
        "recall": recall,
        "recall_interval": intervals,
        "confusion": confusion.tolist(),
    }


def _wilson(share: float, count: int) -> list[float]:
    weight = 1.96**2 / count
    half_width = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return [min(max((share + weight / 2 + sign * half_width) / (1 + weight), 0.0), 1.0) for sign in (-1, 1)]
