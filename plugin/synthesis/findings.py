"""Which findings of multi-label images occur together: measuring that with noise, and giving it to a release."""

import math

import torch

from lightning_wgt.data.images import ImageSet, probabilities_of
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.queries import FINDINGS, OFFSET_PART, GuidedVotes
from lightning_wgt.synthesis.spaces.basis import Basis

SHARE = 0.06
# At this clip, an image with one or two findings keeps nearly all its weight. Those with more count a little less.
_CLIP = 2.0
_DEVIATIONS_BY_CHANCE = 2.5
_COEFFICIENTS, _RIDGE = 200, 0.1


def co_occurrence(queries: NoisyQueries, share: float) -> torch.Tensor:
    """The share of the images in a row's class that are also in a column's. A pair that noise can explain gets 0."""
    classes, event = queries.classes, queries.event(share)
    query = GuidedVotes(FINDINGS, [torch.zeros(1, classes)] * classes, False, [_CLIP] * classes)
    pairs = torch.cat(queries.ask("findings together", query, event))[:, 2:] * _CLIP / OFFSET_PART
    pairs, noise = (pairs + pairs.T) / 2, queries.noise_std(event) * _CLIP / OFFSET_PART / math.sqrt(2)
    rates = (pairs * (pairs > _DEVIATIONS_BY_CHANCE * noise) / pairs.diagonal().clamp_min(noise)[:, None]).clamp(0, 1)
    rates[-1] = rates[:, -1] = 0  # The last class is that of the images without a finding.
    return rates.fill_diagonal_(1.0)


def add_findings(evolved: ImageSet, rates: torch.Tensor) -> None:
    """Give each class's images the other findings at these `rates`, starting with those that most look like them.

    A class evolves from all images with its finding, so some of its synthetic images show a second one already. A
    linear model that is fitted to the synthetic images alone tells which.
    """
    probabilities, labels = probabilities_of(evolved), torch.from_numpy(evolved.labels)
    basis = Basis(evolved.image_shape, _COEFFICIENTS)
    rows = torch.cat([basis.low(batch) for batch in evolved.batches()]).double()
    rows = rows - rows.mean(dim=0)
    moments = rows.T @ rows
    ridge = (_RIDGE * moments.diagonal().mean() + 1e-9) * torch.eye(len(moments))
    scores = rows @ torch.linalg.solve(moments + ridge, rows.T @ rates[labels].double())
    for label in labels.unique().tolist():
        own = labels == label
        ranks = scores[own].argsort(dim=0, descending=True).argsort(dim=0)
        probabilities[own.numpy()] = (ranks + 0.5 < rates[label] * len(ranks)).numpy()
