"""Catching a hook that writes to a buffer. Hooks see whole batches, and buffers are published with the weights."""

from collections import deque

import torch
from torch import nn

from lightning_wgt.devices import Reading
from lightning_wgt.dpsgd.gradients.module_state import OF_SPECTRAL_NORM
from lightning_wgt.dpsgd.tensor_lists import Pair, any_differs, copies_of, copy_each, different
from lightning_wgt.errors import UsageError


class BufferGuard:
    """Guarantee: when `check` returns, the buffers have the values that they had at the start."""

    def __init__(self, module: nn.Module, *, averaged: bool) -> None:
        self._module = module
        # Weight averaging rounds constants, and truncates whole numbers.
        self._tolerance = 1e-3 if averaged else 0.0
        self._unwatched = OF_SPECTRAL_NORM + ("num_batches_tracked",) * averaged
        self._values = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self._readings: deque[tuple[list[Pair], Reading]] = deque()

    def check(self, *, waits: bool = True) -> None:
        """Unless it `waits`, a device's buffers are put back at once, and a change is reported some steps later."""
        buffers = {name: now for name, now in self._module.named_buffers() if not name.endswith(self._unwatched)}
        changed = [name for name in buffers if name not in self._values and name in self._module.state_dict()]
        known = {name: (name, now, self._values[name]) for name, now in buffers.items() if name in self._values}
        if not waits and (later := [known.pop(name) for name in list(known) if _can_be_put_back(*known[name][1:])]):
            names, nows, thens = map(list, zip(*later, strict=True))
            # The values are kept until the device has answered, so that the buffer can then be named.
            seen = list(zip(names, copies_of(nows), thens, strict=True))
            self._readings.append((seen, Reading(any_differs(seen, self._tolerance).float())))
            copy_each([now.data for now in nows], thens)
        while self._readings and (waits or self._readings[0][1].has_arrived):
            seen, reading = self._readings[0]
            if float(reading):  # It stays in the queue, so every later check fails too.
                changed += different(seen, self._tolerance)
                break
            self._readings.popleft()
        if changed := changed or different(list(known.values()), self._tolerance):
            raise UsageError(
                f"The buffer {changed[0]} changed outside training_step, where DPSGD cannot tell whether it learnt "
                "from private data. Hold it fixed. To count or log something, use a torchmetrics metric."
            )


def _can_be_put_back(now: torch.Tensor, then: torch.Tensor) -> bool:
    is_dense = now.layout == torch.strided and 0 not in now.stride()
    return is_dense and not now.is_cpu and (now.device, now.shape, now.dtype) == (then.device, then.shape, then.dtype)
