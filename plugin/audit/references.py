"""The likelihood-ratio attack of Carlini et al. Reference models show how much each image gains from membership."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lightning_wgt.audit.membership import Labelled, Scores, confidence
from lightning_wgt.common.linear_head import LinearHead
from lightning_wgt.common.losses import classification_loss
from lightning_wgt.common.progress import progress

Network = Callable[[torch.Tensor], torch.Tensor]
_BATCH, _LEARNING_RATE = 64, 3e-3
_HEAD_RATE = 0.08  # A `LinearHead` gets features of a small, fixed length, so its weights must grow large.


def likelihood_ratios(
    target: Scores, candidates: Labelled, train: Callable[[Labelled], Network], models: int
) -> Scores:
    """Score each candidate, given the target model's confidence in it. The attack is not told which are members.

    `target` may also have a row for each of several models, which then share the references.
    """
    generator = np.random.default_rng(0)
    halves = [generator.permutation(len(candidates[0])) % 2 == 0 for _ in range(models // 2)]
    included = np.stack([side for half in halves for side in (half, ~half)])
    scores = [
        confidence(train((candidates[0][chosen], candidates[1][chosen])), *candidates)
        for chosen in progress(torch.from_numpy(included), "Reference models")
    ]
    return np.apply_along_axis(_ratios, -1, target, np.stack(scores), included)


def _ratios(target: Scores, scores: NDArray[np.float64], included: NDArray[np.bool_]) -> Scores:
    """With one variance for all images, the log ratio is the image's gain times the target's excess over the midpoint.

    The references are small and quick, so their scale is fitted to the target's, and the gains are shrunk.
    """
    count = len(scores) // 2
    inside, outside = ((scores * side).sum(axis=0) / count for side in (included, ~included))
    gains = inside - outside
    scatter = np.square(scores - np.where(included, inside, outside)).mean() * count / max(count - 1, 1)
    trust = max(1 - 2 * scatter / count / max(gains.var(), 1e-30), 0.0)
    typical = max(gains.mean(), 1e-9)
    weights = (typical + trust * (gains - gains.mean())).clip(min=typical / 2)
    predictors = np.stack([np.ones_like(target), outside, inside], axis=1)
    return weights * (target - predictors @ np.linalg.lstsq(predictors, target)[0])


def train_reference(network: nn.Module, data: Labelled, epochs: float, seconds: float) -> Network:
    """Adam on cross-entropy. The rate falls to zero with the epochs or with the time, whichever ends first."""
    like, start = next(network.parameters()), time.monotonic()
    in_heads = {layer.linear.weight for layer in network.modules() if isinstance(layer, LinearHead)}
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(
        [{"params": [p for p in trained if (p in in_heads) == kind]} for kind in (False, True)]
    )
    steps = max(epochs * len(data[0]) / _BATCH, 1)
    network.train()
    for step in range(math.ceil(steps)):
        done = max(step / steps, (time.monotonic() - start) / seconds)
        if done >= 1:
            break
        chosen = torch.randint(len(data[0]), (_BATCH,))
        for group, peak in zip(optimizer.param_groups, (_LEARNING_RATE, _HEAD_RATE), strict=True):
            group["lr"] = peak * min(20 * done + 0.1, 1, 2 * (1 - done))
        optimizer.zero_grad()
        logits, labels = network(data[0][chosen].to(like)), data[1][chosen].to(like.device)
        classification_loss(logits, labels, multilabel=labels.ndim == 2).backward()
        optimizer.step()
    network.eval()
    return lambda images: network(images.to(like))
