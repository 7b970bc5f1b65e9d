"""The class sizes, mean and covariance that a `LinearHead` needs, measured with noise or exactly.

A unit is one record, or all that was drawn of one patient.

Guarantee: each of the three sums is over one term for each unit, whose L2 norm is at most 1. Each is released once by a
Gaussian mechanism, and all that follows is post-processing.
Assumes: a unit's features and labels depend on no other unit.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.peers.group import Group
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget, GaussianEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource

SHARES = {"class sizes": 0.02, "feature mean": 0.06, "feature covariance": 0.2}
"""The part of the budget's μ² that each takes. The steps get the rest."""
_SMALLEST_VARIANCE = 1e-3
_MOST_ERROR_TO_WHITEN = 0.6
"""The expected length of the noise in the features' mean. The features themselves have the length 1."""
_LEAST_OF_THE_MEAN = 0.05
_ROWS_AT_A_TIME = 4096

Measure = Callable[[str, torch.Tensor], tuple[torch.Tensor, float]]
"""From a named sum over the units to their mean, and the standard deviation of the noise in each of its entries."""


class Units(NamedTuple):
    """Units of one size."""

    features: torch.Tensor
    """(units, rows, width)"""
    classes: torch.Tensor | None
    """(units, records, classes): whether each record is in each class. None if the batch has no such labels."""

    @classmethod
    def of(cls, head: LinearHead, features: torch.Tensor, labels: torch.Tensor | None, records: int = 1) -> "Units":
        """`labels` are those of each unit's `records`, in any shape."""
        if labels is None:
            return cls(features, None)
        flat = labels.reshape(len(features), -1).cpu()
        return cls(features, head.task.classes_of_units(flat, records, len(head.log_shares)))


def events_for(budget: Budget) -> dict[str, GaussianEvent]:
    return {name: GaussianEvent(1 / (gaussian_mu(budget) * math.sqrt(share))) for name, share in SHARES.items()}


def privately(
    events: Mapping[str, GaussianEvent],
    ledger: Ledger,
    noise: NoiseSource,
    units: int,
    group: Group,
    device: torch.device,
) -> Measure:
    """Collective. Unless the noise is pooled, each site adds all of it, and the sites' sums are then added up.

    `units` is the size in the run's plan, and not the true number, which the results would then give away. A rank
    whose records another rank already covers passes `units=0`. Its ledger gets the events all the same.
    """

    def measure(name: str, exact: torch.Tensor) -> tuple[torch.Tensor, float]:
        mechanism = Mechanism(events[name], 1.0, ledger, noise)
        total = mechanism.release_once(name, lambda: exact)
        if ledger.pool is not None:
            terms = ledger.pool.terms
            everyone = terms.settings["units"]
            return total.double() / everyone, mechanism.scale * math.sqrt(terms.variance) / everyone
        total = total.to(device) * bool(units)
        group.sum_in_place(total)
        counts, variances = zip(*group.all_gather((units, mechanism.scale**2 * bool(units))), strict=True)
        return total.cpu().double() / sum(counts), math.sqrt(sum(variances)) / sum(counts)

    return measure


@torch.no_grad()
def set_statistics(head: LinearHead, stacks: list[Units], measure: Measure) -> None:
    classes, width = len(head.log_shares), len(head.centre)
    counts, total, products = (torch.zeros(shape).double() for shape in (classes, width, (width, width)))
    parts = [part for stack in stacks for part in stack.features.split(_ROWS_AT_A_TIME) if part.numel()]
    for _, is_in in stacks:
        if is_in is not None:
            counts += _class_shares(is_in).sum(dim=0)
    for part in parts:
        total += _unit_length(part).mean(dim=1).sum(dim=0)
    shares, shares_noise = measure("class sizes", counts)
    centre, noise = measure("feature mean", total)
    if noise * math.sqrt(width) > _MOST_ERROR_TO_WHITEN:
        # The covariance would be noise alone, so its part of the budget measures the mean a second time.
        second, second_noise = measure("feature covariance", total)
    else:
        for part in parts:
            rows = _unit_length(_unit_length(part) - _shrunk(centre, noise)).flatten(0, 1)
            products += rows.T @ rows / part.shape[1]
        second, second_noise = measure("feature covariance", products)
    if second.ndim == 1:  # A ledger from before the mean was measured twice may hold the covariance all the same.
        weight = second_noise**2 / (noise**2 + second_noise**2)
        centre, noise = weight * centre + (1 - weight) * second, noise * math.sqrt(weight)
    else:
        # Noise alone gives eigenvalues of up to noise · √(2 · width), so smaller ones are not trusted.
        variances, axes = torch.linalg.eigh((second + second.T) / 2)
        floor = second_noise * math.sqrt(2 * width) / 2 + _SMALLEST_VARIANCE
        head.whitening.copy_(axes * (variances.clamp_min(0) + floor).rsqrt() @ axes.T)
    head.centre.copy_(_shrunk(centre, noise))
    head.log_shares.copy_(head.task.prior_logits(shares, max(shares_noise, 1e-6)))


def _shrunk(mean: torch.Tensor, noise: float) -> torch.Tensor:
    """James and Stein's estimate. With few patients the noise is longer than the mean, and would drown the features."""
    return mean * max(1 - len(mean) * noise**2 / max(float(mean @ mean), 1e-30), _LEAST_OF_THE_MEAN)


def _class_shares(is_in: torch.Tensor) -> torch.Tensor:
    """For each unit, the share of its records in each class, scaled down if that vector is longer than 1."""
    shares = is_in.double().mean(dim=1)
    return shares / shares.norm(dim=1, keepdim=True).clamp_min(1.0)


def set_exact_statistics(
    network: nn.Module, batches: Callable[[], Iterable[torch.Tensor]], labels: torch.Tensor
) -> None:
    """Of the network's heads. Only for data that is public, or for a model that claims no privacy."""
    for head in heads_in(network):
        units = Units.of(head, inputs_of(head, network, batches()), labels)
        set_statistics(head, [units], lambda _, total: (total / len(labels), 0.0))


def heads_in(module: nn.Module) -> list[LinearHead]:
    return [layer for layer in module.modules() if isinstance(layer, LinearHead)]


@torch.no_grad()
def inputs_of(head: LinearHead, network: nn.Module, batches: Iterable[torch.Tensor]) -> torch.Tensor:
    """What reaches `head` for each image, as `Units.features`. `network` must keep the images of a batch apart."""
    found: list[torch.Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0].cpu())):
        for batch in batches:
            network(batch.to(head.centre))
    return torch.cat(found)[:, None]


def _unit_length(rows: torch.Tensor) -> torch.Tensor:
    """A row that is not finite becomes zero."""
    return (rows.double() / rows.double().norm(dim=-1, keepdim=True).clamp_min(1e-12)).nan_to_num(0, 0, 0)
