"""Keeping a module's buffers from learning, since they would do so without noise."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from lightning_wgt.errors import UsageError

_FAINTEST_SIGNAL = 1e-3


def _use_stored_statistics(layer: nn.Module, inputs: Any) -> None:
    layer.training = False


@contextmanager
def statistics_held(module: nn.Module) -> Iterator[list[str]]:
    """Make every layer with running statistics use them and not update them, whoever calls it. Yields their names."""
    held = []
    with ExitStack() as stack:
        for name, layer in module.named_modules():
            if isinstance(layer, _NormBase) and layer.running_mean is not None:
                held.append(name)
                stack.callback(setattr, layer, "training", layer.training)
                stack.enter_context(layer.register_forward_pre_hook(_use_stored_statistics))
            elif isinstance(layer, _BatchNorm):
                raise UsageError(
                    f"DPSGD cannot train {name}: BatchNorm with track_running_stats=False mixes the records of a "
                    "batch. Use GroupNorm."
                )
        yield held


def new_batch_norms(module: nn.Module) -> dict[str, Any]:
    """Those whose statistics are still as they were built."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm)
        and layer.running_mean is not None
        and layer.running_var is not None
        and not layer.running_mean.any()
        and bool((layer.running_var == 1).all())
    }


def variances_that_keep_the_signal(module: nn.Module, forward: Callable[[], Any]) -> dict[str, float]:
    """Held at a variance of 1, BatchNorm scales nothing, and in networks such as MobileNet the input then dies out.

    If it does so in `forward`, give each layer the mean square of its input. This changes `module`.
    """
    names = {layer: name for name, layer in new_batch_norms(module).items()}
    spreads: list[float] = []
    variances: dict[str, float] = {}

    def measure(layer: nn.Module, inputs: Any) -> None:
        spreads.append(float(inputs[0].float().std(dim=0).mean()))

    def rescale(layer: Any, inputs: Any) -> None:
        layer.running_var.fill_(variances.setdefault(names[layer], float(inputs[0].float().square().mean()) or 1.0))

    def run(hook: Callable[[Any, Any], None]) -> None:
        with ExitStack() as stack:
            for layer in names:
                stack.enter_context(layer.register_forward_pre_hook(hook))
            forward()

    run(measure)
    run(rescale)  # Also in vain, since the step may hold a collective.
    return variances if any(0 < spread < _FAINTEST_SIGNAL for spread in spreads) else {}


class BufferGuard:
    """Catches a hook that writes to a buffer. The probe sees only what `training_step` does."""

    def __init__(self, module: nn.Module, changing: list[str], *, averaged: bool) -> None:
        self._module = module
        # Weight averaging rounds constants, and truncates whole numbers.
        self._tolerance = 1e-3 if averaged else 0.0
        self._values = {
            name: buffer.clone()
            for name, buffer in module.named_buffers()
            if name not in changing and not (averaged and name.endswith("num_batches_tracked"))
        }

    def check(self) -> None:
        for name, buffer in self._module.named_buffers() if self._values else ():
            if name in self._values and not same(buffer, self._values[name], self._tolerance):
                raise UsageError(
                    f"The buffer {name} changed outside training_step, where DPSGD cannot tell whether it learnt from "
                    "private data. Hold it fixed. To count or log something, use a torchmetrics metric."
                )


def same(first: torch.Tensor, second: torch.Tensor, tolerance: float = 0.0) -> bool:
    return first.shape == second.shape and torch.allclose(first, second.to(first), tolerance, 0, equal_nan=True)
