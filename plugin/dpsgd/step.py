"""The private step: clipped gradients are summed over one Poisson sample, and leave only with noise."""

import torch

from lightning_wgt.dpsgd.balance import ClassWeights
from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.dpsgd.clipping import Gradients, Sums, add_clipped
from lightning_wgt.dpsgd.plan import Plan
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.processes import cores

_MOST_THREADS = 16


class PrivateStep:
    """Guarantee: each `release` is one Poisson-sampled Gaussian mechanism, recorded in the ledger before it returns.

    Assumes: the gradients come from a Poisson sample at the plan's rate, each unit is added once, and each gradient
    depends on no other unit.
    """

    def __init__(self, plan: Plan, ledger: Ledger, noise: NoiseSource) -> None:
        self._plan, sampling = plan, plan.sampling
        # A pooled sum is over all sites, and over the draws of all their devices.
        self._units = ledger.pool.terms.settings["units"] * sampling.samplers if ledger.pool else sampling.records
        self._mechanism = Mechanism(plan.event, plan.max_grad_norm, ledger, noise)
        self._sums: Sums = {}
        self._sample = -1
        self.weights: ClassWeights | None = None

    def begin(self, sample: int) -> None:
        """Drop what is left of another sample, since pieces of two samples could hold one unit twice."""
        if sample != self._sample:
            self._sums, self._sample = {}, sample

    def draw_ahead(self, parameters: list[torch.Tensor]) -> None:
        """While a device works on the gradients, the host's cores are free for the noise. On the CPU they are not."""
        threads = 0 if parameters[0].is_cpu else min(cores(), _MOST_THREADS)
        self._mechanism.draw_ahead(sum(parameter.numel() for parameter in parameters), threads)

    def add(self, gradients: Gradients, units: Stack) -> None:
        if gradients:
            weights = None if self.weights is None else self.weights.of(units)
            add_clipped(self._sums, gradients, self._plan.max_grad_norm, weights)

    def release(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        """Spend one step, and return the noisy mean gradient of all `parameters`, used or not, as one vector."""
        sampling = self._plan.sampling
        sums, self._sums = self._sums, {}
        device = parameters[0].device
        pieces = [
            sums[p].flatten().to(device) if p in sums else torch.zeros(p.numel(), device=device) for p in parameters
        ]
        noisy = self._mechanism.release("step", torch.cat(pieces), sampling.samplers, units=self._units)
        return noisy / (sampling.rate * self._units * (self.weights.mean if self.weights else 1))


def set_gradients(parameters: list[torch.Tensor], flat: torch.Tensor) -> None:
    for parameter, values in zip(parameters, flat.split([parameter.numel() for parameter in parameters]), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(values.view(parameter.shape))
