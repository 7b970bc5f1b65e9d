"""The scores of masks and of numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torchmetrics.functional import regression

from lightning_wgt.evaluation.resampling import Scores
from lightning_wgt.tasks.segmentation import dice_of

_OF_A_MASK = ("dice", "surface_distance", "hd95")


@dataclass(frozen=True)
class MaskScorer:
    structures: list[str]
    each: torch.Tensor
    """For each image, its `scores_of_a_mask`."""

    def __call__(self, rows: torch.Tensor) -> Scores:
        means = self.each[rows].nanmean(dim=0)
        table = zip([None, *self.structures], [means.nanmean(dim=0).tolist(), *means.tolist()], strict=True)
        return {(name, score): own for name, values in table for score, own in zip(_OF_A_MASK, values, strict=True)}

    def counts_for(self, name: str | None, score: str) -> NDArray[np.bool_]:
        is_scored = self.each[..., 0].isfinite().numpy()
        return np.asarray(is_scored.any(axis=1) if name is None else is_scored[:, self.structures.index(name)])


def scores_of_a_mask(predicted: torch.Tensor, true: torch.Tensor, classes: int, spacing: Sequence[float]) -> Any:
    """A row for each structure, which is NaN where neither mask has it."""
    distances = [_distances((predicted == n).numpy(), (true == n).numpy(), spacing) for n in range(1, classes)]
    return torch.column_stack([dice_of(predicted, true, classes).double(), torch.tensor(distances).double()])


def _distances(first: NDArray[np.bool_], second: NDArray[np.bool_], spacing: Sequence[float]) -> list[float]:
    """The mean distance from either outline to the other, and the larger of the two 95th percentiles."""
    if not first.any() or not second.any():
        # Leaving a missed structure out would reward missing it, so it gets the longest distance that there is.
        return [math.hypot(*np.multiply(first.shape, spacing)) if first.any() or second.any() else math.nan] * 2
    (box,) = ndimage.find_objects((first | second).astype(np.uint8))
    outlines = [own[box] & ~ndimage.binary_erosion(own[box]) for own in (first, second)]
    ways = [ndimage.distance_transform_edt(~goal, spacing)[start] for start, goal in (outlines, outlines[::-1])]
    return [float(np.concatenate(ways).mean()), max(float(np.percentile(own, 95)) for own in ways)]


@dataclass(frozen=True)
class NumberScorer:
    truth: torch.Tensor
    predicted: torch.Tensor

    def __call__(self, rows: torch.Tensor) -> Scores:
        predicted, truth = self.predicted[rows].double(), self.truth[rows].double()
        return {
            (None, "mae"): float(regression.mean_absolute_error(predicted, truth)),
            (None, "rmse"): float(regression.mean_squared_error(predicted, truth, squared=False)),
            (None, "bias"): float((predicted - truth).mean()),
            (None, "mae_of_a_constant"): float((truth - truth.median()).abs().mean()),
        }
