"""Keeping a module from learning in any other way than by the noised gradient."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_wgt.errors import UsageError

_LARGEST_ARRAY_TO_COMPARE = 2**16
_IN_EVERY_LAYER = frozenset(vars(nn.Module()))


class SavedWeights:
    """A module's parameters and buffers, to be put back after each call of the user's step."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = list(module.parameters())
        named = (*module.named_parameters(), *module.named_buffers())
        self._saved = [(name, t, t.data, t.data.clone()) for name, t in named if t.layout == torch.strided]
        self._tables: list[Any] = [(t, dict(t.items())) for m in module.modules() for t in (m._parameters, m._buffers)]

    def holds(self, tensor: torch.Tensor) -> bool:
        return any(tensor is own for _, own, _, _ in self._saved)

    def first_changed(self) -> str | None:
        written = [name for name, tensor, _, values in self._saved if not _same(tensor, values)]
        return next(iter([name for _, _, name in self._replaced()] + written), None)

    def restore(self) -> None:
        for table, saved, name in self._replaced():
            table[name] = saved.get(name)
        for _, tensor, memory, values in self._saved:
            tensor.data = memory if 0 in memory.stride() else memory.copy_(values)

    def _replaced(self) -> list[tuple[Any, dict[str, Any], str]]:
        return [(now, old, name) for now, old in self._tables for name, t in now.items() if t is not old.get(name)]


def attributes_of(trainer: Any) -> list[Any]:
    """Differs from an earlier result if an attribute of the module or the data module was set, or has grown."""
    return [
        (name, _summary(value))
        for owner in (*trainer.lightning_module.modules(), trainer.datamodule)
        for name, value in getattr(owner, "__dict__", {}).items()
        if name not in _IN_EVERY_LAYER
    ]


def _summary(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY_TO_COMPARE:
        return value.tobytes()
    if isinstance(value, list | dict | deque):
        return id(value), len(value)
    return value if isinstance(value, int | float | str) else id(value)


class BufferGuard:
    """Catches a hook that writes to a buffer. Hooks see whole batches, and buffers are published with the weights."""

    def __init__(self, module: nn.Module, *, averaged: bool) -> None:
        self._module = module
        # Weight averaging rounds constants, and truncates whole numbers.
        self._tolerance = 1e-3 if averaged else 0.0
        self._values = {
            name: buffer.clone()
            for name, buffer in module.named_buffers()
            if not (averaged and name.endswith("num_batches_tracked"))
        }

    def check(self) -> None:
        for name, buffer in self._module.named_buffers() if self._values else ():
            if name in self._values and not _same(buffer, self._values[name], self._tolerance):
                raise UsageError(
                    f"The buffer {name} changed outside training_step, where DPSGD cannot tell whether it learnt from "
                    "private data. Hold it fixed. To count or log something, use a torchmetrics metric."
                )


def _same(first: torch.Tensor, second: torch.Tensor, tolerance: float = 0.0) -> bool:
    return first.shape == second.shape and torch.allclose(first, second.to(first), tolerance, 0, equal_nan=True)
