"""Asking noisy questions on a share of the budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.private.queries import Query, Votes
from lightning_wgt.privacy.accounting import calibrate, gaussian_mu
from lightning_wgt.privacy.events import Budget, Event, GaussianEvent, LaplaceEvent

CENSUS_SHARE = 0.02


@dataclass
class NoisyQueries:
    """`answer` gives the sum of the noisy answers of `sites` sites."""

    answer: Callable[[str, Query, Event], torch.Tensor]
    budget: Budget
    noise: str
    classes: int
    sites: int = 1
    clips_patients: bool = False
    """Whether patients' sums are clipped. An image then has another weight in each answer than in the census."""

    def __post_init__(self) -> None:
        self.mu = gaussian_mu(self.budget)

    def event(self, share: float) -> GaussianEvent:
        """Shares of μ² add up, also when later ones are chosen from earlier answers."""
        return GaussianEvent(1 / (self.mu * math.sqrt(share)))

    def round_event(self, rounds: int) -> Event:
        """The event of each of `rounds` equal rounds that use up what the census left."""
        if self.noise == "gaussian":
            return self.event((1 - CENSUS_SHARE) / rounds)
        # The rounds are chosen from the census, so the two are composed the simple way, which allows that.
        rest = Budget(self.budget.epsilon * (1 - 2 * CENSUS_SHARE) * (1 - 1e-3), self.budget.delta)
        return calibrate(LaplaceEvent, rounds, rest, guess=rounds / rest.epsilon)

    def spread(self, event: Event, sensitivity: float = 1.0) -> float:
        """The standard deviation of the noise on each entry of an answer."""
        return (
            event.noise_multiplier * sensitivity * math.sqrt(self.sites * (2 if isinstance(event, LaplaceEvent) else 1))
        )

    def ask(self, name: str, query: Query, event: Event) -> list[torch.Tensor]:
        """One noisy sum for each class, or a single one if the query is pooled."""
        shapes = [query.shape(group) for group in range(1 if query.pooled else self.classes)]
        answer, sizes = self.answer(name, query, event), query.lengths()
        if len(answer) != sum(sizes):
            raise UsageError(
                f"The stored answer {name!r} does not fit this run, so another version of lightning-wgt began it. "
                "Finish it with that version, or choose another folder, whose ε adds to this one's."
            )
        parts = answer.split(sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def census(self) -> torch.Tensor:
        """The noisy size of each class, which is all that a run knows of the sizes. None is below the noise."""
        laplace = LaplaceEvent(1 / (2 * CENSUS_SHARE * self.budget.epsilon))
        event = self.event(CENSUS_SHARE) if self.noise == "gaussian" else laplace
        counts = torch.cat(self.ask("census", Votes("nothing", [torch.zeros(1, 1)] * self.classes, False), event))
        return counts.clamp_min(max(self.spread(event), 1.0))
