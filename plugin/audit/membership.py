"""Membership inference: can an attacker who holds an image tell whether the model was trained on it?"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torchmetrics.functional.classification import binary_roc

from lightning_wgt.tasks import Task, task_of

Scores = NDArray[np.float64]
"""One for each image. Higher means more likely a member."""

Labelled = tuple[torch.Tensor, torch.Tensor]
"""Images, and their targets as `Task.as_targets` gives them."""

FALSE_POSITIVE_RATES = (0.01, 0.001)
_PIXELS_IN_A_BATCH = 2**18


def as_targets(labels: torch.Tensor, images: torch.Tensor, task: Task | None = None) -> torch.Tensor:
    """A batch's labels in the form of `Labelled`. Labels that are classes show their task by their shape."""
    if task is not None and not task.gives_classes:
        return task.as_targets(labels, images.ndim - 1)
    are_vectors = labels.ndim == 2 and len(labels) == len(images) and labels.shape[1] > 1
    return labels.float() if are_vectors else labels.flatten().long()


def batch_size_for(images: torch.Tensor, labels: torch.Tensor, most: int) -> int:
    """A network for masks or volumes holds many values for each pixel."""
    is_heavy = labels.ndim > 2 or images.ndim > 4
    return max(min(most, _PIXELS_IN_A_BATCH // images[0].numel()), 1) if is_heavy else most


@torch.no_grad()
def confidence(network: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor, labels: torch.Tensor) -> Scores:
    task, size = task_of(labels), batch_size_for(images, labels, 256)
    pairs = zip(images.split(size), labels.split(size), strict=True)
    return torch.cat([task.membership_score(network(x).cpu().double(), y) for x, y in pairs]).nan_to_num().numpy()


def summarize(members: Scores, outsiders: Scores) -> dict[str, Any]:
    """AUC and true-positive rates at low false-positive rates, with 95% intervals, and the ROC curve."""
    ranks = stats.rankdata(np.concatenate([members, outsiders]), method="dense")
    truth = torch.arange(len(ranks)) < len(members)
    # torchmetrics would squash scores outside [0, 1] with a sigmoid, which ties the confident ones.
    false_rates, true_rates, _ = binary_roc(torch.from_numpy(ranks / ranks.max()), truth)
    auc = float(torch.trapezoid(true_rates.double(), false_rates.double()))
    margin = 1.96 * _auc_error(members, outsiders)
    grid = np.geomspace(1 / len(outsiders), 1, 40)
    curve = [float(true_rates[false_rates <= rate * (1 + 1e-6)].max()) for rate in grid]
    return {
        "auc": auc,
        "auc_interval": [max(auc - margin, 0.0), min(auc + margin, 1.0)],
        "p_value": p_value(members, outsiders),
        "members": len(members),
        "outsiders": len(outsiders),
        "tpr_at_fpr": {f"{rate:g}": _true_positive_rate(members, outsiders, rate) for rate in FALSE_POSITIVE_RATES},
        "roc": {"fpr": grid.tolist(), "tpr": curve},
    }


def p_value(members: Scores, outsiders: Scores) -> float:
    """The chance that members stand out so much if both groups are drawn alike: overall, or among the top scores."""
    chances = [stats.mannwhitneyu(members, outsiders, alternative="greater").pvalue]
    for allowed in {0, int(FALSE_POSITIVE_RATES[0] * len(outsiders))}:
        caught = int((members > np.sort(outsiders)[-allowed - 1]).sum())
        chances.append(stats.hypergeom.sf(caught - 1, len(members) + len(outsiders), len(members), caught + allowed))
    return min(len(chances) * float(np.nan_to_num(chances, nan=1.0).min()), 1.0)


def as_control(first: Scores, second: Scores) -> dict[str, Any]:
    """The figures that a control needs. `p_value_either_way` also covers a second group that scores higher."""
    found = summarize(first, second)
    kept = {name: found[name] for name in ("auc", "auc_interval", "p_value", "members", "outsiders")}
    return kept | {"p_value_either_way": min(2 * min(found["p_value"], p_value(second, first)), 1.0)}


def _auc_error(members: Scores, outsiders: Scores) -> float:
    """DeLong's standard error."""
    together = stats.rankdata(np.concatenate([members, outsiders]))
    member_places = (together[: len(members)] - stats.rankdata(members)) / len(outsiders)
    outsider_places = (together[len(members) :] - stats.rankdata(outsiders)) / len(members)
    return math.sqrt(member_places.var() / len(members) + outsider_places.var() / len(outsiders))


def _true_positive_rate(members: Scores, outsiders: Scores, rate: float) -> dict[str, Any] | None:
    """None if there are too few outsiders to see so low a rate. The bootstrap also varies the threshold."""
    allowed = int(rate * len(outsiders))
    if not allowed:
        return None

    def caught(inside: Scores, outside: Scores) -> float:
        return float((inside > np.partition(outside, -allowed - 1)[-allowed - 1]).mean())

    generator = np.random.default_rng(0)
    again = [
        caught(generator.choice(members, len(members)), generator.choice(outsiders, len(outsiders))) for _ in range(400)
    ]
    return {"value": caught(members, outsiders), "interval": np.quantile(again, [0.025, 0.975]).tolist()}


def with_equal_label_shares(members: Labelled, outsiders: Labelled) -> tuple[Labelled, Labelled]:
    """Thin the outsiders to the members' mix of classes, so that a site's easy classes do not pass for leakage."""
    labels = torch.cat([members[1], outsiders[1]])
    inside, outside = task_of(labels).strata(labels).tensor_split([len(members[1])])
    strata = int(max(inside.max(), outside.max())) + 1
    wanted, present = (own.bincount(minlength=strata).double() for own in (inside, outside))
    if (wanted / wanted.sum() - present / present.sum()).abs().sum() < 0.2:
        return members, outsiders
    ratio = torch.where(present > 0, wanted / present, 0.0)
    kept = torch.rand(len(outside), generator=torch.Generator().manual_seed(0)) * ratio.max() < ratio[outside]
    return (members, (outsiders[0][kept], outsiders[1][kept])) if kept.any() else (members, outsiders)
