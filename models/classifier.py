"""A ready `LightningModule` for image classification."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn

from lightning_wgt.errors import UsageError
from lightning_wgt.integration.trainers import training_loader
from lightning_wgt.models.networks import build_network, find_library, use_group_norm

_DEFAULT_LR = {"adam": 2e-3, "momentum": 0.03, "sgd": 0.1}


class Classifier(L.LightningModule):
    """Cross-entropy training of a small CNN, or of any torchvision or timm model.

    Args:
        architecture: `"cnn"`, `"lenet"`, or a torchvision or timm name. Weights start random.
        num_classes: By default taken from the data module.
        image_shape: (channels, height, width). By default taken from the data module.
        optimizer: `"adam"`, `"momentum"` or `"sgd"`.
        lr: The peak learning rate. By default one that suits the optimiser.
        weight_decay: Decoupled for Adam, as in AdamW.
        schedule: `"cosine"` falls to zero over the run. `"constant"` does not.
        label_smoothing: As in `cross_entropy`. It helps on synthetic images, whose classes are too easily told apart.
        group_norm: Use GroupNorm in place of BatchNorm, as DP-SGD needs to train well.
    """

    def __init__(
        self,
        architecture: str = "cnn",
        *,
        num_classes: int | None = None,
        image_shape: Sequence[int] | None = None,
        optimizer: str = "adam",
        lr: float | None = None,
        weight_decay: float = 0.0,
        schedule: str = "cosine",
        label_smoothing: float = 0.0,
        group_norm: bool = False,
    ) -> None:
        super().__init__()
        find_library(architecture)
        if optimizer not in _DEFAULT_LR:
            raise UsageError(f"optimizer must be one of {', '.join(_DEFAULT_LR)}, not {optimizer!r}.")
        if schedule not in ("cosine", "constant"):
            raise UsageError(f"schedule must be cosine or constant, not {schedule!r}.")
        if lr is not None and not 0 < lr < math.inf:
            raise UsageError(f"lr must be a finite number above 0, not {lr!r}.")
        self.save_hyperparameters()
        self.network: nn.Module | None = None
        self._classes: list[str] = []
        if num_classes is not None and image_shape is not None:
            self._build(num_classes, image_shape)

    def _build(self, num_classes: int, image_shape: Sequence[int]) -> None:
        # Checkpoints must hold the shape, so that they load without a data module.
        self.hparams.update(num_classes=num_classes, image_shape=list(image_shape))
        self.network = build_network(self.hparams["architecture"], image_shape, num_classes)
        if self.hparams["group_norm"]:
            use_group_norm(self.network)
        self.register_buffer("dimensions", torch.tensor([num_classes, *image_shape]))

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        # A process that spawned the ranks gets their weights without ever having seen the data.
        if self.network is None and "dimensions" in state_dict:
            num_classes, *image_shape = state_dict["dimensions"].tolist()
            self._build(num_classes, image_shape)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["classes"] = self._classes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        of_the_data, self._classes = self._classes, checkpoint.get("classes") or self._classes
        self._require_same_labels(of_the_data)

    def _require_same_labels(self, classes: list[str]) -> None:
        """Data that lacks a class gives the later ones other labels."""
        labels = {name: label for label, name in enumerate(self._classes)}
        outputs = self.hparams["num_classes"] or len(classes)
        if len(classes) > outputs or any(labels.get(name, label) != label for label, name in enumerate(classes)):
            raise UsageError(
                f"The data has the classes {classes}, but this Classifier is for {self._classes or outputs}. "
                "Read the data with the same classes=, or make a new Classifier."
            )

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        classes = getattr(data, "classes", None)
        if isinstance(classes, list) and getattr(data, "num_classes", None) == len(classes):
            classes = [str(name) for name in classes]
            self._require_same_labels(classes)
            self._classes = classes if stage == "fit" else self._classes or classes
        if self.network is not None:
            return
        num_classes = self.hparams["num_classes"] or getattr(data, "num_classes", None)
        image_shape = self.hparams["image_shape"] or getattr(data, "image_shape", None)
        if stage == "fit" and not (num_classes and image_shape):
            loader = training_loader(self.trainer)
            dataset = getattr(loader, "dataset", None)
            while isinstance(dataset, torch.utils.data.Subset):
                dataset = dataset.dataset
            num_classes = num_classes or len(getattr(dataset, "classes", ()))
            image_shape = image_shape or next(iter(loader))[0].shape[1:]
        if not (num_classes and image_shape):
            if stage != "fit":  # A checkpoint may bring the shape.
                return
            raise UsageError(
                "The Classifier cannot tell its shape from this data. Pass num_classes= and image_shape=, "
                "or use ImageDataModule or PEDataModule."
            )
        self._build(num_classes, image_shape)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging):  # It has copied this module while it was still empty.
                callback.setup(self.trainer, self, stage)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.network is None:
            raise UsageError("This Classifier has no shape yet. Fit it first, or pass num_classes= and image_shape=.")
        return self.network(images)

    def training_step(self, batch: Sequence[torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.hparams["label_smoothing"])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Sequence[torch.Tensor], batch_idx: int) -> None:
        self._evaluate("val", batch[0], batch[1])

    def test_step(self, batch: Sequence[torch.Tensor], batch_idx: int) -> None:
        self._evaluate("test", batch[0], batch[1])

    def predict_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self(batch if isinstance(batch, torch.Tensor) else batch[0]).softmax(dim=1)

    def _evaluate(self, split: str, images: torch.Tensor, labels: torch.Tensor) -> None:
        logits = self(images)
        scores = {
            f"{split}_loss": nn.functional.cross_entropy(logits, labels),
            f"{split}_accuracy": (logits.argmax(dim=1) == labels).float().mean(),
        }
        self.log_dict(scores, prog_bar=True, sync_dist=True, batch_size=len(labels))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        name = self.hparams["optimizer"]
        settings = {"lr": self.hparams["lr"] or _DEFAULT_LR[name], "weight_decay": self.hparams["weight_decay"]}
        optimizer: torch.optim.Optimizer
        if name == "adam":
            optimizer = torch.optim.AdamW(self.parameters(), **settings)
        else:
            optimizer = torch.optim.SGD(self.parameters(), momentum=0.9 if name == "momentum" else 0.0, **settings)
        if self.hparams["schedule"] == "constant" or not 0 < self.trainer.estimated_stepping_batches < math.inf:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _warm_cosine(step, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _warm_cosine(step: int, steps: float) -> float:
    warm_up = min(1.0, (step + 1) / min(100.0, 0.05 * steps))
    return warm_up * (1 + math.cos(math.pi * min(step / steps, 1.0))) / 2
