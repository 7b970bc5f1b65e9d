"""A trained classifier's temperature and operating point, from a few noisy sums over its logits.

The result is a scale for all logits and an offset for each. With them, the highest logit is the decision that counts
all classes equally, and the probabilities are those for equally common classes.

Guarantee: each sum is one Gaussian mechanism, to which a unit adds a vector of length at most 1. A unit is one record,
or all that was drawn of one patient. Each sum may depend on the results before it, and all else is post-processing.
Assumes: a unit's logits depend on no other unit.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from lightning_wgt.dpsgd.head_statistics import Measure
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget, GaussianEvent

PREFIX = "calibration: "
MOST_UNITS = 4000
"""Of more, a random part is enough."""
_ROUNDS = {"class sizes": 1, "spread": 3, "thresholds": 6, "temperature": 3, "sensitivity": 1}
_SMALLEST_SHARE, _MOST_NOISE_FOR_A_TEMPERATURE, _USUAL_ROUNDING = 0.0005, 0.08, 0.05
_USUAL_LENGTH, _USUAL_LEAD, _MOST_STRETCH = 1.8, 1.4, 3.0
"""Of the centred logits of a useful classifier of two classes: their length, and how far the true class's is ahead."""
_USUAL_SPREAD, _OFF_NORMAL = 1.6, 0.03
"""The standard deviation of that lead, and how far the share in one bin lies from that of a normal distribution."""
_MARGINS = torch.arange(-6.0, 4.1, 1.25, dtype=torch.float64)


class OperatingPoint(NamedTuple):
    scale: float
    offsets: torch.Tensor


class Answers(NamedTuple):
    """A classifier answers one question with all its classes, or for each finding one question with no and yes."""

    logits: torch.Tensor
    """(records, questions, choices)"""
    truth: torch.Tensor
    """Likewise, with a 1 for the true choice."""
    weights: torch.Tensor
    """For each record. Those of a unit add up to at most 1."""

    @classmethod
    def of(cls, logits: torch.Tensor, truth: torch.Tensor, weights: torch.Tensor, *, one_class_each: bool) -> "Answers":
        """The first two have a column for each class."""
        logits, truth = logits.double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4), truth.double()
        if one_class_each:
            logits, truth = logits[:, None], truth[:, None]
        else:
            logits, truth = pad(logits[..., None], (1, 0)), torch.stack([1 - truth, truth], dim=2)
        return cls(_centred(logits), truth, weights.double())

    def total(self, terms: torch.Tensor) -> torch.Tensor:
        """The one place where records are added up, each with a length of at most 1."""
        rows = terms.flatten(1).nan_to_num(0, 0, 0)
        return (self.weights @ (rows / rows.norm(dim=1, keepdim=True).clamp_min(1))).view(terms.shape[1:])


def shares_for(budget: Budget, units: float, classes: int, *, sets_sensitivity: bool) -> tuple[float, ...]:
    """For each of `_ROUNDS`, the part of the budget's μ² that one round takes. More patients need less of it."""
    signal = gaussian_mu(budget) * min(units, MOST_UNITS)

    def share(noise: float, most: float) -> float:
        return round(min(max((signal * noise) ** -2, _SMALLEST_SHARE), most), 5)

    temperature = share(0.015, 0.012) * (signal * math.sqrt(0.012) > 1 / _MOST_NOISE_FOR_A_TEMPERATURE)
    thresholds, sensitivity = max(share(0.12 / classes, 0.008), 0.003), share(0.01 / classes, 0.1) * sets_sensitivity
    sizes = max(share(0.1 / classes, 0.04), 0.005)  # A class may be far rarer than the others.
    return sizes, share(0.07, 0.02), thresholds, temperature, sensitivity


def events_for(budget: Budget, shares: Sequence[float]) -> dict[str, GaussianEvent]:
    return {
        f"{PREFIX}{name} {number}": GaussianEvent(1 / (gaussian_mu(budget) * math.sqrt(share)))
        for (name, rounds), share in zip(_ROUNDS.items(), shares, strict=False)
        for number in range(rounds * bool(share))
    }


