"""Private Evolution as published (Lin et al.), with the multi-scale variations of González, Fanti and Ramdas."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median_low

import torch

from lightning_wgt.common.progress import progress
from lightning_wgt.evolution import distributions
from lightning_wgt.evolution.candidates import CandidateSource
from lightning_wgt.evolution.guided import estimates
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.noisy_queries import NoisyQueries
from lightning_wgt.evolution.queries import Votes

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


class CountEvolution:
    def __init__(self, method: Method, candidates: CandidateSource, queries: NoisyQueries, sizes: torch.Tensor) -> None:
        self._method, self._candidates, self._queries, self._sizes = method, candidates, queries, sizes
        self.plan = plan_counts(method, queries, sizes, candidates)
        self.populations: list[torch.Tensor] = []
        self._drawn = [0] * len(sizes)
        self._late: list[list[torch.Tensor]] = [[] for _ in sizes]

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
                    self._late[label].append(self.populations[label])
            yield

    def preview(self, label: int, count: int) -> torch.Tensor:
        return self._candidates.render(self.populations[label][:count])

    def draw(self, label: int, count: int) -> torch.Tensor:
        """What is left of the last population. If more is wanted, variations of the late rounds' populations."""
        if count <= len(left := self.populations[label][self._drawn[label] :]):
            self._drawn[label] += count
            return self._candidates.render(left[:count])
        pool = torch.cat(self._late[label])
        parents = pool[distributions.resample(torch.ones(len(pool)), count)]
        # No vote follows to weed out coarse variations, and fine ones would be near copies, so use the middle scale.
        return self._candidates.render(self._candidates.vary(parents, median_low(self.plan.scales), label))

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
            weights = distributions.by_threshold(counts, method.threshold * sigma)
        elif method.projection == "simplex":
            weights = distributions.on_simplex(counts, total)
        else:
            weights = distributions.by_bounded_lipschitz(counts, total, points)
        return distributions.resample(weights, size) if weights.any() else None
