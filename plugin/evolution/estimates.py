"""Guided votes and second moments, read as means and covariances with known noise."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr

from lightning_wgt.evolution import queries
from lightning_wgt.evolution.polls import Polls

_SPREAD_OF_LOG_LENGTH = 0.3
_SPREAD_OF_LOG_GUESS = 0.4

Observed = tuple[torch.Tensor, torch.Tensor]
"""Noisy estimates, one a row, and the variance of each one's noise."""


@dataclass(frozen=True)
class MeanOffsets:
    """For the candidates of one class."""

    counts: torch.Tensor
    offsets: torch.Tensor
    variances: torch.Tensor
    """Of the noise on each entry of a candidate's offset."""
    distance: float
    """The mean distance to the nearest candidate, drawn towards the clip where it is noisy."""


def mean_offsets(
    polls: Polls, name: str, share: float, query: queries.GuidedVotes, sizes: torch.Tensor
) -> list[MeanOffsets]:
    """`sizes` holds the noisy number of images behind each part of the answer."""
    event = polls.event(share)
    spread = polls.spread(event)
    estimates = []
    for sums, clip, size in zip(polls.ask(name, query, event), query.clips, sizes.tolist(), strict=False):
        counts = sums[:, 0] / queries.COUNT_PART
        counts = (counts + (size - counts.sum()) / len(counts)).clamp_min(
            min(spread / queries.COUNT_PART, size / len(counts))
        )
        unit = clip / queries.OFFSET_PART / counts
        per_vote = queries.DISTANCE_CAP / queries.DISTANCE_PART / size
        trust = 1 / (1 + len(counts) * (spread * per_vote / 0.4) ** 2)
        distance = clip * min(max(1 + trust * (float(sums[:, 1].sum()) * per_vote - 1), 0.1), queries.DISTANCE_CAP)
        estimates.append(MeanOffsets(counts, sums[:, 2:] * unit[:, None], (spread * unit) ** 2, distance))
    return estimates


def distances(polls: Polls, name: str, share: float, query: queries.LogDistances, sizes: torch.Tensor) -> list[float]:
    """Each class's typical distance. It departs from that of all images only as far as noise cannot explain."""
    event = polls.event(share)
    sums = torch.cat(polls.ask(name, query, event)) * queries.LOG_DISTANCE_CAP
    spread = polls.spread(event) * queries.LOG_DISTANCE_CAP
    shared = sums.sum() / sizes.sum()
    shared = shared / (1 + len(sizes) * (spread / sizes.sum() / _SPREAD_OF_LOG_GUESS) ** 2)
    own = sums / sizes - shared
    own = own.sign() * (own**2 - (2.5 * spread / sizes) ** 2).clamp_min(0).sqrt()
    return (query.guess * (shared + own).clamp(-queries.LOG_DISTANCE_CAP, queries.LOG_DISTANCE_CAP).exp()).tolist()


@dataclass(frozen=True)
class Covariances:
    """For the candidates of one class, in the coordinates of the projection that was asked for."""

    matrices: torch.Tensor
    variances: torch.Tensor
    """Of the noise on each entry off the diagonal."""


def covariances(
    polls: Polls, name: str, share: float, query: queries.SecondMoments, counts: list[torch.Tensor]
) -> list[Covariances]:
    """The projections must be scaled so that a typical offset has about length 1."""
    event = polls.event(share)
    spread = polls.spread(event)
    estimates = []
    for sums, count in zip(polls.ask(name, query, event), counts, strict=True):
        size = float(count.sum())
        kept = float(sums.diagonal(dim1=1, dim2=2).sum()) / size
        trust = 1 / (1 + sums.shape[0] * sums.shape[1] * (spread / size / 0.1) ** 2)
        unit = _undo_clipping(0.8 + trust * (kept - 0.8)) / count
        estimates.append(Covariances((sums + sums.mT) / 2 * unit[:, None, None], (spread * unit) ** 2 / 2))
    return estimates


def joined(found: list[MeanOffsets] | list[Covariances], field: str) -> Observed:
    """Over all classes."""
    return torch.cat([getattr(own, field) for own in found]), torch.cat([own.variances for own in found])


def _undo_clipping(kept: float) -> float:
    """E[ρ²] / E[min(ρ², 1)] for log-normal lengths ρ, given the latter."""
    middle, width = np.linspace(-4, 0.6, 50), 2 * _SPREAD_OF_LOG_LENGTH
    whole = np.exp(middle + width**2 / 2)
    clipped = whole * ndtr(-middle / width - width) + ndtr(middle / width)
    return float(np.interp(kept, clipped, whole / clipped))


def whitening(variances: torch.Tensor) -> torch.Tensor:
    """Factors for axes with these variances that give a typical offset the length 1.

    Whitening half-way lets weak axes rise above the noise without drowning the strong ones.
    """
    factors = variances.clamp_min(1e-12) ** -0.25
    return factors / math.sqrt(float((variances * factors**2).sum()) or 1.0)
