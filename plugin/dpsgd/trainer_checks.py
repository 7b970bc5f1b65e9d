"""Trainer set-ups under which DP-SGD's guarantee would not hold."""

import inspect
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from lightning_wgt.errors import UsageError, notify
from lightning_wgt.patches import patched
from lightning_wgt.trainers import torchmetrics_unsynced
from lightning_wgt.wgt.strategy.strategy import sites_in

_LOOK_AT_NO_BATCH = (
    "lightning.",
    "lightning_wgt.wgt.",
    "lightning_wgt.trainers",
    "lightning_wgt.dpsgd.",
    "lightning_wgt.comparison.callbacks",
    "lightning_wgt.comparison.adjustments",
)


def check_module(trainer: Any, module: Any) -> None:
    if not module.automatic_optimization:
        raise UsageError(
            "DPSGD needs automatic optimisation: it cannot see what a manual step does with raw gradients."
        )
    if getattr(module, "_compiler_ctx", None) is not None:
        raise UsageError("DPSGD cannot follow the layers of a module under torch.compile. Pass the module itself.")
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise UsageError("DPSGD cannot train lazy layers that have no shape yet. Run one forward pass before fit.")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise UsageError("DPSGD needs training_step(batch, ...), because it must know which records each step uses.")
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise UsageError(
            "DPSGD cannot use precision='16-mixed': whether a step is skipped would depend on raw gradients. "
            "Use 'bf16-mixed' or 32 bits."
        )
    for name in ("GradientAccumulationScheduler", "StochasticWeightAveraging", "BatchSizeFinder", "LearningRateFinder"):
        if has_callback(trainer, name):
            raise UsageError(
                f"DPSGD cannot run with {name}, which uses batches that were not planned for. Remove it. "
                "EMAWeightAveraging is safe."
            )
    if hooked := [name for name, parameter in module.named_parameters() if parameter._backward_hooks]:
        notify(
            f"DPSGD sets the gradients itself, so the gradient hook on {hooked[0]} has no effect on training. "
            "Change the noised gradient in on_before_optimizer_step."
        )


def has_callback(trainer: Any, name: str) -> bool:
    return any(kind.__name__ == name for callback in trainer.callbacks for kind in type(callback).__mro__)


def check_optimizers(trainer: Any) -> None:
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
        raise UsageError("DPSGD cannot use LBFGS, whose line search reads the raw loss. Use SGD or Adam.")
    own = set(trainer.lightning_module.parameters())
    if any(p not in own for group in trainer.optimizers[0].param_groups for p in group["params"]):
        raise UsageError("The optimiser holds a tensor that is not a parameter of the module. Register it there.")
    if len(trainer.fit_loop._combined_loader.flattened) != 1:
        raise UsageError("DPSGD needs one DataLoader for training. Join the data sets with ConcatDataset.")


def check_steering(trainer: Any, *, reaches_peers: bool) -> None:
    """Whatever reads a logged metric lets data act on the model, or on messages, without noise."""
    readers = [
        type(callback).__name__
        for callback in trainer.callbacks
        if getattr(callback, "monitor", None) not in (None, "step", "epoch")
    ]
    readers += ["ReduceLROnPlateau" for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    if reaches_peers:
        names = " ".join(getattr(callback, "filename", None) or "" for callback in trainer.checkpoint_callbacks)
        readers += ["a checkpoint's file name"] * bool(set(re.findall(r"{([^:}]+)", names)) - {"epoch", "step"})
    if readers and reaches_peers:
        raise UsageError(
            f"{readers[0]} reads a metric of this site's data, and what it decides reaches other sites without noise. "
            "Remove it, or accept that with DPSGD(share_metrics=True)."
        )
    if readers:
        notify(
            f"{readers[0]} reads a logged metric. What it decides is outside ε unless that metric comes from public "
            "data."
        )


def gathering_refused(strategy: Any) -> AbstractContextManager[None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise UsageError(
            "all_gather would send values of this site's data to other sites without noise. Remove it, or accept "
            "that with DPSGD(share_metrics=True)."
        )

    return patched(strategy, "Strategy.all_gather", refuse)


@contextmanager
def without_peers(strategy: Any) -> Iterator[None]:
    """Lightning's collectives answer as if all ranks held this rank's values, and send nothing."""

    def gather(tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return torch.stack([tensor if sync_grads else tensor.detach()] * strategy.world_size)

    with ExitStack() as stack:
        if strategy.world_size > 1 or sites_in(strategy.lightning_module.trainer):
            stack.enter_context(torchmetrics_unsynced())
            stack.enter_context(patched(strategy, "Strategy.all_gather", gather))
            for name in ("reduce", "reduce_boolean_decision", "broadcast", "barrier"):
                stack.enter_context(patched(strategy, f"Strategy.{name}", lambda value=None, *_, **__: value))
        yield


def has_own_hooks(trainer: Any, *hooks: str) -> bool:
    """Whether any of these hooks is a user's, or an audit's."""
    owners = (trainer.lightning_module, trainer.datamodule, *trainer.callbacks)
    found = (getattr(getattr(owner, hook, None), "__module__", None) for owner in owners for hook in hooks)
    return any(name and not name.startswith(_LOOK_AT_NO_BATCH) for name in found)
