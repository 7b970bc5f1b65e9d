"""Running a user's hooks on data that they must not remember."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from lightning_wgt._patching import gradient_hooks_suspended, replaced
from lightning_wgt._snapshot import restored

_ABOUT_A_LOGGER = ("name", "version", "root_dir", "log_dir", "save_dir")


def changes_undone(trainer: Any, *also: Any) -> AbstractContextManager[list[Any]]:
    """Whatever the block does to the module, the data module, the optimisers' schedules and `also` is undone."""
    settings = SimpleNamespace(
        groups=[optimizer.param_groups for optimizer in trainer.optimizers],
        schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
        **{f"also{number}": value for number, value in enumerate(also)},
    )
    ours = [c for c in trainer.callbacks if any(k.__module__.startswith("lightning_wgt.") for k in type(c).__mro__)]
    return restored(
        trainer.lightning_module,
        settings,
        *([] if trainer.datamodule is None else [trainer.datamodule]),
        outside=[trainer, trainer.strategy, *ours, *trainer.loggers, *trainer.optimizers],
    )


@contextmanager
def dry_run(trainer: Any, *also: Any, seen_as: Any = None) -> Iterator[list[Any]]:
    """The module's hooks leave no trace in it, in the data module or in the logs, and find `seen_as` as their Trainer.

    Yields the callbacks that the module holds, as it does those that have put a hook on a layer.
    """
    module = trainer.lightning_module
    with ExitStack() as stack:
        held = stack.enter_context(changes_undone(trainer, *also))
        writers = {id(part) for logger in trainer.loggers for part in (logger, vars(logger).get("_experiment", logger))}
        writers.discard(id(None))  # A logger has no experiment until it is first used, and none beyond rank 0.
        for table in (value for value in held if type(value) is dict):
            table |= {name: other for name, value in table.items() if (other := _stand_in(value, writers)) is not value}
        stack.enter_context(replaced(trainer, "_loggers", [_Silent(logger) for logger in trainer.loggers]))
        stack.enter_context(replaced(trainer, "save_checkpoint", _Silent()))
        stack.callback(setattr, trainer, "should_stop", trainer.should_stop)
        for owner in (module, trainer.datamodule):
            if owner is not None:
                owner.trainer = seen_as or trainer
        stack.enter_context(gradient_hooks_suspended(module.parameters()))
        reached = set(map(id, held))
        callbacks = [callback for callback in trainer.callbacks if id(callback) in reached]
        for owner in (module, *callbacks):
            vars(owner).update(log=_Silent(), log_dict=_Silent())
        yield callbacks


def _stand_in(value: Any, writers: set[int]) -> Any:
    """For what cannot be put back once it is used."""
    if id(value) in writers or type(value).__name__ == "SummaryWriter":
        return _Silent(value)
    if type(value).__module__ == "builtins" and isinstance(value, Iterator):
        with suppress(TypeError):  # A generator cannot be copied.
            return copy.copy(value)
    return value


class _Silent:
    """A logger, or any part of one, that takes every call."""

    def __init__(self, logger: Any = None) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name) if name in _ABOUT_A_LOGGER and self._logger else _Silent()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None
