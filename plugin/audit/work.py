"""A bound on an attack's work. A clock would make its result depend on how busy the machine is.

Work is measured in the seconds that it takes on one idle core of a current processor, and is worked out from the
operations that torch runs. `benchmarks/attack_work.py` compares that with the clock.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from lightning_wgt.onednn import ProductsByOneDNN

_SECONDS_FOR_A_CALL, _SECONDS_FOR_A_FLOP, _SECONDS_FOR_A_VALUE = 1e-5, 1.5e-11, 6e-10
_LARGE_STEP = 0.2
_VALUES_IN_THE_CACHE, _SLOWDOWN = 2**20, 4
"""A tensor that is larger than the processor's cache takes longer for each value."""


class Work:
    """So many `seconds` of work on a `network`."""

    def __init__(self, seconds: float, network: nn.Module) -> None:
        self.seconds, self.used = seconds, 0.0
        # A frozen backbone reads its weights within one operation of its own, which hides them from the count.
        self._of_the_weights = _SECONDS_FOR_A_VALUE * sum(parameter.numel() for parameter in network.parameters())
        self._costs: dict[str, float] = {}

    @property
    def share_used(self) -> float:
        return self.used / self.seconds

    def add_calls(self, count: int) -> None:
        """For small operations that run outside any block of `doing`."""
        self.used += count * _SECONDS_FOR_A_CALL

    @contextmanager
    def doing(self, step: str) -> Iterator[None]:
        """Charge the block. Counting is slow, so all steps of one name cost what the first did."""
        if step in self._costs:
            with ProductsByOneDNN() if self._costs[step] > _LARGE_STEP else nullcontext():
                yield
        else:
            with ProductsByOneDNN(), _Count() as count:
                yield
            self._costs[step] = count.seconds + self._of_the_weights
        self.used += self._costs[step]


class _Count(TorchDispatchMode):
    seconds = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.seconds += _SECONDS_FOR_A_CALL
        if not func.is_view:
            values = sum(tensor.numel() for tensor in tree_leaves(result) if torch.is_tensor(tensor))
            self.seconds += values * _SECONDS_FOR_A_VALUE * (_SLOWDOWN if values > _VALUES_IN_THE_CACHE else 1)
        if count_flops := flop_registry.get(func.overloadpacket):
            self.seconds += _SECONDS_FOR_A_FLOP * count_flops(*args, **kwargs or {}, out_val=result)
        return result