def operating_point(
    answers: Answers,
    measure: Measure,
    shares: Sequence[float],
    sensitivities: Mapping[int, float],
    *,
    is_balanced: bool,
) -> OperatingPoint:
    """`sensitivities` has, for some classes, the share of their records that must be recognised.

    A model that `is_balanced` was trained as if its classes were equally common.
    """
    search = _Search(answers, measure, is_balanced)
    search.find_the_spread()
    has_temperature, tried = dict(zip(_ROUNDS, shares, strict=True))["temperature"], []
    for number in range(rounds := _ROUNDS["thresholds"]):
        search.match_the_class_sizes(number)
        tried.append(search.offsets / search.scale)
        if has_temperature and 1 <= number <= _ROUNDS["temperature"]:  # Each of the two moves the other's aim.
            search.match_the_accuracy(number - 1)
    search.offsets = search.scale * torch.stack(tried[rounds // 2 :]).mean(dim=0)
    if sensitivities:
        search.reach(sensitivities)
    offsets = search.offsets
    return OperatingPoint(search.scale, offsets[0] if len(offsets) == 1 else offsets[:, 1] - offsets[:, 0])


class _Search:
    def __init__(self, answers: Answers, measure: Measure, is_balanced: bool) -> None:
        self._answers, self._measure = answers, measure
        _, self._questions, self._choices = answers.logits.shape
        self.scale, self.offsets = 1.0, torch.zeros(answers.logits.shape[1:], dtype=torch.float64)
        self._units = 1.0
        """Those that have a class, over those that the run was planned for, which may be a rounded number."""
        sizes, noise = self._mean("class sizes 0", answers.truth, math.sqrt(self._questions))
        trust = _USUAL_ROUNDING**2 / (_USUAL_ROUNDING**2 + noise**2 * self._choices / self._questions)
        self._units = max(1 + trust * (float(sizes.sum(dim=1).mean()) - 1), 0.05)
        self._sizes = (_centred(sizes) / self._units + 1 / self._choices).clamp_min(max(noise, 1e-4))
        self._sizes /= self._sizes.sum(dim=1, keepdim=True)
        self.offsets -= 0 if is_balanced else _centred(self._sizes.log())

    def find_the_spread(self) -> None:
        """Under much noise, the logits of all records lie close together, far to one side of the threshold.

        Their mean and spread need no labels, and so can be measured well even if a class is tiny.
        """
        length = _USUAL_LENGTH * (self._choices / 2) ** 0.75
        radius, many = 0.8 * length, math.sqrt(self._questions)
        start = self.offsets.clone()
        for number in range(3):
            lengths = self._logits.norm(dim=2, keepdim=True)
            if number == 1:  # From -1 to 1, which makes the most of the length that a record may have.
                mean, _ = self._mean("spread 1", (lengths / radius).clamp(max=1).mean(dim=1) * 2 - 1, 1.0)
                self._stretch(min(max(length / max(1.25 * radius * float(mean + 1) / 2, 1e-9), 1), _MOST_STRETCH))
            else:
                mean, _ = self._mean(f"spread {number}", self._logits / lengths.clamp_min(radius), many)
                self.offsets -= radius * _centred(mean) * (1.3 if number == 0 else 1)  # The first falls short.
        # Logits that are well spread need no such help, and their own threshold is the better start.
        need = min(max(self.scale - 1.2, 0) / 0.6, 1)
        self.offsets = need * (self.offsets + _USUAL_LEAD * _centred(self._sizes)) + (1 - need) * self.scale * start

    def match_the_class_sizes(self, number: int) -> None:
        """A step on the offsets, towards predicting each class as often as it occurs. Much noise makes it shorter."""
        errors = self._chances - self._answers.truth
        slope, noise = self._mean(f"thresholds {number}", errors, math.sqrt(2) * self._questions**0.25)
        newton = 2 * (1 - 1 / self._choices) / (self._sizes * (1 - self._sizes))
        rate = newton.clamp(max=0.18 / max(noise, 1e-9)) / (1 + number / 4)
        self.offsets = self.offsets - (rate * _centred(slope)).clamp(-1.0, 1.0)

    def match_the_accuracy(self, number: int) -> None:
        """A step on the scale, towards being right as often as the model says. No decision changes."""
        decided = self._logits.argmax(dim=2, keepdim=True)
        excess = (self._chances - self._answers.truth).gather(2, decided).mean(dim=1)
        mean, noise = self._mean(f"temperature {number}", excess, 1.0)
        # How fast the confidence grows with the scale's logarithm. A common class is nearly certain at any scale.
        slope = 0.19 * float((1 - self._sizes.square().sum(dim=1)).mean()) / (1 - 1 / self._choices)
        trust = 1 / (1 + 0.6 * number + (noise / slope / 0.4) ** 2)
        self._stretch(math.exp(-min(max(trust * float(mean) / slope, -0.8), 0.8)))

    def reach(self, sensitivities: Mapping[int, float]) -> None:
        """A histogram shows by how much the records of each class win or lose against their strongest rival."""
        places = [(0, number) if self._questions == 1 else (number, 1) for number in sensitivities]
        logits, rows = self._logits, []
        for question, choice in places:
            rivals = logits[:, question].index_fill(1, torch.tensor(choice), -math.inf).amax(dim=1)
            bins = torch.bucketize(logits[:, question, choice] - rivals, _MARGINS[1:-1])
            rows.append(torch.eye(len(_MARGINS) - 1)[bins] * self._answers.truth[:, question, choice, None])
        histograms, noise = self._mean("sensitivity 0", torch.stack(rows, dim=1), math.sqrt(len(rows)))
        for place, wanted, histogram in zip(places, sensitivities.values(), histograms, strict=True):
            size = float(self._sizes[place])
            missed = pad(_denoised(histogram / size, noise / size).cumsum(dim=0), (1, 0))
            # Noise makes these sums fall here and there, so take the middle of the rising curves around them.
            rising = (missed.cummax(dim=0).values + missed.flip(0).cummin(dim=0).values.flip(0)) / 2
            self.offsets[place] -= float(np.interp(1 - wanted, rising, _MARGINS))

    @property
    def _logits(self) -> torch.Tensor:
        return self.scale * self._answers.logits + self.offsets

    @property
    def _chances(self) -> torch.Tensor:
        """For classes that are as common as in the data, so that no record needs a weight."""
        return (self._logits + self._sizes.log()).softmax(dim=2)

    def _stretch(self, factor: float) -> None:
        self.scale, self.offsets = self.scale * factor, self.offsets * factor

    def _mean(self, name: str, terms: torch.Tensor, length: float) -> tuple[torch.Tensor, float]:
        """Over the units, with the standard deviation of its noise. A record's term is cut to `length`."""
        mean, noise = self._measure(PREFIX + name, self._answers.total(terms / length))
        return mean * length / self._units, noise * length / self._units


def _denoised(histogram: torch.Tensor, noise: float) -> torch.Tensor:
    """The posterior mean of a class's shares in the bins of `_MARGINS`, if its margins are roughly normal.

    With a few dozen patients in a class, the noise is as large as the shares, and would put the threshold anywhere.
    """
    steps = torch.linspace(-3, 3, 25, dtype=torch.float64)
    first, second = torch.cartesian_prod(steps, steps).T
    means, spreads = _USUAL_LEAD + 0.8 * first, _USUAL_SPREAD * (0.25 * second).exp()
    below = torch.special.ndtr((_MARGINS[1:-1] - means[:, None]) / spreads[:, None])
    normals = pad(pad(below, (1, 0)), (0, 1), value=1.0).diff(dim=1)
    variance = noise**2 + _OFF_NORMAL**2
    misfit = (histogram - normals).square().sum(dim=1) / variance + first**2 + second**2
    expected = (-misfit / 2).softmax(dim=0) @ normals
    return expected + (histogram - expected) * _OFF_NORMAL**2 / variance


def _centred(values: torch.Tensor) -> torch.Tensor:
    return values - values.mean(dim=-1, keepdim=True)
