"""What every arm's Trainer does beside training. These must come before `Leakage` among its callbacks."""

import time
from pathlib import Path
from typing import Any

import lightning as L
from safetensors.torch import save

from lightning_wgt.compare.published.model_folder import WEIGHTS
from lightning_wgt.console import progress
from lightning_wgt.files import make_folder, write_file


class StoreWeights(L.Callback):
    """The model has been paid for, so it is on disk before the attacks can fail."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        make_folder(self._folder, private=True)
        weights = {name: tensor.cpu().contiguous() for name, tensor in pl_module.state_dict().items()}
        write_file(self._folder / WEIGHTS, save(weights))


class Clock(L.Callback):
    """Times training, over all the calls that it took."""

    seconds = 0.0

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._start = time.monotonic() - self.seconds

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        self.seconds = time.monotonic() - self._start

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]


class Bar(L.Callback):
    """One bar for the whole run, without the loss, which is private."""

    def __init__(self, title: str) -> None:
        self._title = title

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        batches = int(trainer.num_training_batches) * (trainer.max_epochs or 1)
        self._ticks = iter(progress(range(trainer.fit_loop.total_batch_idx + 1, batches), self._title))
        next(self._ticks, None)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        next(self._ticks, None)
