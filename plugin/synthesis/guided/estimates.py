"""Means and covariances from guided votes and second moments, and removing as much of their known noise as possible.

All of this is post-processing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import ndtr

from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.queries import (
    COUNT_PART,
    DISTANCE_CAP,
    DISTANCE_PART,
    LOG_DISTANCE_CAP,
    OFFSET_PART,
    VALUE_PART,
    GuidedVotes,
    LogDistances,
    SecondMoments,
)

_SPREAD_OF_LOG_LENGTH = 0.3
_SPREAD_OF_LOG_GUESS = 0.4
# A gain is the weight of the images behind an answer, divided by their class count. These are its prior.
_TYPICAL_GAIN, _SPREAD_OF_GAIN, _SPREAD_OF_CLASS_GAINS = 1.5, 1.0, 0.2

Observed = tuple[torch.Tensor, torch.Tensor]
"""Noisy estimates, one a row, and the variance of each one's noise."""


def total_weights(
    queries: NoisyQueries, counts: Sequence[torch.Tensor], sigma: float, sizes: torch.Tensor
) -> torch.Tensor:
    """The weight of all images behind each part of an answer, by which its sums are divided to give means.

    Without patients that is the class count, `sizes`. With them, a patient whose images differ keeps more weight
    under clipping than one whose images agree, and how much depends on the query. So it is read from the answer's
    own `counts`, whose entries have the noise `sigma`, and is drawn towards a gain that all classes share.
    """
    if not queries.clips_patients:
        return sizes
    observed = torch.stack([own.sum() for own in counts])
    noise = sigma**2 * torch.tensor([own.numel() for own in counts])
    trust = 1 / (1 + noise.sum() / (_SPREAD_OF_GAIN * sizes.sum()) ** 2)
    gain = _TYPICAL_GAIN + trust * (observed.sum() / sizes.sum() - _TYPICAL_GAIN)
    # No query clips a patient harder than the class counts do, unless it pools the classes that the patient is in.
    least = math.sqrt(len(sizes) / queries.classes)
    expected = gain.clamp_min(least) * sizes
    trust = 1 / (1 + noise / (_SPREAD_OF_CLASS_GAINS * expected) ** 2)
    return (expected + trust * (observed - expected)).maximum(expected / 2)


@dataclass(frozen=True)
class MeanOffsets:
    """For the candidates of one class."""

    counts: torch.Tensor
    """Scaled to add up to about the class count."""
    offsets: torch.Tensor
    variances: torch.Tensor
    """Of the noise on each entry of a candidate's offset."""
    distance: float
    """The mean distance to the nearest candidate, drawn towards the clip where it is noisy."""


def mean_offsets(
    queries: NoisyQueries, name: str, share: float, query: GuidedVotes, sizes: torch.Tensor
) -> list[MeanOffsets]:
    """`sizes` holds the noisy number of images behind each part of the answer."""
    event = queries.event(share)
    sigma = queries.noise_std(event)
    parts = queries.ask(name, query, event)
    weights = _counted_weights(queries, parts, sigma, sizes)
    estimates = []
    for sums, clip, size, gain in zip(parts, query.clips, weights.tolist(), weights / sizes, strict=False):
        counts = sums[:, 0] / COUNT_PART
        counts = (counts + (size - counts.sum()) / len(counts)).clamp_min(min(sigma / COUNT_PART, size / len(counts)))
        unit = clip / OFFSET_PART / counts
        per_vote = DISTANCE_CAP / DISTANCE_PART / size
        trust = 1 / (1 + len(counts) * (sigma * per_vote / 0.4) ** 2)
        distance = clip * min(max(1 + trust * (float(sums[:, 1].sum()) * per_vote - 1), 0.1), DISTANCE_CAP)
        estimates.append(MeanOffsets(counts / gain, sums[:, 2:] * unit[:, None], (sigma * unit) ** 2, distance))
    return estimates


def distances(queries: NoisyQueries, name: str, share: float, query: LogDistances, sizes: torch.Tensor) -> list[float]:
    """Each class's typical distance. It departs from that of all images only as far as noise cannot explain."""
    event = queries.event(share)
    parts = queries.ask(name, replace(query, counted=queries.clips_patients), event)
    sizes = _counted_weights(queries, parts, queries.noise_std(event), sizes)
    unit = LOG_DISTANCE_CAP / (VALUE_PART if queries.clips_patients else 1)
    sums, sigma = torch.cat(parts)[:, -1] * unit, queries.noise_std(event) * unit
    shared = sums.sum() / sizes.sum()
    shared = shared / (1 + len(sizes) * (sigma / sizes.sum() / _SPREAD_OF_LOG_GUESS) ** 2)
    own = sums / sizes - shared
    own = own.sign() * (own**2 - (2.5 * sigma / sizes) ** 2).clamp_min(0).sqrt()
    return (query.guess * (shared + own).clamp(-LOG_DISTANCE_CAP, LOG_DISTANCE_CAP).exp()).tolist()


