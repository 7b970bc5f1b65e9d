"""From noisy counts to a distribution over the candidates, and from that to the next population."""

import numpy as np
import torch

from lightning_wgt.errors import UsageError


def by_threshold(counts: torch.Tensor, threshold: float) -> torch.Tensor:
    return (counts - threshold).clamp_min(0)


def on_simplex(counts: torch.Tensor, total: float) -> torch.Tensor:
    """The nearest non-negative counts that add up to `total`."""
    ordered = counts.double().sort(descending=True).values
    thresholds = (ordered.cumsum(dim=0) - total) / torch.arange(1, len(counts) + 1)
    return by_threshold(counts, float(thresholds.max()))


def by_bounded_lipschitz(counts: torch.Tensor, total: float, points: torch.Tensor) -> torch.Tensor:
    """The nearest non-negative counts with that total, in the bounded-Lipschitz distance between `points`.

    In its primal form, mass moves from positive to negative counts at the cost of the distance, or is made or
    destroyed at the cost of the diameter.
    """
    from scipy import sparse
    from scipy.optimize import linprog

    mass = counts.double().numpy() / total
    givers, takers = np.flatnonzero(mass > 0), np.flatnonzero(mass <= 0)
    if not len(givers):
        return torch.zeros_like(counts)
    distances = torch.cdist(points.double(), points.double()).numpy()
    moves = distances[np.ix_(givers, takers)].flatten() / max(distances.max(), 1e-30)
    given = sparse.kron(sparse.eye(len(givers)), np.ones((1, len(takers))), format="csr")
    taken = sparse.kron(np.ones((1, len(givers))), sparse.eye(len(takers)), format="csr")
    order = np.concatenate([givers, takers])
    change = sparse.hstack([sparse.vstack([-given, taken]), sparse.eye(len(mass)), -sparse.eye(len(mass))]).tocsr()
    solution = linprog(
        np.concatenate([moves, np.ones(2 * len(mass))]),
        A_ub=-change, b_ub=mass[order], A_eq=np.asarray(change.sum(axis=0)), b_eq=[1 - mass.sum()],
    )  # fmt: skip
    if not solution.success:
        raise UsageError(f"The bounded-Lipschitz projection failed ({solution.message}). Use projection='simplex'.")
    mass[order] += change @ solution.x
    return torch.from_numpy(mass * total).float().clamp_min(0)


def resample(weights: torch.Tensor, count: int) -> torch.Tensor:
    """`count` indices in random order. Evenly spaced draws keep each index within one of its expected number."""
    cumulative = weights.double().cumsum(dim=0)
    points = (torch.arange(count) + torch.rand((), dtype=torch.float64)) / count * cumulative[-1]
    return torch.searchsorted(cumulative, points, right=True).clamp_max(len(weights) - 1)[torch.randperm(count)]
