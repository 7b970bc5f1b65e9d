"""The membership attacks on a Trainer's final model."""

import time
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import nn

from lightning_wgt.audit import membership, references
from lightning_wgt.common.copying import copy_of
from lightning_wgt.common.randomness import seeded
from lightning_wgt.data.images import ImageSet, one_for_each_patient
from lightning_wgt.dpsgd.head_statistics import Units, heads_in, inputs_of, set_exact_statistics
from lightning_wgt.errors import notify
from lightning_wgt.integration.audit import audit_images

_MOST_VALUES = 2**27
_FEWEST_EPOCHS = 4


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
    def __init__(self, trainer: L.Trainer, network: nn.Module, members: Any, outsiders: Any, count: int) -> None:
        members, outsiders = (
            images.subset(one_for_each_patient(images)) if isinstance(images, ImageSet) else images
            for images in (members, outsiders)
        )
        count = min(count, max(_MOST_VALUES // audit_images.sample(members, 1, trainer)[0].numel(), 1))
        inside, outside = membership.with_equal_label_shares(
            *(audit_images.sample(dataset, count, trainer) for dataset in (members, outsiders))
        )
        self._members = len(inside[0])
        self._candidates = (torch.cat([inside[0], outside[0]]), torch.cat([inside[1], outside[1]]))
        like, start = next(network.parameters()), time.monotonic()
        with seeded(0):
            self._confidence = membership.confidence(lambda images: network(images.to(like)), *self._candidates)
        self._seconds_to_score = time.monotonic() - start

    def by_loss(self) -> dict[str, Any]:
        return membership.summarize(*np.split(self._confidence, [self._members]))

    def by_likelihood_ratio(self, start: nn.Module, models: int, epochs: int, seconds: float) -> dict[str, Any] | None:
        each = seconds / models - self._seconds_to_score
        if each <= 0:
            notify("Leakage leaves out the likelihood-ratio attack, as its reference models need more seconds=.")
            return None

        def train(data: membership.Labelled) -> references.Network:
            network = copy_of(start)
            for head in heads_in(network):  # Its statistics must come from this half of the candidates too.
                set_exact_statistics(head, Units(inputs_of(head, network, data[0].split(64)), data[1][:, None]))
            return references.train_reference(network, data, max(epochs, _FEWEST_EPOCHS), each)

        with seeded(0), torch.enable_grad():
            ratios = references.likelihood_ratios(self._confidence, self._candidates, train, models)
        return membership.summarize(*np.split(ratios, [self._members])) | {"reference_models": models}
