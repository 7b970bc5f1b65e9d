"""What DP-SGD changes in a module, or must know of it, before the first step."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.optim.lr_scheduler import OneCycleLR

from lightning_wgt.errors import notify
from lightning_wgt.models.backbone import Backbone
from lightning_wgt.privacy.statements import with_checksum

_FAINTEST_SIGNAL = 1e-6


def _use_stored_statistics(layer: nn.Module, inputs: Any) -> None:
    layer.training = False


@contextmanager
def statistics_held(module: nn.Module) -> Iterator[None]:
    """Make every layer with running statistics use them and never learn them from the data, whoever calls it."""
    layers = [layer for layer in module.modules() if isinstance(layer, _NormBase) and layer.running_mean is not None]
    if any(not isinstance(layer.running_mean, nn.Parameter) for layer in layers):  # A backbone has frozen its own.
        notify(
            f"DPSGD holds the statistics of {len(layers)} BatchNorm layers fixed, because they would learn from "
            "private data. When training from scratch, GroupNorm does better."
        )
    with ExitStack() as stack:
        for layer in layers:
            stack.callback(setattr, layer, "training", layer.training)
            stack.enter_context(layer.register_forward_pre_hook(_use_stored_statistics))
        yield


def set_new_variances(module: nn.Module) -> None:
    """With a variance of 1, a new layer scales nothing, and in networks such as MobileNet the input then dies out.

    There, each gets the factor by which the layer before it changes the variance of a ReLU's output (He et al. 2015).
    """
    gains, weight = {}, None
    for layer in module.modules():
        if isinstance(layer, _ConvNd | nn.Linear):
            weight = layer.weight.detach()
        elif isinstance(layer, _NormBase) and layer.running_var is not None and weight is not None:
            if len(weight) == layer.num_features and weight.any() and bool((layer.running_var == 1).all()):
                gains[layer.running_var] = float(weight.float().square().sum()) / len(weight) / 2
            weight = None
    if math.prod(gains.values()) < _FAINTEST_SIGNAL:
        notify("The input would die out in this network, so DPSGD set BatchNorm's variances from its first weights.")
        for variance, gain in gains.items():
            variance.fill_(2 ** (round(4 * math.log2(gain)) / 4))  # Rounded, so that all hosts get the same.


def stretch_cycles(trainer: Any, run: int) -> bool:
    """Make each as long as the `run`. A shorter one would raise an error when nearly all of the budget is spent.

    A one-cycle schedule is usually sized by `len(loader)`, which is private, and not the length of a private run.
    Returns whether any was changed.
    """
    is_changed = False
    for config in [own for own in trainer.lr_scheduler_configs if isinstance(own.scheduler, OneCycleLR)]:
        cycle, steps = config.scheduler, run
        if (config.interval, config.frequency) != ("step", 1):
            an_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            calls = run / config.frequency / (an_epoch if config.interval == "epoch" else 1)
            steps = max(math.ceil(calls), cycle.total_steps)
        if cycle.total_steps != steps:
            # Rounding removes the last trace of the old length from the share of the steps in which the rate rises.
            rise = round((cycle._schedule_phases[0]["end_step"] + 1) / cycle.total_steps, 9) * steps
            ends = [rise - 1, 2 * rise - 2][: len(cycle._schedule_phases) - 1]
            for phase, end in zip(cycle._schedule_phases, [*ends, steps - 1], strict=True):
                phase["end_step"] = end
            cycle.total_steps, is_changed = steps, True
    return is_changed


def pretrained_in(module: nn.Module) -> list[str]:
    """The weights that its backbones started from, as a statement names them."""
    return [with_checksum(layer.name, layer.checksum) for layer in module.modules() if isinstance(layer, Backbone)]
