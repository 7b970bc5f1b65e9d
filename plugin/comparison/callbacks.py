"""What every arm's Trainer does beside training. These must come before `Leakage` among its callbacks."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning as L
import torch

from lightning_wgt.console import progress
from lightning_wgt.data.images import class_sizes
from lightning_wgt.data.records import blank, image_and_label
from lightning_wgt.dpsgd.calibration import OperatingPoint
from lightning_wgt.dpsgd.head_statistics import heads_in, set_exact_statistics
from lightning_wgt.dpsgd.last_layer import LastLayer
from lightning_wgt.errors import UsageError
from lightning_wgt.files import make_folder, write_file
from lightning_wgt.logits import Logits
from lightning_wgt.models.classifier import Classifier
from lightning_wgt.publishing.model_folder import WEIGHTS
from lightning_wgt.weights import weights_of


class StoreWeights(L.Callback):
    """The model has been paid for, so it is on disk before the attacks can fail."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        make_folder(self._folder, private=True)
        write_file(self._folder / WEIGHTS, weights_of(pl_module))


class ExactStatistics(L.Callback):
    """Measures what a `LinearHead` needs, and the sizes of the classes. DP-SGD does that with noise instead."""

    def __init__(self, *, whitens: bool = True) -> None:
        self._whitens = whitens

    def on_fit_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        if not heads_in(pl_module):
            return
        data, images = trainer.datamodule, trainer.datamodule.training_images()
        network = Logits(
            pl_module, next(data.evaluation_batches(images)), hooks=trainer, shares_parameters=True, task=images.task
        )

        def batches() -> Iterator[torch.Tensor]:
            for batch in progress(data.evaluation_batches(images), "Measuring the features"):
                yield image_and_label(batch)[0]

        # The run that is attacked has batches of one, with which this would take long.
        batch_size, data.batch_size = data.batch_size, max(data.batch_size, 32)
        set_exact_statistics(network, batches, torch.tensor(images.labels))
        data.batch_size = batch_size
        for head in () if self._whitens else heads_in(pl_module):
            torch.nn.init.eye_(head.whitening)

    def on_train_end(self, trainer: Any, pl_module: L.LightningModule) -> None:
        """DP-SGD's thresholds count all classes equally. Without the same here, privacy would seem to cost less."""
        images = trainer.datamodule.training_images()
        if type(pl_module) is Classifier and not heads_in(pl_module) and images.task.one_class_each:
            shares = torch.tensor(class_sizes(images)).clamp_min(1).log()
            with suppress(UsageError):  # A few networks end in a convolution.
                form = blank(next(trainer.datamodule.evaluation_batches(images.subset([0]))), 0)
                LastLayer(trainer, form, images.task).set_to(OperatingPoint(1.0, shares.mean() - shares))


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
        batches = int(trainer.estimated_stepping_batches) * trainer.accumulate_grad_batches
        self._ticks = iter(progress(range(trainer.fit_loop.total_batch_idx + 1, batches), self._title))
        next(self._ticks, None)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        next(self._ticks, None)
