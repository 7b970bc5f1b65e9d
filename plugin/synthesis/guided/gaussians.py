"""The start of guided votes: each class's mean and covariance, from coarse statistics to finer ones.

Each query is posed in the units and axes that the one before found. Its answer is shrunk towards what all classes
share, because a classifier would learn any noise that differs between them. The keys of `SHARES` are the queries'
names in the ledger, and its values their shares of the budget.
"""

import math
from dataclasses import dataclass

import torch

from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.guided.estimates import Observed
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.queries import GuidedVotes, LogDistances, SecondMoments
from lightning_wgt.synthesis.spaces.basis import Basis

SHARES = {
    "centre 1": 0.005,
    "centre 2": 0.01,
    "distances": 0.005,
    "means": 0.04,
    "spectrum": 0.02,
    "shared moment": 0.11,
    "class moments": 0.185,
}


@dataclass
class ClassGaussians:
    axes: torch.Tensor
    """The principal axes that all classes share, as columns. Means and covariances are in these coordinates."""
    means: torch.Tensor
    covariances: torch.Tensor
    """Each class's covariance matrix on the leading axes."""
    variances: torch.Tensor
    """Each class's variance along every axis."""
    grain: torch.Tensor
    """The standard deviation of a coefficient in each high band."""


class GaussianEstimator:
    """Making one spends `SHARES` of the budget. `refine` asks again, and weighs the new answers with the old."""

    def __init__(
        self, queries: NoisyQueries, basis: Basis, sizes: torch.Tensor, start: torch.Tensor, leading: int
    ) -> None:
        self._queries, self._sizes, self._view, self._leading = queries, sizes, f"basis {basis.size}", leading
        self._centre, guess = _centre(queries, basis, sizes, start)
        # A clip that is too short pulls a class's mean to the centre, and a rare class lies far from the centre.
        query = LogDistances(self._view, [self._centre[None]] * len(sizes), False, guess)
        self._clips = estimates.distances(queries, "distances", SHARES["distances"], query, sizes)
        self._offsets = self._ask_for_means("means", SHARES["means"])
        means = self._centre + estimates.shrink(*self._offsets, basis.low_bands)
        mean_clip = float(sizes @ torch.tensor(self._clips) / sizes.sum())
        spreads, self._grain = _spectrum(queries, basis, sizes, means, mean_clip)
        typical = spreads.square().mean(dim=0)
        self._shared, self._axes = _shared_axes(queries, self._view, sizes, means, typical)
        self._variances = self._shared * (spreads**2 @ self._axes**2) / (typical @ self._axes**2)
        self._factors = estimates.whitening(self._shared[:leading])
        self._moments = self._ask_for_moments("class moments", SHARES["class moments"])

    def refine(self, share: float) -> None:
        self._offsets = _combined(self._offsets, self._ask_for_means("means again", 0.2 * share))
        self._moments = _combined(self._moments, self._ask_for_moments("class moments again", 0.8 * share))

    def estimate(self) -> ClassGaussians:
        observed, noise = self._moments
        shared_noise = 1 / (1 / noise).sum()
        prior = (self._shared[: self._leading] * self._factors**2).diag()
        mean_of_all = (observed / noise[:, None, None]).sum(dim=0) * shared_noise
        shared = prior + estimates.shrink_matrices((mean_of_all - prior)[None], shared_noise[None])[0]
        whitened = shared + estimates.shrink_matrices(observed - shared, noise)
        whitened = estimates.positive_part(whitened - 0.1 * prior) + 0.1 * prior
        covariances = whitened / self._factors / self._factors[:, None]
        return ClassGaussians(self._axes, self._means(), covariances, self._variances, self._grain)

    def _means(self) -> torch.Tensor:
        offsets, noise = self._offsets
        blocks = estimates.blocks(len(self._axes))
        return self._centre @ self._axes + estimates.shrink(offsets @ self._axes, noise, blocks)

    def _ask_for_means(self, name: str, share: float) -> Observed:
        query = GuidedVotes(self._view, [self._centre[None]] * len(self._sizes), False, self._clips)
        by_class = estimates.mean_offsets(self._queries, name, share, query, self._sizes)
        return estimates.joined(by_class, "offsets")

    def _ask_for_moments(self, name: str, share: float) -> Observed:
        projections = [self._axes[:, : self._leading] * self._factors] * len(self._sizes)
        query = SecondMoments(self._view, list((self._means() @ self._axes.T)[:, None]), False, projections)
        by_class = estimates.covariances(self._queries, name, share, query, list(self._sizes[:, None]))
        return estimates.joined(by_class, "matrices")


