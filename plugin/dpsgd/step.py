"""The private step: clipped gradients are summed over one Poisson sample, and leave only with noise."""

import torch

from lightning_wgt.devices import large_zeros
from lightning_wgt.dpsgd.balance import ClassWeights
from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.dpsgd.clipping import Gradients, Sums, add_clipped
from lightning_wgt.dpsgd.plan import Plan
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource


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
        self._flat: torch.Tensor | None = None
        self._sample = -1
        self.weights: ClassWeights | None = None

    def begin(self, sample: int, parameters: list[torch.Tensor]) -> None:
        """Drop what is left of another sample, since pieces of two samples could hold one unit twice."""
        if sample != self._sample:
            self._sums, self._flat, self._sample = {}, None, sample
        self._parameters = parameters

    def add(self, gradients: Gradients, units: Stack) -> None:
        """Any gradients after those of `units` are padding, and add nothing."""
        if gradients:
            self._lay_out(self._parameters)
            weights = torch.ones(units.units) if self.weights is None else self.weights.of(units)
            add_clipped(self._sums, gradients, self._plan.max_grad_norm, weights)

    def release(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        """Spend one step, and return the noisy mean gradient of all `parameters`, used or not, as one vector."""
        sampling = self._plan.sampling
        flat, self._sums, self._flat = self._lay_out(parameters), {}, None
        noisy = self._mechanism.release("step", flat, sampling.samplers, units=self._units, reuses_memory=True)
        return noisy.div_(sampling.rate * self._units * (self.weights.mean if self.weights else 1))

    def _lay_out(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        """The sums are views of one vector. A hook may change which parameters are trained, even within a sample."""
        if self._flat is None or list(map(id, self._sums)) != list(map(id, parameters)):
            self._flat = large_zeros(sum(parameter.numel() for parameter in parameters), parameters[0].device)
            earlier, self._sums = self._sums, dict(zip(parameters, _parts(self._flat, parameters), strict=True))
            for parameter in earlier.keys() & self._sums.keys():
                self._sums[parameter].copy_(earlier[parameter])
        return self._flat


def set_gradients(parameters: list[torch.Tensor], flat: torch.Tensor) -> None:
    for parameter, values in zip(parameters, _parts(flat, parameters), strict=True):
        gradient = values.to(parameter)
        # Fused optimisers need a gradient that lies in memory as its parameter does.
        parameter.grad = gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)


def _parts(flat: torch.Tensor, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    pieces = flat.split([parameter.numel() for parameter in parameters])
    return [piece.view(parameter.shape) for piece, parameter in zip(pieces, parameters, strict=True)]
