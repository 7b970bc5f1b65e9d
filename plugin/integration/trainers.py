"""What the rest of the package needs to know of a Trainer, and Lightning keeps to itself."""

from contextlib import AbstractContextManager
from typing import Any

from lightning_wgt.common.snapshot import restored
from lightning_wgt.sites.distributed import joined_processes
from lightning_wgt.sites.group import Group, SingleProcess


def group_of(trainer: Any) -> Group:
    """The Trainer's ranks. One on a single device has no peers, even if an earlier Trainer's processes live on."""
    if trainer.world_size == 1:
        return SingleProcess()
    group = getattr(trainer.strategy, "_peers", None)
    return group if isinstance(group, Group) else joined_processes()


def shards_loaders(trainer: Any) -> bool:
    """Whether Lightning deals each loader's records out to the ranks, as `use_distributed_sampler=True` asks."""
    return trainer._accelerator_connector.use_distributed_sampler


def training_loader(trainer: Any) -> Any:
    """The user's training loader, also before the fit has opened it."""
    return trainer.fit_loop._data_source.dataloader()


def changes_undone(trainer: Any) -> AbstractContextManager[list[Any]]:
    """Whatever the block does to the module or to the data module is undone."""
    ours = [c for c in trainer.callbacks if any(k.__module__.startswith("lightning_wgt.") for k in type(c).__mro__)]
    return restored(
        trainer.lightning_module,
        *([] if trainer.datamodule is None else [trainer.datamodule]),
        outside=[trainer, trainer.strategy, *ours, *trainer.loggers, *trainer.optimizers],
    )
