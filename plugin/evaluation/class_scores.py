"""The scores of a classifier as a clinic reads them, and its ROC and calibration curves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchmetrics.functional import classification as metrics

from lightning_wgt.evaluation.resampling import Scores

_BINS, _POINTS_OF_A_CURVE = 10, 200


@dataclass(frozen=True)
class ClassScorer:
    """The tensors have a row for each image and a column for each class."""

    classes: list[str]
    truth: torch.Tensor
    answers: torch.Tensor
    chances: torch.Tensor | None
    one_class_each: bool
    positive: str | None
    """Of two classes, the one whose sensitivity stands for the model's. Otherwise the classes' mean does."""
    prevalence: Mapping[str, float]

    def __call__(self, rows: torch.Tensor) -> Scores:
        truth, answers = self.truth[rows], self.answers[rows]
        counts = metrics.multilabel_stat_scores(answers, truth, len(self.classes), average=None, validate_args=False)
        hits, false_alarms, clears, misses, sizes = counts.double().T
        sensitivity, specificity = hits / sizes, clears / (clears + false_alarms)
        stated = torch.tensor([self.prevalence.get(name, math.nan) for name in self.classes], dtype=torch.float64)
        # By Bayes' rule, from the shares of all people who would be found, missed, cleared and wrongly named.
        found, missed = sensitivity * stated, (1 - sensitivity) * stated
        cleared, alarmed = specificity * (1 - stated), (1 - specificity) * (1 - stated)
        by_class = {
            "sensitivity": sensitivity,
            "specificity": specificity,
            "ppv": torch.where(stated.isnan(), hits / (hits + false_alarms), found / (found + alarmed)),
            "npv": torch.where(stated.isnan(), clears / (clears + misses), cleared / (cleared + missed)),
            "auroc": self._aurocs(rows, sizes),
        }
        is_right = (answers == truth).all(dim=1) if self.one_class_each else answers == truth
        balanced = sensitivity if self.one_class_each else (sensitivity + specificity) / 2
        overall = {"accuracy": is_right.double().mean(), "balanced_accuracy": balanced.nanmean()}
        overall |= {score: values[self._headline].nanmean() for score, values in by_class.items()}
        for score, is_balanced in (("calibration_error", False), ("balanced_calibration_error", True)):
            overall[score] = self._calibration_error(rows, is_balanced)
        return {(None, score): float(value) for score, value in overall.items()} | {
            (name, score): value
            for score, values in by_class.items()
            for name, value in zip(self.classes, values.tolist(), strict=True)
        }

    def counts_for(self, name: str | None, score: str) -> NDArray[np.bool_]:
        """Whether each image has a part in this score."""
        if (name := name or self.positive) is None or score.endswith(("accuracy", "error")):
            return np.ones(len(self.truth), bool)
        has, is_named = (own[:, self.classes.index(name)].bool().numpy() for own in (self.truth, self.answers))
        return {"specificity": ~has, "ppv": is_named, "npv": ~is_named}.get(score, has)

    def curves(self, rows: NDArray[np.int64], name: str | None = None) -> dict[str, Any] | None:
        """Of one class, or else of the answers for all classes together."""
        columns = self._headline if name is None else [self.classes.index(name)]
        truth = self.truth[rows][:, columns].flatten()
        if self.chances is None or truth.all() or not truth.any():
            return None
        chances = self.chances[rows][:, columns].flatten()
        false_alarms, hits, _ = metrics.binary_roc(chances, truth)
        kept = torch.linspace(0, len(hits) - 1, min(len(hits), _POINTS_OF_A_CURVE)).round().long()
        weights, said, seen = _in_bins(chances, truth, torch.ones_like(chances))
        calibration = {"probability": said / weights, "frequency": seen / weights, "images": weights}
        return {
            "roc": {"fpr": false_alarms[kept].tolist(), "tpr": hits[kept].tolist()},
            "calibration": {key: values[weights > 0].tolist() for key, values in calibration.items()},
        }

    @property
    def _headline(self) -> list[int]:
        return [number for number, name in enumerate(self.classes) if self.positive in (None, name)]

    def _aurocs(self, rows: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        areas = torch.full_like(sizes, math.nan)
        for number in ((sizes > 0) & (sizes < len(rows))).nonzero()[:, 0] if self.chances is not None else ():
            assert self.chances is not None
            chances, truth = self.chances[rows, number], self.truth[rows, number]
            areas[number] = metrics.binary_auroc(chances, truth, validate_args=False)
        return areas

    def _calibration_error(self, rows: torch.Tensor, is_balanced: bool) -> torch.Tensor:
        """Of the likeliest class, or of every finding. torchmetrics has this score, but takes no weights."""
        if self.chances is None:
            return torch.tensor(math.nan)
        chances, truth = self.chances[rows], self.truth[rows].double()
        weights = truth / truth.sum(dim=0).clamp_min(1)
        if self.one_class_each:
            chances, likeliest = chances.max(dim=1, keepdim=True)
            truth, weights = truth.gather(1, likeliest), weights.sum(dim=1)
        else:
            weights += (1 - truth) / (1 - truth).sum(dim=0).clamp_min(1)
        total, said, seen = _in_bins(chances, truth, weights if is_balanced else torch.ones_like(chances))
        return (said - seen).abs().sum() / total.sum()


def _in_bins(chances: torch.Tensor, truth: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
    """For each tenth of the range of probabilities: the weight in it, that times its probabilities, and its hits."""
    chances, truth, weights = (own.flatten().double() for own in (chances, truth, weights))
    bins = (chances * _BINS).long().clamp(max=_BINS - 1)
    return [bins.bincount(own, _BINS) for own in (weights, weights * chances, weights * truth)]
