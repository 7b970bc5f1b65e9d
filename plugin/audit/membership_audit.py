"""The membership attacks on a Trainer's final model, with their reference models and controls.

The likelihood-ratio attack is that of Carlini et al.: reference models show how much each image gains from membership.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lightning_wgt.audit import membership, real_images
from lightning_wgt.audit.membership import Labelled, Scores, confidence
from lightning_wgt.audit.work import Work
from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet, independent
from lightning_wgt.dpsgd.head_statistics import set_exact_statistics
from lightning_wgt.errors import notify
from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.randomness import seeded
from lightning_wgt.tasks import Task, task_of
from lightning_wgt.user_objects import copy_of

_MOST_VALUES = 2**27
_FEWEST_EPOCHS = 4
_OVERFITTED_IMAGES, _OVERFITTING_EPOCHS = 128, 100
Network = Callable[[torch.Tensor], torch.Tensor]
_BATCH, _LEARNING_RATE = 64, 3e-3
_HEAD_RATE = 0.08  # A `LinearHead` gets features of a small, fixed length, so its weights must grow large.


def untrained_copy(module: nn.Module, *, resumed: bool) -> nn.Module:
    """The reference models' start. After a resume the weights have seen the members, so they are drawn anew."""
    start = copy_of(module)
    with seeded(0):
        for layer in start.modules() if resumed else ():
            if any(parameter.requires_grad for parameter in layer.parameters()):
                getattr(layer, "reset_parameters", lambda: None)()
    return start


class MembershipAudit:
    """The attacks on one model, and their controls. `test` are further images, which are only checked for a shift."""

    def __init__(
        self,
        trainer: L.Trainer,
        network: nn.Module,
        members: Any,
        outsiders: Any,
        count: int,
        test: Any = None,
        task: Task | None = None,
    ) -> None:
        count = min(
            count,
            max(
                _MOST_VALUES
                // real_images.sample(members, 1, trainer, task)[0].numel()
                // (4 if task and task.has_masks else 1),
                1,
            ),
        )

        def some_of(images: Any, most: int) -> membership.Labelled:
            chosen = images.subset(independent(images)) if isinstance(images, ImageSet) else images
            return real_images.sample(chosen, most, trainer, task)

        inside, outside = membership.with_equal_label_shares(some_of(members, count), some_of(outsiders, count))
        self._test = (
            None if test is None else membership.with_equal_label_shares(inside, some_of(test, count // 4 + 1))[1]
        )
        self._members, self._outsiders = len(inside[0]), len(outside[0])
        self._candidates = (torch.cat([inside[0], outside[0]]), torch.cat([inside[1], outside[1]]))
        like, scoring = next(network.parameters()), Work(math.inf, network)
        with seeded(0), scoring.doing("scores"):
            self._confidence = membership.confidence(lambda images: network(images.to(like)), *self._candidates)
        self._seconds_to_score = scoring.used

    def by_loss(self) -> dict[str, Any]:
        return membership.summarize(*np.split(self._confidence, [self._members]))

    def with_trained_models(self, start: nn.Module, models: int, epochs: int, seconds: float) -> dict[str, Any]:
        """The likelihood-ratio attack, in `seconds`, and the controls, which take up to three models' work more."""
        each, epochs = seconds / models - self._seconds_to_score, max(epochs, _FEWEST_EPOCHS)
        if each <= 0:
            notify("Leakage leaves out the likelihood-ratio attack and the controls, whose models need more seconds=.")
            return {}
        train = partial(_trained, start, epochs=epochs, seconds=each)
        half = self._members // 2  # The members are in random order.
        with seeded(0), torch.enable_grad():
            null = train(self._part(0, half))
            unseen = membership.confidence(null, *self._candidates)
            ratios = likelihood_ratios(np.stack([self._confidence, unseen]), self._candidates, train, models)
            positive = self._positive_control(start, 2 * each)
            of_test = None if self._test is None else membership.confidence(null, *self._test)

        def null_control(scores: membership.Scores) -> dict[str, Any]:
            """Of the model that trained on the first half of the members, on the second half and the outsiders."""
            return membership.as_control(scores[half : self._members], scores[self._members :])

        by_ratio = membership.summarize(*np.split(ratios[0], [self._members]))
        return {
            "likelihood_ratio": by_ratio | {"reference_models": models, "null_control": null_control(ratios[1])},
            "null_control": null_control(unseen),
            "positive_control": positive,
            "test_control": None if of_test is None else membership.as_control(unseen[half : self._members], of_test),
        }

    def _positive_control(self, start: nn.Module, seconds: float) -> dict[str, Any]:
        """Overfit a model to a few members, and tell those from as many other members as the attack has outsiders."""
        seen = min(self._members // 2, _OVERFITTED_IMAGES)
        overfitted = _trained(start, self._part(0, seen), _OVERFITTING_EPOCHS * _OVERFITTED_IMAGES / seen, seconds)
        scores = membership.confidence(overfitted, *self._part(0, min(seen + self._outsiders, self._members)))
        return membership.as_control(scores[:seen], scores[seen:])

    def _part(self, start: int, end: int) -> membership.Labelled:
        return self._candidates[0][start:end], self._candidates[1][start:end]


def _trained(start: nn.Module, data: membership.Labelled, epochs: float, seconds: float) -> Network:
    network = copy_of(start)
    set_exact_statistics(network, lambda: data[0].split(64), data[1])  # They must come from these images too.
    return train_reference(network, data, epochs, seconds)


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
    """Adam on the task's loss. The rate falls to zero with the epochs or with the `Work`, whichever ends first."""
    like, work = next(network.parameters()), Work(seconds, network)
    in_heads = {layer.linear.weight for layer in network.modules() if isinstance(layer, LinearHead)}
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(
        [{"params": [p for p in trained if (p in in_heads) == kind]} for kind in (False, True)]
    )
    batch_size = membership.batch_size_for(*data, _BATCH)
    steps = max(epochs * len(data[0]) / batch_size, 1)
    network.train()
    for step in range(math.ceil(steps)):
        done = max(step / steps, work.share_used)
        if done >= 1:
            break
        chosen = torch.randint(len(data[0]), (batch_size,))
        for group, peak in zip(optimizer.param_groups, (_LEARNING_RATE, _HEAD_RATE), strict=True):
            group["lr"] = peak * min(20 * done + 0.1, 1, 2 * (1 - done))
        optimizer.zero_grad()
        with work.doing("step"):
            task_of(data[1]).loss(network(data[0][chosen].to(like)), data[1][chosen].to(like.device)).backward()
            optimizer.step()
    network.eval()
    return lambda images: network(images.to(like))
