"""The membership attacks on a Trainer's final model."""

import time
from functools import partial
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import nn

from lightning_wgt.audit import membership, references
from lightning_wgt.common.copying import copy_of
from lightning_wgt.common.randomness import seeded
from lightning_wgt.data.images import ImageSet, independent
from lightning_wgt.dpsgd.head_statistics import Units, heads_in, inputs_of, set_exact_statistics
from lightning_wgt.errors import notify
from lightning_wgt.integration.audit import audit_images

_MOST_VALUES = 2**27
_FEWEST_EPOCHS = 4
_OVERFITTED_IMAGES, _OVERFITTING_EPOCHS = 128, 100


def untrained_copy(module: nn.Module, *, resumed: bool) -> nn.Module:
    """The reference models' start. After a resume the weights have seen the members, so they are drawn anew."""
    start = with_two_logits(copy_of(module))
    with seeded(0):
        for layer in start.modules() if resumed else ():
            if any(parameter.requires_grad for parameter in layer.parameters()):
                getattr(layer, "reset_parameters", lambda: None)()
    return start


def with_two_logits(network: nn.Module) -> nn.Module:
    """Cross-entropy on the logits (0, z) is binary cross-entropy on z, so the attacks fit a model with one logit."""
    network.register_forward_hook(_pad_a_single_logit)
    return network


def _pad_a_single_logit(network: nn.Module, inputs: Any, logits: Any) -> Any:
    if isinstance(logits, torch.Tensor) and logits.ndim <= 2 and logits.numel() == len(inputs[0]):
        return nn.functional.pad(logits.reshape(-1, 1), (1, 0))
    return logits


class MembershipAudit:
    """The attacks on one model, and their controls. `test` are further images, which are only checked for a shift."""

    def __init__(
        self, trainer: L.Trainer, network: nn.Module, members: Any, outsiders: Any, count: int, test: Any = None
    ) -> None:
        count = min(count, max(_MOST_VALUES // audit_images.sample(members, 1, trainer)[0].numel(), 1))

        def some_of(images: Any, most: int) -> membership.Labelled:
            chosen = images.subset(independent(images)) if isinstance(images, ImageSet) else images
            return audit_images.sample(chosen, most, trainer)

        inside, outside = membership.with_equal_label_shares(some_of(members, count), some_of(outsiders, count))
        self._test = (
            None if test is None else membership.with_equal_label_shares(inside, some_of(test, count // 4 + 1))[1]
        )
        self._members, self._outsiders = len(inside[0]), len(outside[0])
        self._candidates = (torch.cat([inside[0], outside[0]]), torch.cat([inside[1], outside[1]]))
        like, start = next(network.parameters()), time.monotonic()
        with seeded(0):
            self._confidence = membership.confidence(lambda images: network(images.to(like)), *self._candidates)
        self._seconds_to_score = time.monotonic() - start

    def by_loss(self) -> dict[str, Any]:
        return membership.summarize(*np.split(self._confidence, [self._members]))

    def with_trained_models(self, start: nn.Module, models: int, epochs: int, seconds: float) -> dict[str, Any]:
        """The likelihood-ratio attack, in `seconds`, and the controls, which take up to three models' time more."""
        each, epochs = seconds / models - self._seconds_to_score, max(epochs, _FEWEST_EPOCHS)
        if each <= 0:
            notify("Leakage leaves out the likelihood-ratio attack and the controls, whose models need more seconds=.")
            return {}
        train = partial(_trained, start, epochs=epochs, seconds=each)
        half = self._members // 2  # The members are in random order.
        with seeded(0), torch.enable_grad():
            null = train(self._part(0, half))
            unseen = membership.confidence(null, *self._candidates)
            ratios = references.likelihood_ratios(np.stack([self._confidence, unseen]), self._candidates, train, models)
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


def _trained(start: nn.Module, data: membership.Labelled, epochs: float, seconds: float) -> references.Network:
    network = copy_of(start)
    for head in heads_in(network):  # Its statistics must come from these images too.
        set_exact_statistics(head, Units(inputs_of(head, network, data[0].split(64)), data[1][:, None]))
    return references.train_reference(network, data, epochs, seconds)
