"""Clipping each unit's gradient, and adding them up. A unit is one record, or all that was drawn of one patient."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from lightning_wgt.devices import all_32_bits, sent_to, widest_float, without_autocast

Sums = dict[torch.Tensor, torch.Tensor]
_ROUNDING = torch.finfo(torch.float32).eps
_MOST_CANCELLATION = 256
"""After clipping, the lengths of a unit's terms add up to at most this many times the bound."""


class Factored(NamedTuple):
    """A weight's gradients as `backprops.mT @ inputs`, where that product would be too large to form for each unit."""

    inputs: torch.Tensor
    """(units, *positions, *fan-in). A convolution's is a view with overlaps, whose copy is large and is not kept."""
    backprops: torch.Tensor
    """(units, positions, fan-out)"""
    kernel_axes: int = 0

    @property
    def matrices(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs.reshape(*self.backprops.shape[:2], -1), self.backprops

    @property
    def with_channels_last(self) -> "Factored":
        """Of the weight in that order. Patches are copied ten times as fast in it."""
        return Factored(self.inputs.movedim(-1 - self.kernel_axes, -1), self.backprops)

    def add_to(self, total: torch.Tensor, factors: torch.Tensor, finite: Callable[[Any], torch.Tensor]) -> None:
        units, positions, fan_out = self.backprops.shape
        reorders = self.kernel_axes and units * positions >= fan_out  # The patches are then larger than the weight.
        inputs, backprops = map(finite, (self.with_channels_last if reorders else self).matrices)
        left, right = (backprops * factors[:, None, None]).to(backprops.dtype).flatten(0, 1).T, inputs.flatten(0, 1)
        if reorders or left.dtype != total.dtype:
            target = total.movedim(1, -1) if reorders else total
            target += _product(left, right).view(target.shape)
        else:
            total.view(fan_out, -1).addmm_(left, right)

    def squares(self) -> torch.Tensor:
        """An upper bound on the squared ghost norm (Li et al. 2022), whose terms can cancel, as on a blank image.

        It adds the most that rounding can take away. In 64 bits that is next to nothing. In bf16, or on a device
        without 64 bits, it makes the clip a little stricter.
        """
        in_16_bits = self.backprops.dtype == torch.bfloat16
        wide = torch.float32 if in_16_bits else widest_float(self.inputs.device)
        numbers, (inputs, backprops) = torch.finfo(wide), self.with_channels_last.matrices
        of_inputs, of_backprops = (_gram(part if in_16_bits else part.to(wide)) for part in (inputs, backprops))
        # No term is larger than the product of its two positions' lengths. The floor covers what underflows.
        floor = numbers.tiny / numbers.eps
        left, right = ((gram.diagonal(dim1=1, dim2=2) + floor).sqrt() for gram in (of_inputs, of_backprops))
        size = (left * right).sum(dim=1)
        # A sum of n products is off by less than n · eps of their sizes, in whatever order a device adds them.
        roundings = inputs.shape[2] + backprops.shape[2] + 2 * inputs.shape[1] + 1
        total = (of_inputs * of_backprops).sum(dim=2).sum(dim=1).clamp_min(0)
        norms = (total + roundings * numbers.eps * size**2).sqrt()
        # The clipped sum is formed in 32 bits, with one rounding for each position, and one of the scaled terms.
        norms += (inputs.shape[1] * _ROUNDING + torch.finfo(backprops.dtype).eps) / 2 * size
        # Huge terms that cancel would round away the other units' terms in that sum, so their size is bounded too.
        return torch.maximum(norms, size / _MOST_CANCELLATION).square().float()[:, None]


def _gram(matrices: torch.Tensor) -> torch.Tensor:
    return _product(matrices, matrices.mT)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Factors of 16 bits have exact products in 32, in which they are added. CUDA does that at the speed of 16."""
    if left.dtype != torch.bfloat16:
        return left @ right
    multiply: Any = torch.bmm if left.ndim == 3 else torch.mm
    return multiply(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()


class _Rows(NamedTuple):
    """Each unit's gradient as a vector, in the order in which it lies in memory, which spares a copy."""

    values: torch.Tensor
    strides: tuple[int, ...]

    @classmethod
    def of(cls, rows: torch.Tensor) -> "_Rows":
        rows = rows.float()
        if rows.ndim == 5 and (moved := rows.movedim(2, -1)).is_contiguous():
            return cls(moved.view(len(rows), -1), rows.stride()[1:])
        return cls((rows := rows.contiguous()).view(len(rows), -1), rows.stride()[1:])

    def squares(self) -> torch.Tensor:
        """Squared norms of short blocks. One norm over 16 million values would come out 0.05% short."""
        blocks = self.values.unflatten(1, (-1, math.gcd(self.values.shape[1], 128)))
        return torch.linalg.vector_norm(blocks, dim=2).square_()


Gradients = dict[torch.Tensor, torch.Tensor | Factored]
"""For each parameter, its gradient for each unit, along the first axis."""


def added(first: Any, second: Any, parameter: torch.Tensor) -> torch.Tensor | Factored:
    """The gradients of a parameter that is used twice."""
    if isinstance(first, Factored) and isinstance(second, Factored):
        inputs, backprops = (torch.cat(pair, dim=1) for pair in zip(first.matrices, second.matrices, strict=True))
        if inputs.shape[1] ** 2 <= parameter.numel():
            return Factored(inputs, backprops)
    first, second = (
        (part.backprops.mT @ part.matrices[0]).view(-1, *parameter.shape) if isinstance(part, Factored) else part
        for part in (first, second)
    )
    return first + second


@torch.no_grad()
@all_32_bits()
@without_autocast()
def add_clipped(sums: Sums, gradients: Gradients, max_norm: float, weights: torch.Tensor | None = None) -> torch.Tensor:
    """Add each unit's gradient to `sums`, scaled down to a norm of at most `max_norm`. Returns the norms.

    Guarantee: what a unit adds depends on its own gradient alone, and is no longer than `max_norm`. A gradient that is
    not finite adds nothing. `weights` has a factor from 0 to 1 for each unit. Rows past its end add nothing.
    """
    parts = {p: part if isinstance(part, Factored) else _Rows.of(part) for p, part in gradients.items()}
    norms = torch.cat([part.squares() for part in parts.values()], dim=1).sum(dim=1).sqrt()
    factors = (max_norm * (1 - 16 * _ROUNDING) / norms).clamp(max=1).nan_to_num(0.0)
    if weights is not None:
        factors *= sent_to(pad(weights, (0, len(factors) - len(weights))), factors.device)
    is_finite = norms.is_cpu and bool(norms.isfinite().all())  # Asking a GPU would make the host wait for it.
    for parameter, part in parts.items():
        finite: Any = (lambda tensor: tensor) if is_finite else (lambda tensor: tensor.nan_to_num(0, 0, 0))
        if parameter not in sums:
            sums[parameter] = torch.zeros(parameter.shape, device=factors.device)
        if isinstance(part, Factored):
            part.add_to(sums[parameter], factors, finite)
        else:
            sums[parameter] += (factors @ finite(part.values)).as_strided(parameter.shape, part.strides)
    return norms