def _combined(first: Observed, second: Observed) -> Observed:
    weights = first[1] / (first[1] + second[1])
    return first[0].lerp(second[0], weights.view(-1, *[1] * (first[0].ndim - 1))), weights * second[1]


def _centre(
    queries: NoisyQueries, basis: Basis, sizes: torch.Tensor, start: torch.Tensor
) -> tuple[torch.Tensor, float]:
    """The mean of all images, and their typical distance from it."""
    centre, distance = start, 0.4 * math.sqrt(math.prod(basis.shape))
    for name in ("centre 1", "centre 2"):
        query = GuidedVotes(f"basis {basis.size}", [centre[None]] * len(sizes), True, [distance] * len(sizes))
        (found,) = estimates.mean_offsets(queries, name, SHARES[name], query, sizes.sum()[None])
        step = estimates.shrink(found.offsets, found.variances, basis.low_bands)[0]
        centre = centre + step
        distance = math.sqrt(max(found.distance**2 - float(step.square().sum()), (0.2 * found.distance) ** 2))
    return centre, distance


def _spectrum(
    queries: NoisyQueries, basis: Basis, sizes: torch.Tensor, means: torch.Tensor, clip: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class's standard deviation for each low coefficient, and for a coefficient of each high band."""
    padded = torch.nn.functional.pad(means, (0, len(basis.high_band_sizes)))
    query = GuidedVotes(f"basis {basis.size}", list(padded[:, None]), False, [1.15 * clip] * len(sizes), absolute=True)
    by_class = estimates.mean_offsets(queries, "spectrum", SHARES["spectrum"], query, sizes)
    observed, noise = estimates.joined(by_class, "offsets")
    low_sizes = basis.low_bands.bincount()
    low = torch.zeros(len(sizes), len(low_sizes)).index_add_(1, basis.low_bands, observed[:, : basis.size]) / low_sizes
    levels = torch.cat([low, observed[:, basis.size :] / basis.high_band_sizes.sqrt()], dim=1)
    variances = noise[:, None] / torch.cat([low_sizes, basis.high_band_sizes])
    shared_noise = 1 / (1 / variances).sum(dim=0)
    shared = ((levels / variances).sum(dim=0) * shared_noise).clamp_min(0)
    shared = (shared**3 / (shared**2 + shared_noise)).clamp_min(1e-3 * clip / math.sqrt(math.prod(basis.shape)))
    prior = (0.2 * shared) ** 2
    levels = (shared + (levels - shared) * prior / (prior + variances)).clamp_min(0.3 * shared)
    # The factors turn a mean absolute value into a standard deviation, for tails a little heavier than normal.
    return 1.35 * levels[:, : len(low_sizes)][:, basis.low_bands], 1.15 * levels[:, len(low_sizes) :]


def _shared_axes(
    queries: NoisyQueries, view: str, sizes: torch.Tensor, means: torch.Tensor, variances: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    factors = estimates.whitening(variances)
    query = SecondMoments(view, list(means[:, None]), True, [factors.diag()] * len(sizes))
    (found,) = estimates.covariances(queries, "shared moment", SHARES["shared moment"], query, [sizes.sum()[None]])
    prior = (variances * factors**2).diag()
    excess = estimates.shrink_spectrum(found.matrices[0] - prior, math.sqrt(found.variances[0]))
    whitened = estimates.positive_part(prior + excess)
    return estimates.principal_axes((whitened + 0.05 * prior) / factors / factors[:, None])
