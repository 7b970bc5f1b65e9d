"""Trying a user's module on made-up records, so that its mistakes show before any privacy budget is spent."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode

from lightning_wgt.errors import UsageError
from lightning_wgt.patches import patched
from lightning_wgt.randomness import seeded
from lightning_wgt.user_objects import copy_of

_BATCHES_IN_AN_EPOCH = 100
"""Only the first is taken, but a schedule may need a run of some length."""


def try_a_step(trainer: Any, data: Any, training_batch: Any, validation_batch: Any = None) -> None:
    """Fit a copy of the Trainer's module to one batch, and refuse the module if that fails.

    `data` is the data module whose attributes and batch hooks the copy gets, if there is one. The copy runs without
    the user's callbacks, loggers and peers. So a failure outside a step, or for lack of an attribute, may be the
    trial's own, and is left for the real run to show.
    """
    steps, data = _Steps(), L.LightningDataModule() if data is None else copy.copy(data)
    data.prepare_data = data.setup = data.teardown = data.on_exception = lambda *_, **__: None
    data.train_dataloader = lambda: _Repeated(training_batch, steps)
    data.val_dataloader = lambda: [] if validation_batch is None else _Repeated(validation_batch, steps)
    alone = patched(torch.distributed, "distributed.is_initialized", lambda: False)
    with tempfile.TemporaryDirectory() as folder, seeded(0), _quietly(), alone:
        try:
            twin: Any = copy_of(trainer.lightning_module)
            twin.configure_callbacks, twin.prepare_data = lambda: [], lambda: None
            trial = L.Trainer(
                strategy=_Alone(trainer.strategy.root_device), accelerator=trainer.accelerator, devices=1,
                precision=trainer.precision, max_epochs=trainer.max_epochs, max_steps=trainer.max_steps,
                callbacks=[steps], logger=CSVLogger(folder),
                num_sanity_val_steps=int(trainer.limit_val_batches != 0), default_root_dir=folder,
                enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
            )  # fmt: skip
            with _NothingSent():
                trial.fit(twin, datamodule=data)
        except (_Ended, AttributeError):
            pass
        except UsageError:
            raise
        except Exception as error:
            if steps.is_running:
                raise UsageError(
                    f"The module's step failed on a made-up batch of this data's form, with {error!r}. Nothing was "
                    "spent. Make the module, the transforms and the data fit each other."
                ) from error


class _Ended(BaseException):
    """It is no `Exception`, so that it passes a user's handlers."""


class _Steps(L.Callback):
    """Ends the fit after its first batch, before any hook that would save or report a result."""

    is_running = False

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.is_running = False

    def on_train_batch_end(self, *_: Any) -> None:
        raise _Ended


class _Repeated:
    def __init__(self, batch: Any, steps: _Steps) -> None:
        self._batch, self._steps = batch, steps

    def __len__(self) -> int:
        return _BATCHES_IN_AN_EPOCH

    def __iter__(self) -> Iterator[Any]:
        while True:
            self._steps.is_running = True
            yield self._batch


class _Alone(SingleDeviceStrategy):
    def all_gather(self, *_: Any, **__: Any) -> Any:
        raise _Ended


class _NothingSent(TorchFunctionMode):
    """The other ranks are not in this trial, and would never answer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            raise _Ended
        return func(*args, **kwargs or {})


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
