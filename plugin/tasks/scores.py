"""Scores for each class with their 95% intervals, from which the tasks make theirs."""

import math
import warnings
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

_RESAMPLES = 1000


class Estimate(NamedTuple):
    value: float
    interval: list[float]


class ClassScores:
    """The three arrays have a row for each image and a column for each class. A score that has no images is left out.

    A patient's images are alike, so where `patients` are named, their number sets the width of an interval.
    """

    def __init__(
        self,
        predicted: NDArray[np.float64],
        answers: NDArray[np.bool_],
        truth: NDArray[np.bool_],
        classes: Sequence[str],
        patients: NDArray[Any] | None,
    ) -> None:
        def independent(chosen: NDArray[np.bool_]) -> int:
            return int(chosen.sum()) if patients is None else len(np.unique(patients[chosen]))

        self.recall: dict[str, Estimate] = {}
        self.specificity: dict[str, Estimate] = {}
        self.auroc: dict[str, Estimate] = {}
        for name, values, says, has in zip(classes, predicted.T, answers.T, truth.T, strict=True):
            if has.any():
                self.recall[name] = wilson(float(says[has].mean()), independent(has))
            if has.any() and not has.all():
                self.specificity[name] = wilson(float((~says[~has]).mean()), independent(~has))
                area = stats.mannwhitneyu(values[has], values[~has]).statistic / (has.sum() * (~has).sum())
                self.auroc[name] = _area(float(area), independent(has), independent(~has))


def as_fields(
    classes: Sequence[str], by_class: Mapping[str, Mapping[str, Estimate]], balanced: list[Estimate]
) -> dict[str, Any]:
    """As `results.json` holds them, with the mean AUROC, and the mean of `balanced` as the balanced accuracy."""
    found: dict[str, Any] = {}
    for score, own in by_class.items():
        found[score] = {name: own[name].value if name in own else None for name in classes}
        found[f"{score}_interval"] = {name: own[name].interval if name in own else None for name in classes}
    for score, parts in {"balanced_accuracy": balanced, "auroc": [*by_class["class_auroc"].values()]}.items():
        found[score], found[f"{score}_interval"] = _mean(parts) if parts else (None, None)
    return found


def accuracy_of(is_right: NDArray[np.bool_], patients: NDArray[Any] | None) -> dict[str, Any]:
    found = wilson(float(is_right.mean()), len(is_right) if patients is None else len(np.unique(patients)))
    return {"accuracy": found.value, "accuracy_interval": found.interval}


def _mean(parts: list[Estimate]) -> Estimate:
    """For independent parts, the distances to their intervals' ends add as squares (Zou and Donner)."""
    mean = fmean(part.value for part in parts)
    below, above = (math.hypot(*(part.value - part.interval[end] for part in parts)) / len(parts) for end in (0, 1))
    return Estimate(mean, [mean - below, mean + above])


def _area(area: float, positives: int, negatives: int) -> Estimate:
    """Wilson's interval, for as many trials as give the variance of an AUROC by Hanley and McNeil and by Newcombe."""
    others = (positives + negatives) / 2 - 1
    return wilson(area, positives * negatives / (1 + others * ((1 - area) / (2 - area) + area / (1 + area))))


def wilson(share: float, count: float) -> Estimate:
    weight = 1.96**2 / count
    half_width = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    ends = [(share + weight / 2 + sign * half_width) / (1 + weight) for sign in (-1, 1)]
    return Estimate(share, [max(ends[0], 0.0), min(ends[1], 1.0)])


def resampled(rows: NDArray[Any], patients: NDArray[Any] | None) -> list[Estimate | None]:
    """The mean of each column, and then of those means. The intervals resample patients, and NaN is left out."""
    units = np.arange(len(rows)) if patients is None else np.unique(patients, return_inverse=True)[1]
    sums, counts = np.zeros((2, units.max() + 1, rows.shape[1]))
    np.add.at(sums, units, np.nan_to_num(rows))
    np.add.at(counts, units, ~np.isnan(rows))
    draws = np.random.default_rng(0).multinomial(len(sums), [1 / len(sums)] * len(sums), _RESAMPLES)
    weights = np.vstack([np.ones(len(sums)), draws])
    with warnings.catch_warnings(action="ignore"):  # A column, or a draw of it, may hold nothing.
        means = weights @ sums / (weights @ counts)
        means = np.column_stack([means, np.nanmean(means, axis=1)])
        intervals = np.nanquantile(means[1:], [0.025, 0.975], axis=0).T.tolist()
    return [
        None if math.isnan(own) else Estimate(own, ends) for own, ends in zip(means[0].tolist(), intervals, strict=True)
    ]
