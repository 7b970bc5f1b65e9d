"""What several features need of a Trainer: its ranks, local metrics, and checkpoints."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from lightning_wgt.patches import patched
from lightning_wgt.peers.distributed import joined_processes
from lightning_wgt.peers.group import Group, SingleProcess
from lightning_wgt.snapshot import restored

_SAVES_IN_A_RUN = 20


def group_of(trainer: Any) -> Group:
    """The Trainer's ranks. One on a single device has no peers, even if an earlier Trainer's processes live on."""
    if trainer.world_size == 1:
        return SingleProcess()
    group = getattr(trainer.strategy, "peer_group", None)
    return group if isinstance(group, Group) else joined_processes()


def shards_loaders(trainer: Any) -> bool:
    """Whether Lightning deals each loader's records out to the ranks, as `use_distributed_sampler=True` asks."""
    return trainer._accelerator_connector.use_distributed_sampler


def running_averages(trainer: Any) -> Iterator[torch.nn.Module]:
    """The copies of the module in which callbacks average its weights over the steps."""
    for callback in trainer.callbacks:
        if isinstance(callback, WeightAveraging) and callback._average_model is not None:
            yield callback._average_model.module
        elif isinstance(callback, StochasticWeightAveraging) and callback._average_model is not None:
            yield callback._average_model


def run_no_steps(loop: Any) -> None:
    """Lightning skips a fit that has no step left, and with it the hooks that finish and store its model."""
    loop.setup_data()
    loop.reset()
    loop.on_run_start()
    loop.on_run_end()


def changes_undone(trainer: Any, *others: Any, changed: list[Any] | None = None) -> AbstractContextManager[list[Any]]:
    """Whatever the block does to the module, the data module or the `others` is undone, and listed in `changed`."""
    ours = [c for c in trainer.callbacks if any(k.__module__.startswith("lightning_wgt.") for k in type(c).__mro__)]
    return restored(
        trainer.lightning_module,
        *([] if trainer.datamodule is None else [trainer.datamodule]),
        *others,
        outside=[trainer, trainer.strategy, *ours, *trainer.loggers, *trainer.optimizers],
        changed=changed,
    )


@contextmanager
def metrics_kept_local(trainer: Any) -> Iterator[None]:
    """Make `sync_dist=True` and torchmetrics compute on this rank alone, because metrics have no noise."""
    strategy = trainer.strategy
    reduce = strategy.reduce

    def decide(decision: bool, all: bool = True) -> bool:
        votes = int(reduce(torch.tensor(int(decision), device=strategy.root_device), reduce_op="sum"))
        return votes == strategy.world_size if all else votes > 0

    def process(loader: Any, process: Any = strategy.process_dataloader) -> Any:
        return process(loader) if trainer.training else loader

    with (
        patched(strategy, "Strategy.reduce", lambda value, *_, **__: value),
        patched(strategy, "Strategy.reduce_boolean_decision", decide),
        patched(strategy, "Strategy.process_dataloader", process),  # WGT would compare the held-out sets' lengths.
        torchmetrics_unsynced(),
    ):
        yield


def torchmetrics_unsynced() -> AbstractContextManager[None]:
    """The class is changed, because a metric may be held anywhere."""
    sync = Metric.sync

    def sync_nothing(metric: Metric, *args: Any, **kwargs: Any) -> None:
        with patched(metric, "Metric._sync_dist", lambda *_, **__: None):  # Some metrics have one of their own.
            sync(metric, *args, **kwargs)

    return patched(Metric, "Metric.sync", sync_nothing)


class Checkpointing(L.Callback):
    """Saves to `path` after the last step, and whenever a twentieth of the steps has gone by without any save.

    With `patience`, it waits that many steps for the Trainer's own checkpoints, but never half of the run. With
    `at_start` it also saves before the first step, so that the run's ledger is never without a checkpoint. A ledger
    never gives steps back, so a crash loses those since the last save.
    """

    def __init__(self, path: str, *, patience: int = 1, at_start: bool = False) -> None:
        self._path, self._patience, self._at_start, self._saved_at = path, patience, at_start, 0
        self._is_saving = False

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._saved_at, self._steps = trainer.global_step, int(trainer.estimated_stepping_batches)
        if self._at_start and not trainer.global_step:
            self._save(trainer)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved_at = trainer.global_step
        if self._is_saving and self._at_start:
            # It is loaded into a module that exists, and without unpickling, which other objects would need.
            for key in ("hyper_parameters", "datamodule_hyper_parameters"):
                checkpoint.pop(key, None)
            for key in ("optimizer_states", "lr_schedulers"):
                checkpoint[key] = tree_map_only(np.generic, np.generic.item, checkpoint[key])

    def _save(self, trainer: L.Trainer) -> None:
        self._is_saving = True
        trainer.save_checkpoint(self._path, weights_only=False)
        self._is_saving = False

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        is_last = trainer.should_stop or trainer.global_step >= self._steps
        interval = 1 if is_last else max(self._steps // _SAVES_IN_A_RUN, min(self._patience, self._steps // 2), 1)
        if trainer.global_step - self._saved_at >= interval:
            self._save(trainer)
