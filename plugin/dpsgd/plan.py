"""The one set of numbers that sampler, noise and accountant all use."""

from dataclasses import dataclass

from lightning_wgt.privacy.events import GaussianEvent


@dataclass(frozen=True)
class Plan:
    """For one site. Its number of records is treated as public."""

    expected_batch_size: float
    sampling_rate: float
    noise_multiplier: float
    max_grad_norm: float
    steps: int

    @property
    def event(self) -> GaussianEvent:
        return GaussianEvent(self.noise_multiplier, self.sampling_rate)
