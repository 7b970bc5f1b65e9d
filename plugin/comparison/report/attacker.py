"""What an ε allows an attacker, in numbers of people, and which items can be published together at what ε."""

import itertools
import math
from typing import NamedTuple

from lightning_wgt.comparison.out_folder import epsilon_together, ledgers_behind
from lightning_wgt.comparison.runs import Run

PEOPLE, WRONGLY_NAMED = 1000, 10
_FEW, _NEARLY_ALL = 100, 900
_MOST_TO_PAIR = 6


class Choice(NamedTuple):
    """Something that could be published."""

    title: str
    epsilon: float
    delta: float

    @property
    def rightly_named(self) -> int:
        """The most of `PEOPLE` who were in the data, for an attacker who names `WRONGLY_NAMED` of as many others."""
        return math.ceil(PEOPLE * most_true_accusations(self.epsilon, self.delta, WRONGLY_NAMED / PEOPLE))

    @property
    def limits_nothing(self) -> bool:
        return self.rightly_named >= _NEARLY_ALL

    @property
    def protection(self) -> str:
        return "no useful limit" if self.limits_nothing else "strong" if self.rightly_named <= _FEW else "weak"


def most_true_accusations(epsilon: float, delta: float, false_accusations: float) -> float:
    """The largest true-positive rate of any test of membership at this false-positive rate (Kairouz et al. 2015)."""
    factor = math.exp(min(epsilon, 700))
    return min(factor * false_accusations + delta, 1 - (1 - delta - false_accusations) / factor, 1.0)


def choices_among(runs: list[Run]) -> list[Choice]:
    """For each ε: one of these private runs, the worst two, and all."""
    choices, budgets = [], {run.budget for run in runs if run.budget}
    for budget in sorted(budgets, key=lambda own: own.epsilon):
        own, delta = [run for run in runs if run.budget == budget], budget.delta
        ledgers = [ledgers_behind(run.result_file, run.release_folder) for run in own]
        sets = {"Any one item" if len(own) > 1 else "The item": budget.epsilon}
        if 2 < len(own) <= _MOST_TO_PAIR:
            sets["Any two items"] = max(epsilon_together(pair, delta) for pair in itertools.combinations(ledgers, 2))
        if len(own) > 1:
            sets["Both items" if len(own) == 2 else f"All {len(own)} items"] = epsilon_together(ledgers, delta)
        which = f" of ε = {budget.epsilon:g}" * (len(budgets) > 1)
        choices += [Choice(title + which, epsilon, delta) for title, epsilon in sets.items()]
    return choices
