"""Disposable copies of a user's module and data module."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from lightning_wgt._patching import replaced
from lightning_wgt.errors import UsageError

Module = TypeVar("Module", bound=nn.Module)

BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_ABOUT_A_LOGGER = ("name", "version", "root_dir", "log_dir", "save_dir")
_BYTES_OF_A_DATA_SET = 2**26


def copy_of(module: Module) -> Module:
    """`deepcopy` refuses a tensor that is part of a graph, such as a loss that the module has kept."""
    kept = (leaf for layer in module.modules() for leaf in tree_leaves(vars(layer)))
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in kept if isinstance(t, torch.Tensor) and not t.is_leaf}
    return copy.deepcopy(module, memo)


@contextmanager
def standing_in(trainer: Any, seen_as: Any = None) -> Iterator[Any]:
    """A copy of the module, whose hooks leave no trace in the module, the data module or the logs.

    The hooks find `seen_as` where they look for their Trainer.
    """
    module, seen_as = trainer.lightning_module, seen_as or trainer
    try:
        twin = copy_of(module)
    except Exception as error:
        raise UsageError(f"The checks run on a copy of the module, and copying it failed: {error!r}.") from error
    twin.trainer = seen_as
    vars(twin).update(log=_Silent(), log_dict=_Silent())
    with ExitStack() as stack:
        stack.enter_context(replaced(trainer.strategy, "_lightning_module", twin))  # Lightning calls hooks through it.
        stack.enter_context(replaced(trainer, "_loggers", [_Silent(logger) for logger in trainer.loggers]))
        if trainer.datamodule in map(trainer._data_connector._datahook_selector.get_instance, BATCH_HOOKS):
            layers = {id(own): copied for own, copied in zip(module.modules(), twin.modules(), strict=False)}
            data = _copy_around_the_data(trainer.datamodule, {id(trainer): seen_as, **layers})
            stack.enter_context(replaced(trainer, "datamodule", data))
        yield twin


def _copy_around_the_data(datamodule: Any, copies: dict[int, Any]) -> Any:
    """It shares the data sets, and whatever cannot be copied, such as an open file."""
    twin = copy.copy(datamodule)
    copies = copies | {id(leaf): leaf for leaf in tree_leaves(vars(datamodule)) if _is_data(leaf)}
    copies[id(datamodule)] = twin
    for name, value in vars(datamodule).items():
        with suppress(Exception):
            attempt = copies.copy()  # A failure leaves half-made objects in it.
            vars(twin)[name], copies = copy.deepcopy(value, attempt), attempt
    return twin


def _is_data(value: Any) -> bool:
    is_large = isinstance(value, torch.Tensor | np.ndarray) and value.nbytes > _BYTES_OF_A_DATA_SET
    return is_large or isinstance(value, Dataset | DataLoader)


class _Silent:
    """A logger, or any part of one, that takes every call."""

    def __init__(self, logger: Any = None) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name) if name in _ABOUT_A_LOGGER and self._logger else _Silent()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None
