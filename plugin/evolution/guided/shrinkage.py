"""Removing as much as possible of noise whose variance is known. All of this is post-processing."""

import math

import torch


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
