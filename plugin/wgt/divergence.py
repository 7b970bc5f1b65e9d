"""Noticing that training has blown up, without making a GPU wait for the host."""

import math
from collections import deque

import torch
from torch.nn.utils import get_total_norm

from lightning_wgt.devices import Reading
from lightning_wgt.errors import DivergenceError

CHECK_EVERY = 10
_GROWTH = 1e6


def require_finite_gradients(module: torch.nn.Module, where: str) -> None:
    """Once NaN has been sent it reaches every rank, and nobody can tell where it began."""
    if not all(parameter.grad.isfinite().all() for parameter in module.parameters() if parameter.grad is not None):
        raise gradient_not_finite(where)


def gradient_not_finite(where: str) -> DivergenceError:
    return DivergenceError(
        f"WGT diverged: the loss and the gradient on {where} are NaN or infinite. Look for NaN in its data or its "
        "loss. Otherwise lower the learning rate, or set gradient_clip_val."
    )


class DivergenceWatch:
    def __init__(self, largest_at_start: float) -> None:
        self._limit = _GROWTH * max(largest_at_start, 1.0)
        self._pending: tuple[Reading, int] | None = None

    def observe(self, largest: torch.Tensor, step: int) -> None:
        """Judge the largest parameter. On a GPU that happens at a later call, when the value has reached the host."""
        if largest.is_cpu:
            self.judge(float(largest), step)
            return
        if self._pending is not None:
            value, then = self._pending
            if not value.has_arrived:
                return
            self.judge(float(value), then)
        self._pending = (Reading(largest), step)

    def judge(self, largest: float, step: int) -> None:
        if not largest <= self._limit:
            raise DivergenceError(
                f"WGT diverged: by step {step} a parameter had reached {largest:.3g}. Lower the learning rate, set "
                "gradient_clip_val, or use a topology that mixes faster, such as 'exponential' or 'complete'. "
                "If it also happens on one device, look for NaN in the data or the loss."
            )


class NanSource:
    """Names the rank on which NaN began, on a device whose numbers the host cannot read without waiting.

    The device judges each step, and the host hears of it a little later. The NaN has reached the neighbours by then,
    so a rank blames itself only if its own weights were still finite.
    """

    def __init__(self, where: str) -> None:
        self._where = where
        self._loss: torch.Tensor | None = None
        self._verdicts: deque[Reading] = deque()

    def note_loss(self, loss: torch.Tensor) -> None:
        total = loss.detach().float().sum()
        self._loss = total if self._loss is None else self._loss + total

    def note_step(self, module: torch.nn.Module) -> None:
        """Call it when the gradients of all noted losses are there."""
        loss, self._loss = self._loss, None
        if loss is None:
            return
        trained = [parameter for parameter in module.parameters() if parameter.grad is not None]
        gradients = [p.grad for p in trained if p.grad is not None and not p.grad.is_sparse]
        if gradients:
            largest = [get_total_norm(tensors, math.inf).float() for tensors in (gradients, trained)]
            is_finite = torch.stack([loss, *largest]).isfinite()
            self._verdicts.append(Reading(is_finite[2] & ~is_finite[:2].any()))
        self.check(wait=False)

    def check(self, *, wait: bool) -> None:
        while self._verdicts and (wait or self._verdicts[0].has_arrived):
            if float(self._verdicts.popleft()):
                raise gradient_not_finite(self._where)
