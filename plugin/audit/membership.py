"""Membership inference: can an attacker who holds an image tell whether the model was trained on it?"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torchmetrics.functional.classification import binary_roc

Scores = NDArray[np.float64]
"""One for each image. Higher means more likely a member."""

Labelled = tuple[torch.Tensor, torch.Tensor]

FALSE_POSITIVE_RATES = (0.01, 0.001)


@torch.no_grad()
def confidence(network: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor, labels: torch.Tensor) -> Scores:
    """log(p / (1 − p)) of the true class. It ranks images as the loss does, but does not round to zero."""
    logits = torch.cat([network(batch).double().cpu() for batch in images.split(256)])
    true = logits.gather(1, labels[:, None])[:, 0]
    return (true - logits.scatter(1, labels[:, None], -math.inf).logsumexp(dim=1)).nan_to_num().numpy()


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
        "members": len(members),
        "outsiders": len(outsiders),
        "tpr_at_fpr": {f"{rate:g}": _true_positive_rate(members, outsiders, rate) for rate in FALSE_POSITIVE_RATES},
        "roc": {"fpr": grid.tolist(), "tpr": curve},
    }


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
    classes = int(max(members[1].max(), outsiders[1].max())) + 1
    wanted, present = (labels.bincount(minlength=classes).double() for labels in (members[1], outsiders[1]))
    if (wanted / wanted.sum() - present / present.sum()).abs().sum() < 0.2:
        return members, outsiders
    ratio = torch.where(present > 0, wanted / present, 0.0)
    kept = torch.rand(len(outsiders[1]), generator=torch.Generator().manual_seed(0)) * ratio.max() < ratio[outsiders[1]]
    return (members, (outsiders[0][kept], outsiders[1][kept])) if kept.any() else (members, outsiders)
