"""The public loop's only way to the private images: it poses a query on a share of the budget, and gets noisy sums."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.accounting import Tally, calibrate, gaussian_mu
from lightning_wgt.privacy.events import Budget, Event, GaussianEvent, LaplaceEvent
from lightning_wgt.privacy.spending import whole_budget
from lightning_wgt.synthesis.queries import Query, Votes

COUNTS_SHARE = 0.02
"""The share of the budget that the class counts take."""

Answer = Callable[[str, Query, Event], torch.Tensor]


def planned_events(budget: Budget, noise: str, rounds: int | None) -> Tally:
    """Events that reveal at least as much as the whole run will, whatever its answers are."""
    if noise == "gaussian":
        return whole_budget(budget)
    if rounds is None:
        raise UsageError("A cohort must know a run's noise before it starts. With noise='laplace', set rounds=.")
    return Counter({_laplace_for_counts(budget): 1}) + Counter({_laplace_for_rounds(budget, rounds): rounds})


def _laplace_for_counts(budget: Budget) -> Event:
    return LaplaceEvent(1 / (2 * COUNTS_SHARE * budget.epsilon))


def _laplace_for_rounds(budget: Budget, rounds: int) -> Event:
    # The rounds' noise depends on the class counts. Adding their ε, as basic composition does, allows for that.
    rest = Budget(budget.epsilon * (1 - 2 * COUNTS_SHARE) * (1 - 1e-3), budget.delta)
    return calibrate(LaplaceEvent, rounds, rest, guess=rounds / rest.epsilon)


@dataclass
class NoisyQueries:
    """`answer` gives the sum of the sites' noisy answers.

    This class only plans the noise. Each site's `Voters` adds it, and refuses a plan that would overspend.
    """

    answer: Answer
    budget: Budget
    noise: str
    classes: int
    variance: float = 1
    """Of the noise in an answer, over that of one site alone."""
    clips_patients: bool = False
    """Whether patients' sums are clipped. An image then has another weight in each answer than in the counts."""
    earlier_plan: bool = False
    """Whether the run began in a cache of format 1 or 2. Its stored answers fit only the questions of that time."""
    scale: float = 1.0
    """Every share is multiplied by this, which leaves the rest of the budget to other questions."""

    def __post_init__(self) -> None:
        self.mu = gaussian_mu(self.budget)

    def event(self, share: float) -> GaussianEvent:
        """The noise that spends `share` of the budget's μ². Shares add up, even if chosen from earlier answers."""
        return GaussianEvent(1 / (self.mu * math.sqrt(share * self.scale)))

    def round_event(self, rounds: int) -> Event:
        """The event of each of `rounds` equal rounds that use up what the class counts left."""
        if self.noise == "gaussian":
            return self.event((1 - COUNTS_SHARE) / rounds)
        return _laplace_for_rounds(self.budget, rounds)

    def noise_std(self, event: Event, sensitivity: float = 1.0) -> float:
        """The standard deviation of the noise on each entry of an answer."""
        variance = self.variance * (2 if isinstance(event, LaplaceEvent) else 1)
        return event.noise_multiplier * sensitivity * math.sqrt(variance)

    def ask(self, name: str, query: Query, event: Event) -> list[torch.Tensor]:
        """One noisy sum for each class, or a single one if the query sums over all classes."""
        shapes = [query.shape(label) for label in range(1 if query.all_classes else self.classes)]
        answer, sizes = self.answer(name, query, event), query.lengths()
        if len(answer) != sum(sizes):
            raise UsageError(
                f"The stored answer {name!r} does not fit this run, so another version of lightning-wgt began it. "
                "Finish it with that version, or choose another folder, whose ε adds to this one's."
            )
        parts = answer.split(sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def class_counts(self) -> torch.Tensor:
        """The noisy size of each class, which is all that a run knows of the sizes. It is at least the noise's size."""
        event = self.event(COUNTS_SHARE) if self.noise == "gaussian" else _laplace_for_counts(self.budget)
        # Stored ledgers know this query as "census". With one candidate for each class, the votes count its images.
        counts = torch.cat(self.ask("census", Votes("nothing", [torch.zeros(1, 1)] * self.classes, False), event))
        return counts.clamp_min(max(self.noise_std(event), 1.0))
