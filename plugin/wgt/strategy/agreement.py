"""What the ranks compare before they start. A mismatch in any of it would make them hang, or learn nonsense."""

from typing import Any

from lightning.pytorch.callbacks import Timer
from torch import nn
from torch.optim import Optimizer

from lightning_wgt.data.images import ImageProvider, intensity_range_of
from lightning_wgt.trainers import shards_loaders
from lightning_wgt.wgt.optimizers import momentum

_TRAINER_SETTINGS = (
    "max_epochs", "min_epochs", "max_steps", "min_steps", "accumulate_grad_batches", "precision", "fast_dev_run",
    "limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps",
    "reload_dataloaders_every_n_epochs", "enable_validation",
)  # fmt: skip
_CHECKPOINT_SETTINGS = ("monitor", "mode", "save_top_k", "save_last", "every_n_epochs", "_every_n_train_steps")


def dpsgd_options(trainer: Any) -> Any:
    """Those of the Trainer's `DPSGD`, if it has one. DP-SGD builds on this strategy, so it is not imported here."""
    return next((callback.dpsgd_options for callback in trainer.callbacks if hasattr(callback, "dpsgd_options")), None)


def trainer_facts(trainer: Any, *, as_site: bool) -> dict[str, Any]:
    facts = {name: getattr(trainer, name, None) for name in _TRAINER_SETTINGS}
    facts["the call"] = trainer.state.fn.value
    # A site shards only among its own devices.
    facts["use_distributed_sampler"] = not as_site and shards_loaders(trainer)
    facts["ModelCheckpoint"] = [
        [getattr(callback, name, None) for name in _CHECKPOINT_SETTINGS] for callback in trainer.checkpoint_callbacks
    ]
    facts["having a DPSGD"] = (private := dpsgd_options(trainer)) is not None
    facts["DPSGD(pooled=...)"] = private and private.pooled
    facts["EarlyStopping"] = [callback.monitor for callback in trainer.early_stopping_callbacks]
    # These make Lightning ask the other ranks at every step.
    facts["having a max_time"] = any(isinstance(c, Timer) and c._duration is not None for c in trainer.callbacks)
    facts["having a train_time_interval"] = [
        bool(getattr(c, "_train_time_interval", 0)) for c in trainer.checkpoint_callbacks
    ]
    return facts


def data_facts(trainer: Any) -> dict[str, Any]:
    """Of this package's data modules. A site that lacks a class would number the later ones differently."""
    if not isinstance(data := trainer.datamodule, ImageProvider):
        return {"classes=": None}
    images = data.training_images()
    return {
        "classes=": images.classes,
        "intensity_range=": intensity_range_of(images),
        "multilabel=": images.task.name,
    }


def model_facts(module: nn.Module, optimizers: list[Optimizer]) -> dict[str, Any]:
    """Learning rates are left out: each agent may have its own."""
    facts: dict[str, Any] = {
        name: f"{tuple(tensor.shape)} {tensor.dtype} (strides {tensor.stride()}, requires_grad={tensor.requires_grad})"
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    }
    numbers = {id(parameter): number for number, parameter in enumerate(module.parameters())}
    facts["the order of the parameters"] = ", ".join(name for name, _ in module.named_parameters())
    for index, optimizer in enumerate(optimizers):
        groups = [[numbers.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
        facts[f"optimiser {index}"] = f"{type(optimizer).__name__} over the parameters {groups}"
        facts[f"the momentum of optimiser {index}"] = [momentum(optimizer, group) for group in optimizer.param_groups]
    return facts
