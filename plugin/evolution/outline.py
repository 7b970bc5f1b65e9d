"""The start of guided votes: each class's mean and covariance, from coarse statistics to finer ones.

Each step is asked in the units and axes that the step before found, and is shrunk towards what all classes share.
A classifier would seize on any noise that differs between the classes.
"""

import math
from dataclasses import dataclass

import torch

from lightning_wgt.evolution import estimates, shrinkage
from lightning_wgt.evolution.basis import Basis
from lightning_wgt.evolution.polls import Polls
from lightning_wgt.evolution.queries import GuidedVotes, SecondMoments

SHARES = {
    "centre 1": 0.005,
    "centre 2": 0.01,
    "means": 0.04,
    "spectrum": 0.02,
    "shared moment": 0.11,
    "class moments": 0.21,
}


@dataclass
class Outline:
    axes: torch.Tensor
    """The principal axes that all classes share, as columns. Means and covariances are in these coordinates."""
    means: torch.Tensor
    covariances: torch.Tensor
    """For the leading axes."""
    variances: torch.Tensor
    """For all axes."""
    grain: torch.Tensor
    """The standard deviation of a coefficient in each high band."""


def find_outline(polls: Polls, basis: Basis, sizes: torch.Tensor, start: torch.Tensor, leading: int) -> Outline:
    view, classes = f"basis {basis.size}", len(sizes)
    centre, distance = start, 0.4 * math.sqrt(math.prod(basis.shape))
    for name in ("centre 1", "centre 2"):
        query = GuidedVotes(view, [centre[None]] * classes, True, [distance] * classes)
        (found,) = estimates.mean_offsets(polls, name, SHARES[name], query, sizes.sum()[None])
        step = shrinkage.shrink(found.offsets, found.variances, basis.low_bands)[0]
        centre, distance = (
            centre + step,
            math.sqrt(max(found.distance**2 - float(step.square().sum()), (0.2 * found.distance) ** 2)),
        )

    query = GuidedVotes(view, [centre[None]] * classes, False, [distance] * classes)
    by_class = estimates.mean_offsets(polls, "means", SHARES["means"], query, sizes)
    offsets, noise = (torch.cat([getattr(found, field) for found in by_class]) for field in ("offsets", "variances"))
    means = centre + shrinkage.shrink(offsets, noise, basis.low_bands)

    spreads, grain = _spectrum(polls, basis, sizes, means, distance)
    typical = spreads.square().mean(dim=0)
    variances, axes = _shared_axes(polls, view, sizes, means, typical)
    means = centre @ axes + shrinkage.shrink(offsets @ axes, noise, shrinkage.blocks(basis.size))
    covariances = _class_covariances(polls, view, sizes, means @ axes.T, axes[:, :leading], variances[:leading])
    return Outline(axes, means, covariances, variances * (spreads**2 @ axes**2) / (typical @ axes**2), grain)


def _spectrum(
    polls: Polls, basis: Basis, sizes: torch.Tensor, means: torch.Tensor, clip: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class's standard deviation for each low coefficient, and for a coefficient of each high band."""
    padded = torch.nn.functional.pad(means, (0, len(basis.high_band_sizes)))
    query = GuidedVotes(f"basis {basis.size}", list(padded[:, None]), False, [1.15 * clip] * len(sizes), absolute=True)
    by_class = estimates.mean_offsets(polls, "spectrum", SHARES["spectrum"], query, sizes)
    observed, noise = (torch.cat([getattr(found, field) for found in by_class]) for field in ("offsets", "variances"))
    low_sizes = basis.low_bands.bincount()
    low = torch.zeros(len(sizes), len(low_sizes)).index_add_(1, basis.low_bands, observed[:, : basis.size]) / low_sizes
    levels = torch.cat([low, observed[:, basis.size :] / basis.high_band_sizes.sqrt()], dim=1)
    variances = noise[:, None] / torch.cat([low_sizes, basis.high_band_sizes])
    shared_noise = 1 / (1 / variances).sum(dim=0)
    shared = ((levels / variances).sum(dim=0) * shared_noise).clamp_min(0)
    shared = (shared**3 / (shared**2 + shared_noise)).clamp_min(1e-3 * clip / math.sqrt(math.prod(basis.shape)))
    prior = (0.2 * shared) ** 2
    levels = (shared + (levels - shared) * prior / (prior + variances)).clamp_min(0.3 * shared)
    # From a mean size to a standard deviation, for tails a little heavier than normal.
    return 1.35 * levels[:, : len(low_sizes)][:, basis.low_bands], 1.15 * levels[:, len(low_sizes) :]


def _shared_axes(
    polls: Polls, view: str, sizes: torch.Tensor, means: torch.Tensor, variances: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    factors = estimates.whitening(variances)
    query = SecondMoments(view, list(means[:, None]), True, [factors.diag()] * len(sizes))
    (found,) = estimates.covariances(polls, "shared moment", SHARES["shared moment"], query, [sizes.sum()[None]])
    prior = (variances * factors**2).diag()
    whitened = shrinkage.positive_part(
        prior + shrinkage.shrink_spectrum(found.matrices[0] - prior, math.sqrt(found.variances[0]))
    )
    return shrinkage.principal_axes((whitened + 0.05 * prior) / factors / factors[:, None])


def _class_covariances(
    polls: Polls, view: str, sizes: torch.Tensor, means: torch.Tensor, axes: torch.Tensor, variances: torch.Tensor
) -> torch.Tensor:
    factors = estimates.whitening(variances)
    query = SecondMoments(view, list(means[:, None]), False, [axes * factors] * len(sizes))
    by_class = estimates.covariances(polls, "class moments", SHARES["class moments"], query, list(sizes[:, None]))
    observed, noise = (torch.cat([getattr(found, field) for found in by_class]) for field in ("matrices", "variances"))
    shared_noise = 1 / (1 / noise).sum()
    prior = (variances * factors**2).diag()
    pooled = (observed / noise[:, None, None]).sum(dim=0) * shared_noise
    shared = prior + shrinkage.shrink_matrices((pooled - prior)[None], shared_noise[None])[0]
    whitened = shared + shrinkage.shrink_matrices(observed - shared, noise)
    return (shrinkage.positive_part(whitened - 0.1 * prior) + 0.1 * prior) / factors / factors[:, None]
