"""Private Evolution as published (Lin et al.), with the multi-scale variations of González, Fanti and Ramdas."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median_low

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.console import progress
from lightning_wgt.data.release_files import family_numbers
from lightning_wgt.errors import UsageError
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.engine import Drawn, Engine, Kept, resample
from lightning_wgt.synthesis.generators import Pool
from lightning_wgt.synthesis.guided import estimates
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.queries import Votes

_MOST_ROUNDS, _LARGEST_POPULATION = 30, 1000
_ROUNDS_IF_SLOW, _POPULATION_IF_SLOW, _SCALES_IF_SLOW = 5, 16, (0.25, 0.5)


@dataclass(frozen=True)
class CountPlan:
    rounds: int
    populations: list[int]
    scales: list[float]
    """One variation of each parent at each of these."""


def plan_counts(method: Method, queries: NoisyQueries, sizes: torch.Tensor, candidates: CandidateSource) -> CountPlan:
    """The sizes that the convergence theorem asks for.

    With n a class's size, and s the noise on a count divided by n, these are 2 ln(nε) rounds, two variations at each
    of L = log₂(1/√s) doubling scales, and a population of 1 / (s √(2L + 1)).
    """
    typical, slow = float(sizes.mean()), candidates.is_slow
    rounds = round(2 * math.log(max(typical * queries.budget.epsilon / math.sqrt(queries.variance), 2.0)))
    rounds = method.rounds or min(rounds, _ROUNDS_IF_SLOW if slow and not candidates.has_pool else _MOST_ROUNDS)
    sigma = queries.noise_std(queries.round_event(rounds))
    finest = math.sqrt(min(max(sigma / typical, 1e-4), 0.25))
    ladder = [min(finest * 2**level, 1.0) for level in range(1, math.ceil(-math.log2(finest)) + 1)]
    scales = list(method.scales or (_SCALES_IF_SLOW if slow else 2 * ladder))
    largest = _POPULATION_IF_SLOW if slow else _LARGEST_POPULATION
    if method.projection == "bounded_lipschitz":  # The linear programme grows with the square of the candidates.
        largest = min(largest, 600 // (len(scales) + 1))
    wanted = (sizes / sigma / math.sqrt(len(scales) + 1)).round().clamp(4, max(largest, 4)).long().tolist()
    return CountPlan(rounds, [method.population or size for size in wanted], scales)


class CountEngine(Engine):
    def __init__(
        self, method: Method, candidates: CandidateSource, queries: NoisyQueries, sizes: torch.Tensor, kept: Kept
    ) -> None:
        super().__init__(method, candidates, queries, sizes, kept)
        self.plan = plan_counts(method, queries, sizes, candidates)
        self.populations: list[torch.Tensor] = []
        self._drawn = [0] * len(sizes)
        self._late: list[list[torch.Tensor]] = [[] for _ in sizes]
        self._late_families: list[list[NDArray[np.int64]]] = [[] for _ in sizes]

    def rounds(self) -> Iterator[None]:
        """Evolve, pausing at the start and after each round."""
        candidates, plan = self._candidates, self.plan
        event = self._queries.round_event(plan.rounds)
        self.populations = [candidates.random(label, size) for label, size in enumerate(plan.populations)]
        yield
        for number in progress(range(plan.rounds), "Private Evolution"):
            vary = candidates.vary if number == plan.rounds - 1 else candidates.vary_cheaply
            offspring = [
                torch.cat([parents, *(vary(parents, scale, label) for scale in plan.scales)])
                for label, parents in enumerate(self.populations)
            ]
            points = [self._embed(samples, label) for label, samples in enumerate(offspring)]
            query = Votes("embedder", points, False, self._method.top_k)
            sigma = self._queries.noise_std(event, query.sensitivity(l1=self._method.noise == "laplace"))
            votes = self._queries.ask(f"round {number + 1}", query, event)
            for label, (counts, total) in enumerate(zip(votes, self._totals(votes, sigma), strict=True)):
                chosen = self._select(label, counts, total, sigma, points[label])
                if chosen is not None:
                    self.populations[label] = offspring[label][chosen]
                if number >= 2 * plan.rounds // 3:
                    self._keep(label, chosen)
            yield

    def preview(self, label: int, count: int) -> torch.Tensor:
        return self._candidates.render(self.populations[label][:count])

    def draw(self, label: int, count: int) -> Drawn:
        """What is left of the last population. If more is wanted, variations of the late rounds' populations."""
        if count <= len(self.populations[label]) - self._drawn[label]:
            chosen = torch.arange(self._drawn[label], self._drawn[label] + count)
            samples, families = self.populations[label][chosen], self._late_families[label][-1][chosen.numpy()]
            self._drawn[label] += count
        else:
            late = torch.cat(self._late[label])
            chosen = resample(torch.ones(len(late)), count)
            # The middle scale suits best: no vote follows to weed out coarse variations, and fine ones are near copies.
            samples = self._candidates.vary(late[chosen], median_low(self.plan.scales), label)
            families = np.concatenate(self._late_families[label])[chosen.numpy()]
        images = self._candidates.render(samples)
        # A pool's variation is another of its pictures, and no relative of the parent.
        return Drawn(images, family_numbers(images.numpy()) if isinstance(self._method.generator, Pool) else families)

    def _keep(self, label: int, chosen: torch.Tensor | None) -> None:
        """Families start with the first late population. Further back, a whole class may have a single ancestor."""
        population, families = self.populations[label], self._late_families[label]
        if not families:
            families.append(family_numbers(population.float().numpy()))
        else:
            families.append(families[-1] if chosen is None else families[-1][chosen.numpy() % len(population)])
        self._late[label].append(population)

    def _embed(self, samples: torch.Tensor, label: int) -> torch.Tensor:
        """With look-ahead, a candidate stands at the mean of its next variations."""
        candidates, scales = self._candidates, self.plan.scales
        draws = range(self._method.lookahead)
        ahead = (candidates.vary_cheaply(samples, scales[draw % len(scales)], label) for draw in draws)
        versions = ahead if self._method.lookahead else [samples]
        return torch.stack([candidates.embed(candidates.render(version)) for version in versions]).mean(dim=0)

    def _totals(self, votes: list[torch.Tensor], sigma: float) -> list[float]:
        """What each class's counts add up to without their noise."""
        totals = self._sizes.double() * torch.tensor([min(self._method.top_k, len(counts)) for counts in votes])
        if self._method.noise == "laplace":  # Clipping in L1 leaves a patient the same weight as in the counts.
            return totals.tolist()
        return estimates.total_weights(self._queries, votes, sigma, totals).tolist()

    def _select(
        self, label: int, counts: torch.Tensor, total: float, sigma: float, points: torch.Tensor
    ) -> torch.Tensor | None:
        """The next population's indices, or None if no count survives."""
        method, size = self._method, self.plan.populations[label]
        if method.selection == "rank":
            return counts.topk(size).indices
        if method.projection == "threshold":
            weights = by_threshold(counts, method.threshold * sigma)
        elif method.projection == "simplex":
            weights = on_simplex(counts, total)
        else:
            weights = by_bounded_lipschitz(counts, total, points)
        return resample(weights, size) if weights.any() else None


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
