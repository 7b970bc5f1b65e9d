"""How many units share one mapped call of the step.

A GPU picks its kernels by the shapes of their tensors, and each kernel rounds in its own way. In TF32 or 16 bits, one
more record in a call could so change all the others' gradients, by more in total than the clipping norm. Wherever that
can happen, every chunk is padded to one size, which follows from the model, the unit's form and the planned batch.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import poisson
from torch._C._functorch import get_unwrapped, is_batchedtensor

from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.dpsgd.clipping import Factored, Gradients
from lightning_wgt.dpsgd.gradients.vectorized import MappedStep

_VALUES_IN_A_CHUNK = {"cpu": (2**23, 2**26), "other": (2**26, 2**32)}
"""The least that any chunk may hold, and the most."""
_COST_OF_A_CALL = 2**28
"""Starting a call's kernels takes about as long as a GPU needs for so many values."""


class MeasuredStep(MappedStep):
    """For one unit. It counts the values that the forward pass makes, which follows from shapes alone."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.made: dict[int, torch.Tensor] = {}

    def note(self, tensor: Any, from_record: bool = True) -> Any:
        if is_batchedtensor(tensor):
            values = get_unwrapped(tensor)
            values = values if values._base is None else values._base
            self.made[id(values)] = values
        return super().note(tensor, from_record)


class Chunks(NamedTuple):
    """The plan for units of one form."""

    most: int
    step: int
    """Any chunk is padded to a multiple of it, since the CPU compiles and keeps kernels for each size that it meets."""
    fixed: int
    is_fixed: bool
    """Whether all chunks have the size `fixed`."""

    @classmethod
    def of(cls, trial: MeasuredStep, gradients: Gradients, batch: int, trained: list[torch.Tensor]) -> "Chunks":
        """`batch` is the expected number of such units. A chunk takes less memory than a plain step on them."""
        forward = sum(values.numel() for values in trial.made.values())
        # A factored gradient's inputs are among the values of the forward pass.
        backward = sum((part.backprops if isinstance(part, Factored) else part).numel() for part in gradients.values())
        values, is_cpu = max(forward + backward, 1), trained[0].is_cpu
        least, most = _VALUES_IN_A_CHUNK["cpu" if is_cpu else "other"]
        # Each call passes over all weights, so large models get large chunks.
        weights = sum(parameter.numel() for parameter in trained)
        units = max(min(max(batch * forward // 2, least, weights), max(most, 4 * weights)) // values, 1)
        call = min(_COST_OF_A_CALL / values, batch / 8 if is_cpu else math.inf)
        fixed = _cheapest(min(units, 2 * batch), batch, call)
        return cls(units, max(min(units, batch) // 8, 1), fixed, trial.has_16_bits or not is_cpu)

    def cut(self, stack: Stack, start: int) -> tuple[Stack, int]:
        """The chunk that begins at `start`, and how many of its units are not padding."""
        left = stack.units - start
        even = math.ceil(left / math.ceil(left / self.most))
        size = self.fixed if self.is_fixed else even + -even % self.step
        return stack.between(start, start + size).padded(size), min(size, left)


def _cheapest(most: int, batch: int, call: float) -> int:
    """The size of chunk with which a Poisson sample costs the least on average, if a `call` costs so many units."""

    def cost(size: int) -> float:
        chunks = poisson.sf(np.arange(0, 3 * batch + 8, size), batch).sum()
        return float(chunks * (size + call))

    return min({math.ceil(most * share / 64) for share in range(1, 65)}, key=cost)
