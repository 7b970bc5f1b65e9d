"""What a mechanism tells the accountant. Neighbouring data sets differ by adding or removing one record."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lightning_wgt.errors import UsageError, require_positive


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        if not isinstance(self.delta, int | float | np.floating) or not 0 < self.delta < 1:
            raise UsageError(
                f"delta must lie strictly between 0 and 1, not {self.delta!r}. "
                "Choose it well below 1 / (number of images), for example 1e-5."
            )
        object.__setattr__(self, "epsilon", float(self.epsilon))
        object.__setattr__(self, "delta", float(self.delta))


@dataclass(frozen=True)
class GaussianEvent:
    """Noise of `noise_multiplier` times the L2 sensitivity, on a Poisson sample of the records."""

    noise_multiplier: float
    sampling_rate: float = 1.0
    sets_plan: bool = False
    """Whether the noise, rate or number of later events is chosen by this one's result, as by a noisy count."""

    def __post_init__(self) -> None:
        require_positive("noise_multiplier", self.noise_multiplier)
        if not 0 < self.sampling_rate <= 1:
            raise UsageError(f"sampling_rate must lie in (0, 1], not {self.sampling_rate!r}.")
        if self.sets_plan and self.sampling_rate != 1:
            raise UsageError("An event that sets a plan must be on all records.")


@dataclass(frozen=True)
class LaplaceEvent:
    """Noise whose scale is `noise_multiplier` times the L1 sensitivity."""

    noise_multiplier: float

    def __post_init__(self) -> None:
        require_positive("noise_multiplier", self.noise_multiplier)


Event = GaussianEvent | LaplaceEvent
_KINDS: dict[str, type[Event]] = {"gaussian": GaussianEvent, "laplace": LaplaceEvent}


def sets_plan(event: Event) -> bool:
    return isinstance(event, GaussianEvent) and event.sets_plan


def event_to_json(event: Event) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(event).items() if value is not False}
    return {"kind": "gaussian" if isinstance(event, GaussianEvent) else "laplace", **fields}


def event_from_json(fields: dict[str, Any]) -> Event:
    return _KINDS[fields["kind"]](**{name: value for name, value in fields.items() if name != "kind"})
