"""Running a user's hooks on data that they must not remember."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning_wgt._patching import replaced
from lightning_wgt._snapshot import restored

_ABOUT_A_LOGGER = ("name", "version", "root_dir", "log_dir", "save_dir")


def changes_undone(trainer: Any) -> AbstractContextManager[None]:
    """Whatever the block does to the module, the data module and the optimisers' settings is undone."""
    return restored(
        trainer.lightning_module,
        trainer.datamodule,
        *(optimizer.param_groups for optimizer in trainer.optimizers),
        outside=[trainer, trainer.strategy, *trainer.callbacks, *trainer.loggers, *trainer.optimizers],
    )


@contextmanager
def dry_run(trainer: Any, seen_as: Any = None) -> Iterator[Any]:
    """The module, whose hooks now leave no trace in it, in the data module or in the logs.

    The hooks find `seen_as` where they look for their Trainer.
    """
    module = trainer.lightning_module
    with changes_undone(trainer), replaced(trainer, "_loggers", [_Silent(logger) for logger in trainer.loggers]):
        vars(module).update(log=_Silent(), log_dict=_Silent())
        for owner in (module, trainer.datamodule):
            if owner is not None:
                owner.trainer = seen_as or trainer
        yield module


class _Silent:
    """A logger, or any part of one, that takes every call."""

    def __init__(self, logger: Any = None) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name) if name in _ABOUT_A_LOGGER and self._logger else _Silent()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None
