"""How well a model does on the test images, over all and for each class."""

import math
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats

from lightning_wgt.data.images import ImageSet, groups_of, in_class

_IMAGES_AT_A_TIME = 256


class Estimate(NamedTuple):
    value: float
    interval: list[float]


@torch.no_grad()
def log_probabilities(model: torch.nn.Module, images: ImageSet) -> NDArray[np.float64]:
    """For multi-label images these are log odds, which do not round to one value near a probability of 1."""
    model.eval()
    logits = [model(part) for batch in images.batches() for part in batch.split(_IMAGES_AT_A_TIME)]
    joined = torch.cat(logits).double()
    return (joined if images.multilabel else joined.log_softmax(dim=1)).nan_to_num(-1e300).numpy()


def scores(predicted: NDArray[np.float64], images: ImageSet) -> dict[str, Any]:
    """`predicted` has a score for each image and class. A class without test images has no recall, and is left out.

    Of multi-label images, accuracy is the share of right answers over all images and classes, and balanced accuracy
    the mean of recall and specificity.

    Intervals are at 95%. A patient's images are alike, so where patients are named, their number sets the width.
    """
    classes, patients = images.classes, groups_of(images)
    answers = predicted > 0 if images.multilabel else predicted.argmax(axis=1)[:, None] == np.arange(len(classes))

    def independent(chosen: NDArray[np.bool_]) -> int:
        return int(chosen.sum()) if patients is None else len(np.unique(patients[chosen]))

    def share(is_right: NDArray[np.bool_], among: NDArray[np.bool_]) -> Estimate:
        return _wilson(float(is_right[among].mean()), independent(among))

    recall, specificity, auroc = (dict[str, Estimate]() for _ in range(3))
    for label, name in enumerate(classes):
        has = in_class(images, label)
        if has.any():
            recall[name] = share(answers[:, label], has)
        if has.any() and not has.all():
            specificity[name] = share(~answers[:, label], ~has)
            area = stats.mannwhitneyu(predicted[has, label], predicted[~has, label]).statistic / (
                has.sum() * (~has).sum()
            )
            auroc[name] = _area(float(area), independent(has), independent(~has))
    found: dict[str, Any] = {}
    by_class = {"recall": recall, "class_auroc": auroc} | ({"specificity": specificity} if images.multilabel else {})
    for score, own in by_class.items():
        found[score] = {name: own[name].value if name in own else None for name in classes}
        found[f"{score}_interval"] = {name: own[name].interval if name in own else None for name in classes}
    balanced = [*map(recall.__getitem__, auroc), *specificity.values()] if images.multilabel else [*recall.values()]
    for score, parts in {"balanced_accuracy": balanced, "auroc": [*auroc.values()]}.items():
        found[score], found[f"{score}_interval"] = _mean(parts) if parts else (None, None)
    if images.multilabel:
        return found | {"accuracy": float((answers == images.labels).mean())}
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    np.add.at(confusion, (images.labels, predicted.argmax(axis=1)), 1)
    return found | {"accuracy": float(np.trace(confusion) / len(images)), "confusion": confusion.tolist()}


def _mean(parts: list[Estimate]) -> Estimate:
    """For independent parts, the distances to their intervals' ends add as squares (Zou and Donner)."""
    mean = fmean(part.value for part in parts)
    below, above = (math.hypot(*(part.value - part.interval[end] for part in parts)) / len(parts) for end in (0, 1))
    return Estimate(mean, [mean - below, mean + above])


def _area(area: float, positives: int, negatives: int) -> Estimate:
    """Wilson's interval, for as many trials as give the variance of an AUROC by Hanley and McNeil and by Newcombe."""
    others = (positives + negatives) / 2 - 1
    return _wilson(area, positives * negatives / (1 + others * ((1 - area) / (2 - area) + area / (1 + area))))


def _wilson(share: float, count: float) -> Estimate:
    weight = 1.96**2 / count
    half_width = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    ends = [(share + weight / 2 + sign * half_width) / (1 + weight) for sign in (-1, 1)]
    return Estimate(share, [max(ends[0], 0.0), min(ends[1], 1.0)])