@dataclass(frozen=True)
class Covariances:
    """For the candidates of one class, in the coordinates of the projection that was asked for."""

    matrices: torch.Tensor
    variances: torch.Tensor
    """Of the noise on each entry off the diagonal."""


def covariances(
    queries: NoisyQueries, name: str, share: float, query: SecondMoments, counts: list[torch.Tensor]
) -> list[Covariances]:
    """The projections must be scaled so that a typical offset has about length 1."""
    event = queries.event(share)
    sigma = queries.noise_std(event)
    parts = queries.ask(name, replace(query, counted=queries.clips_patients), event)
    if queries.clips_patients:
        sizes = torch.stack([count.sum() for count in counts])
        gains = _counted_weights(queries, parts, sigma, sizes) / sizes
        counts = [count * gain * VALUE_PART for count, gain in zip(counts, gains, strict=True)]
        parts = [part[:, 1:].unflatten(1, (math.isqrt(part.shape[1] - 1), -1)) for part in parts]
    estimates = []
    for sums, count in zip(parts, counts, strict=True):
        size = float(count.sum())
        kept = float(sums.diagonal(dim1=1, dim2=2).sum()) / size
        trust = 1 / (1 + sums.shape[0] * sums.shape[1] * (sigma / size / 0.1) ** 2)
        unit = _undo_clipping(0.8 + trust * (kept - 0.8)) / count
        estimates.append(Covariances((sums + sums.mT) / 2 * unit[:, None, None], (sigma * unit) ** 2 / 2))
    return estimates


def joined(found: list[MeanOffsets] | list[Covariances], field: str) -> Observed:
    """The estimates in `field` and their variances, with the rows of all classes joined."""
    return torch.cat([getattr(own, field) for own in found]), torch.cat([own.variances for own in found])


def _counted_weights(
    queries: NoisyQueries, parts: list[torch.Tensor], sigma: float, sizes: torch.Tensor
) -> torch.Tensor:
    """`total_weights` for an answer whose rows start with a count."""
    counts = [part[:, 0] / COUNT_PART for part in parts]
    return total_weights(queries, counts, sigma / COUNT_PART, sizes)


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


def blocks(size: int) -> torch.Tensor:
    """Runs of indices that grow by half each time. Along a falling spectrum, a run's entries are of like size."""
    return ((torch.arange(size) + 3.0).log() / math.log(1.5)).long().unique(return_inverse=True)[1]


def shrink(observed: torch.Tensor, variances: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Empirical Bayes, for rows with known noise `variances`, where a group's columns share one signal variance."""
    observed, variances = observed.double(), variances.double().clamp_min(1e-30)[:, None]
    trust = (variances.min() / variances) ** 2
    excess = (trust * (observed**2 - variances)).sum(dim=0) / trust.sum()
    sizes = groups.bincount().clamp_min(1)
    signal = groups.bincount(excess) / sizes
    # One standard error is taken off, or pure noise would be let through half of the time.
    error = variances.min() * (2 / trust.sum() / sizes).sqrt()
    signal = (signal - error).clamp_min(0)[groups]
    return (observed * signal / (signal + variances)).float()


def shrink_matrices(observed: torch.Tensor, variances: torch.Tensor) -> torch.Tensor:
    """`shrink` for symmetric matrices in a basis ordered by variance. `variances` are those off the diagonal."""
    block = blocks(observed.shape[1])
    count = int(block.max()) + 1
    groups = torch.maximum(block[:, None], block) * count + torch.minimum(block[:, None], block)
    groups += torch.eye(len(block), dtype=torch.int64) * count**2
    # The diagonal has twice the noise variance.
    weights = 1 - (1 - math.sqrt(0.5)) * torch.eye(len(block))
    return shrink((observed * weights).flatten(1), variances, groups.flatten()).view_as(observed) / weights


def shrink_spectrum(observed: torch.Tensor, sigma: float) -> torch.Tensor:
    """Drop the eigenvalues that symmetric noise alone would give, and undo its inflation of the others."""
    values, vectors = torch.linalg.eigh(observed)
    values = values.sign() * (values**2 - 4 * sigma**2 * len(observed)).clamp_min(0).sqrt()
    return (vectors * values) @ vectors.T


def positive_part(matrix: torch.Tensor) -> torch.Tensor:
    root = square_root(matrix)
    return root.mT @ root


def square_root(matrices: torch.Tensor) -> torch.Tensor:
    """The symmetric R for which unit normal rows times R have the positive part of `matrices` as covariance."""
    values, vectors = torch.linalg.eigh(matrices.double())
    return ((vectors * values.clamp_min(0).sqrt()[..., None, :]) @ vectors.mT).float()


def principal_axes(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Variances in falling order, and their axes as columns, with signs that rounding cannot flip on a resume."""
    values, vectors = torch.linalg.eigh(matrix.double())
    vectors = vectors * torch.where(torch.linspace(1, 2, len(matrix)).double() @ vectors < 0, -1.0, 1.0)
    return values.flip(0).clamp_min(1e-10).float(), vectors.flip(1).float()
