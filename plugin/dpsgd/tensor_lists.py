"""Copying and comparing all of a module's tensors, with few kernels and waits on a GPU."""

from collections import defaultdict
from typing import Any

import torch

from lightning_wgt.devices import large_zeros

Pair = tuple[str, torch.Tensor, torch.Tensor]
"""A tensor's name, its values now, and its earlier values."""


def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    def room_for(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu and tensor.nbytes >= 2**22:
            return large_zeros(tensor.numel(), tensor.device, tensor.dtype).view_as(tensor)
        return torch.empty_like(tensor)

    copies = list(map(room_for, tensors))
    copy_each(copies, tensors)
    return copies


@torch.no_grad()
def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for places in _by_kind(targets):
        torch._foreach_copy_([targets[place] for place in places], [sources[place] for place in places])


def any_differs(pairs: list[Pair], tolerance: float) -> torch.Tensor:
    """The answer stays on the device. The two tensors of a pair have one shape, type and device."""
    flags = []
    for places in _by_kind([now for _, now, _ in pairs]):
        now, then = (torch.cat([pairs[place][side].flatten() for place in places]) for side in (1, 2))  # type: ignore[union-attr]
        flags.append(now.isclose(then, tolerance, 0, equal_nan=True).all().to(pairs[0][1].device))
    return ~torch.stack(flags).all()


def different(pairs: list[Pair], tolerance: float = 0.0) -> list[str]:
    """The names of those that differ."""
    return [name for name, now, then in pairs if not _same(now, then.to(now), tolerance)]


def _same(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return first.shape == second.shape and (first.equal(second) or first.allclose(second, tolerance, 0, equal_nan=True))


def _by_kind(tensors: list[torch.Tensor]) -> list[list[int]]:
    places: defaultdict[Any, list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.device, tensor.dtype].append(place)
    return list(places.values())
