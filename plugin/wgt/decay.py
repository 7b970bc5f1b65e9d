"""The weight λ of the gradient at each step. Steps count from 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lightning_wgt.errors import UsageError

Decay = Callable[[int], float]

_STEPS_OF_AN_OPEN_RUN = 10_000


@dataclass(frozen=True)
class PowerDecay:
    """λ = (1 + step / delay)^−exponent. With `delay=1` it is k^−exponent, counting k from 1.

    Args:
        exponent: From 0, which keeps λ at 1, to 1.
        delay: The steps after which λ has fallen to 2^−exponent.
    """

    exponent: float = 0.5
    delay: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.exponent <= 1:
            raise UsageError(f"exponent must lie in [0, 1], not {self.exponent!r}: above 1 training stops short.")
        if not 0 < self.delay < math.inf:
            raise UsageError(f"delay must be a finite number above 0, not {self.delay!r}.")

    def __call__(self, step: int) -> float:
        return (1 + step / self.delay) ** -self.exponent


@dataclass(frozen=True)
class LateDecay:
    """λ stays at 1 for the share `hold` of a run of `steps`, then falls as 1/k, passing `final` at the last step.

    Holding keeps a learning rate that was tuned for all-reduce right. The late fall acts as annealing.

    Args:
        steps: The length of the run.
        hold: The share of the run before λ begins to fall, in [0, 1).
        final: λ at the last step, in (0, 1].
    """

    steps: int
    hold: float = 0.9
    final: float = 0.15

    def __post_init__(self) -> None:
        if self.steps < 1 or not 0 <= self.hold < 1 or not 0 < self.final <= 1:
            raise UsageError(f"LateDecay needs steps ≥ 1, hold in [0, 1) and final in (0, 1], not {self}.")

    def __call__(self, step: int) -> float:
        lateness = (step / max(self.steps - 1, 1) - self.hold) / (1 - self.hold)
        return 1 / (1 + max(lateness, 0.0) * (1 / self.final - 1))


def resolve_decay(decay: Decay | float | None, steps: float) -> Decay:
    """A number is a constant λ, so 1.0 is plain gradient tracking. None is `LateDecay` over the run's `steps`."""
    if decay is None:
        return LateDecay(int(steps) if 1 <= steps < math.inf else _STEPS_OF_AN_OPEN_RUN)
    if not callable(decay) and (isinstance(decay, bool) or not isinstance(decay, int | float)):
        raise UsageError(
            f"decay must be a number or a function from the step to λ, such as PowerDecay(), not {decay!r}."
        )

    def checked(step: int) -> float:
        weight = float(decay(step) if callable(decay) else decay)
        if not 0 < weight < math.inf:
            raise UsageError(f"decay gives λ = {weight} at step {step}. It must be a finite number above 0.")
        return weight

    checked(0)
    return checked
