"""Keeping a module from learning in any other way than by the noised gradient."""

import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim.lr_scheduler import LRScheduler

from lightning_wgt.dpsgd.tensor_lists import copies_of, copy_each, different
from lightning_wgt.user_objects import may_be_state

_LARGEST_ARRAY_TO_COMPARE = 2**16
OF_SPECTRAL_NORM = (".0._u", ".0._v", "weight_u", "weight_v")
_IN_EVERY_LAYER = frozenset(vars(nn.Module()))


class SavedWeights:
    """A module's parameters and buffers, to be put back after each call of the user's step."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = list(module.parameters())
        named = (*module.named_parameters(), *module.named_buffers())
        self._saved = [(name, t, t.data, t._version) for name, t in named if t.layout == torch.strided]
        # An expanded tensor cannot be written to.
        self._memories = [memory for _, _, memory, _ in self._saved if 0 not in memory.stride()]
        self._values: list[torch.Tensor] | None = None
        self._tables: list[Any] = [(t, dict(t.items())) for m in module.modules() for t in (m._parameters, m._buffers)]

    def holds(self, tensor: torch.Tensor) -> bool:
        return any(tensor is own for _, own, _, _ in self._saved)

    def first_changed(self, *, compares_values: bool) -> str | None:
        """Only the values show a write through `.data`. Comparing them is slow, and makes the host wait for a GPU."""
        names = [name for _, _, name in self._replaced()]
        if compares_values:
            values = dict(zip(map(id, self._memories), self._values or [], strict=True))
            names += different([(name, now, values.get(id(memory), memory)) for name, now, memory, _ in self._saved])
        else:
            names += [name for name, now, _, version in self._saved if now._version != version]
        return next((name for name in names if not name.endswith(OF_SPECTRAL_NORM)), None)

    def begin_call(self) -> None:
        if self._values is None:
            self._values = copies_of(self._memories)
        else:
            self._restore(self._values)

    def end_calls(self) -> None:
        """Put the weights back, and free the copy."""
        if self._values is not None:
            self._restore(self._values)
        self._values = None

    def _restore(self, values: list[torch.Tensor]) -> None:
        self.put_back_replaced()
        for _, tensor, memory, _ in self._saved:
            tensor.data = memory
        copy_each(self._memories, values)

    def put_back_replaced(self) -> None:
        for table, saved, name in self._replaced():
            table[name] = saved.get(name)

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


def schedules_of(trainer: Any) -> list[Any]:
    """The learning rates, and how far each scheduler is. A step that advances them would count the records."""
    held = [*vars(trainer.lightning_module).values(), *(config.scheduler for config in trainer.lr_scheduler_configs)]
    rates = [float(group.get("lr") or 0) for group in trainer.optimizers[0].param_groups]
    return rates + [scheduler.last_epoch for scheduler in held if isinstance(scheduler, LRScheduler)]


@torch.no_grad()
def update_spectral_norms(module: nn.Module) -> None:
    """Their buffers follow from the weights alone, so the update that the step's calls lost can be made here."""
    for layer in module.modules():
        if isinstance(layer, nn.utils.parametrize.ParametrizationList) and isinstance(layer[0], _SpectralNorm):
            layer()
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                hook.compute_weight(layer, do_power_iteration=layer.training)


def _summary(value: Any, depth: int = 2) -> Any:
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY_TO_COMPARE:
        return value.tobytes()
    if isinstance(value, list | dict | deque):
        first = islice(value.values() if isinstance(value, dict) else value, 100 * bool(depth))
        return id(value), len(value), [_summary(item, depth - 1) for item in first]
    if depth and hasattr(value, "__dict__") and may_be_state(value) and not isinstance(value, nn.Module):
        return _summary(vars(value), depth)
    return value if isinstance(value, int | float | str) else id(value)


@contextmanager
def requeue_postponed(trainer: Any) -> Iterator[None]:
    """On Slurm's signal Lightning saves at once, and within a step the weights may hold what it wrote of a record."""
    number = getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
    if not (number and callable(signal.getsignal(number)) and threading.current_thread() is threading.main_thread()):
        yield
        return
    received: list[int] = []
    handler = signal.signal(number, lambda *_: received.append(number))
    try:
        yield
    finally:
        signal.signal(number, handler)
        if received:
            signal.raise_signal(number)


@contextmanager
def gradient_hooks_suspended(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """A user's hook on a parameter would see one record's gradient, which has no noise."""
    with ExitStack() as undo:
        for parameter in parameters:
            if hooks := parameter._backward_hooks:
                undo.callback(hooks.update, hooks.copy())
                hooks.clear()
        yield
