"""A ready `LightningModule` for image classification."""

import math
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn

from lightning_wgt.data.images import is_multilabel, task_in
from lightning_wgt.data.records import image_and_label
from lightning_wgt.errors import UsageError
from lightning_wgt.models.backbone import TUNE, Backbone
from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.models.networks import build_network, find_library, use_group_norm
from lightning_wgt.models.pretrained import backbone_for
from lightning_wgt.randomness import seeded
from lightning_wgt.tasks import Task, task_for

RATES = {
    "new": {"adam": 2e-3, "momentum": 0.03, "sgd": 0.1},
    "head": {"adam": 0.08, "momentum": 1.0, "sgd": 5.0},
    "adapters": {"adam": 2e-3, "momentum": 0.01, "sgd": 0.05},
    "all": {"adam": 3e-5, "momentum": 3e-4, "sgd": 2e-3},
}
_has_checkpoint = ContextVar("has_checkpoint", default=False)


class Classifier(L.LightningModule):
    """Cross-entropy training of a small CNN, or of any torchvision or timm model.

    It takes images in [0, 1], and logs `train_loss`, `val_loss`, `val_accuracy`, `test_loss` and `test_accuracy`.

    Args:
        architecture: `"cnn"`, `"lenet"`, or a torchvision or timm name.
        pretrained: True starts a timm model from the weights on its hub, and a path from those in that file. The
            architecture is then DINOv2-S unless you name one. Images are resized and normalised inside the model. Their
            side is doubled, within 112 to 224 pixels.
        tune: What is trained of a pretrained model: a new `"head"`, that and low-rank `"adapters"`, or `"all"`. Under
            `"head"` each image passes the backbone only once. A random `train_transform` makes every image new, so the
            backbone then runs in every step. Adapters have rank 4, and go on the later half of the backbone.
        num_classes: By default taken from the data module.
        multilabel: Labels are vectors of 0 and 1, and the loss is binary cross-entropy, summed over the classes. By
            default taken from the data.
        image_shape: (channels, height, width). By default taken from the data module.
        optimizer: `"adam"`, `"momentum"` or `"sgd"`.
        lr: The peak learning rate. By default one that suits the optimiser. If a backbone is tuned, this is its rate,
            and the head keeps the default.
        weight_decay: Decoupled for Adam, as in AdamW.
        schedule: `"cosine"` falls to zero over the run. `"constant"` does not.
        label_smoothing: As in `cross_entropy`. It helps on synthetic images, whose classes are too easily told apart.
        group_norm: Use GroupNorm in place of BatchNorm, as DP-SGD needs to train well. A pretrained model keeps
            its BatchNorm, with fixed statistics.

    Attributes:
        network: The plain torch module.
    """

    _rates = RATES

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
        pretrained: bool | str | os.PathLike[str] = False,
        tune: str = "head",
        multilabel: bool | None = None,
    ) -> None:
        super().__init__()
        find_library(architecture)
        if tune not in TUNE:
            raise UsageError(f"tune must be one of {', '.join(TUNE)}, not {tune!r}.")
        if not isinstance(pretrained, bool):
            if not isinstance(pretrained, str | os.PathLike) or not (
                _has_checkpoint.get() or Path(pretrained).is_file()
            ):
                raise UsageError(f"pretrained must be True or a file of weights, and {pretrained!r} is neither.")
            pretrained = os.fspath(pretrained)  # A checkpoint that holds a Path would need unpickling.
        if optimizer not in RATES["new"]:
            raise UsageError(f"optimizer must be one of {', '.join(RATES['new'])}, not {optimizer!r}.")
        if schedule not in ("cosine", "constant"):
            raise UsageError(f"schedule must be cosine or constant, not {schedule!r}.")
        if lr is not None and not 0 < lr < math.inf:
            raise UsageError(f"lr must be a finite number above 0, not {lr!r}.")
        self.save_hyperparameters()
        for saved in (self.hparams, vars(self)["_hparams_initial"]):
            saved["pretrained"] = pretrained
        self.network: nn.Module | None = None
        self._classes: list[str] = []
        self.is_from_a_fit = False
        if num_classes is not None and image_shape is not None:
            self._build(num_classes, image_shape, has_weights=_has_checkpoint.get())

    @property
    def multilabel(self) -> bool:
        return bool(self.hparams["multilabel"])

    @property
    def task(self) -> Task:
        return task_for(self.multilabel)

    def _become_multilabel(self) -> None:
        self.hparams["multilabel"] = True
        for layer in self.modules():
            if isinstance(layer, LinearHead):
                layer.multilabel = True

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """A checkpoint holds the backbone too, so the pretrained weights are not fetched again."""
        token = _has_checkpoint.set(True)
        try:
            return super().load_from_checkpoint(*args, **kwargs)
        finally:
            _has_checkpoint.reset(token)

    def _build(self, num_classes: int, image_shape: Sequence[int], *, has_weights: bool = False) -> None:
        # Checkpoints must hold the shape, so that they load without a data module.
        self.hparams.update(num_classes=num_classes, image_shape=list(image_shape))
        pretrained = self.hparams["pretrained"]
        self.network = self._new_network(num_classes, image_shape, False if has_weights else pretrained)

    def _new_network(self, outputs: int, image_shape: Sequence[int], weights: bool | str) -> nn.Module:
        name = self.hparams["architecture"]
        if self.hparams["pretrained"]:
            backbone = Backbone(backbone_for(name), weights, image_shape, self.hparams["tune"])
            head = LinearHead(backbone.width, outputs, multilabel=self.multilabel)
            return nn.Sequential(OrderedDict(backbone=backbone, head=head)).train()
        network = build_network(name, image_shape, outputs)
        if self.hparams["group_norm"]:
            use_group_norm(network)
        return network

    # The state dict holds the model's dimensions. They are no buffer, which weight averaging would round down.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.network is not None:
            destination[f"{prefix}dimensions"] = torch.tensor(
                [self.hparams["num_classes"], *self.hparams["image_shape"]]
            )
        if self.multilabel:
            destination[f"{prefix}is_multilabel"] = torch.tensor(True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(f"{prefix}dimensions", None)
        if state_dict.pop(f"{prefix}is_multilabel", False):
            self._become_multilabel()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        # A process that spawned the ranks gets their weights without ever having seen the data.
        if self.network is None and "dimensions" in state_dict:
            num_classes, *image_shape = state_dict["dimensions"].tolist()
            self._build(num_classes, image_shape, has_weights=True)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["classes"] = self._classes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.is_from_a_fit = checkpoint.get("global_step", 0) > 0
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
        if self.hparams["pretrained"] and any(isinstance(c, StochasticWeightAveraging) for c in self.trainer.callbacks):  # type: ignore[attr-defined]
            raise UsageError("StochasticWeightAveraging would reset a backbone's BatchNorm. Use EMAWeightAveraging.")
        classes = getattr(data, "classes", None)
        if isinstance(classes, list) and getattr(data, "num_classes", None) == len(classes):
            classes = [str(name) for name in classes]
            self._require_same_labels(classes)
            self._classes = classes if stage == "fit" else self._classes or classes
        if self.hparams["multilabel"] is None:
            given = training_loader(self.trainer) if data is None and stage == "fit" else data
            if is_multilabel(given):
                self._become_multilabel()
        self._require_same_kind(data)
        if self.network is not None:
            return
        num_classes = self.hparams["num_classes"] or getattr(data, "num_classes", None)
        image_shape = self.hparams["image_shape"] or getattr(data, "image_shape", None)
        if stage == "fit" and not (num_classes and image_shape):
            loader = training_loader(self.trainer)
            dataset = getattr(loader, "dataset", None)
            while isinstance(dataset, torch.utils.data.Subset):
                dataset = dataset.dataset
            if self.hparams["multilabel"] is None and is_multilabel(dataset):
                self._become_multilabel()
            num_classes = num_classes or len(getattr(dataset, "classes", ()))
            with seeded(0):  # The first weights are public, so they must not depend on what reading a batch draws.
                image_shape = image_shape or image_and_label(next(iter(loader)))[0].shape[1:]
        if not (num_classes and image_shape):
            if stage != "fit":  # A checkpoint may bring the shape.
                return
            raise UsageError(
                f"The {type(self).__name__} cannot tell its shape from this data. Pass num_classes= and image_shape=, "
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

    def on_train_start(self) -> None:
        self._require_same_kind(self.trainer.train_dataloader)

    def _require_same_kind(self, data: Any) -> None:
        if is_multilabel(data) and not self.multilabel:
            # Cross-entropy would take the vectors for soft labels, and train without a word.
            raise UsageError("The data is multi-label, but this Classifier is not. Pass multilabel=True.")
        if (task := task_in(data)) not in (None, self.task) and not (task.gives_classes and self.task.gives_classes):
            raise UsageError(
                f"The data is read for {task.name}, and a {type(self).__name__} is for {self.task.name}. Read it "
                "with another task=, or choose between Classifier, Segmenter and Regressor."
            )

    def training_step(self, batch: Sequence[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = self._pair(batch)
        loss = self._training_loss(images, labels)
        # Lightning reads a value for the bar at every step, which makes the host wait for a GPU, even without a bar.
        has_bar = self._trainer is not None and self._trainer.progress_bar_callback is not None
        self.log("train_loss", loss, prog_bar=has_bar)
        return loss

    def _training_loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.task.loss(self(images), labels, self.hparams["label_smoothing"])

    def validation_step(self, batch: Sequence[torch.Tensor], batch_idx: int) -> None:
        self._evaluate("val", *self._pair(batch))

    def test_step(self, batch: Sequence[torch.Tensor], batch_idx: int) -> None:
        self._evaluate("test", *self._pair(batch))

    def predict_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.task.probabilities(self(batch if isinstance(batch, torch.Tensor) else self._image_in(batch)))

    def _image_in(self, batch: Any) -> torch.Tensor:
        return image_and_label(batch)[0] if isinstance(batch, Mapping) else batch[0]

    def _pair(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """A data set may store a class's number as a float, or in a list of one."""
        images, labels = image_and_label(batch)
        is_a_number = not self.multilabel and labels.shape[1:] in ((), (1,))
        return images, labels.flatten().long() if is_a_number else labels

    def _evaluate(self, split: str, images: torch.Tensor, labels: torch.Tensor) -> None:
        logits = self(images)
        loss, (name, score) = self.task.loss(logits, labels), self.task.score_of_a_batch(logits, labels)
        scores = {f"{split}_loss": loss, f"{split}_{name}": score}
        self.log_dict(scores, prog_bar=True, sync_dist=True, batch_size=len(labels))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        name = self.hparams["optimizer"]
        groups, decay = self._parameter_groups(name), self.hparams["weight_decay"]
        optimizer: torch.optim.Optimizer
        if name == "adam":
            optimizer = torch.optim.AdamW(groups, weight_decay=decay)
        else:
            optimizer = torch.optim.SGD(groups, momentum=0.9 if name == "momentum" else 0.0, weight_decay=decay)
        if self.hparams["schedule"] == "constant" or not 0 < self.trainer.estimated_stepping_batches < math.inf:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _warm_cosine(step, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _parameter_groups(self, optimizer: str) -> list[dict[str, Any]]:
        lr, tune = self.hparams["lr"], self.hparams["tune"]
        if not self.hparams["pretrained"]:
            return [{"params": list(self.parameters()), "lr": lr or self._rates["new"][optimizer]}]
        assert isinstance(self.network, nn.Sequential)
        backbone, head = ([p for p in part.parameters() if p.requires_grad] for part in self.network[:2])
        groups = [{"params": head, "lr": (tune == "head" and lr) or self._rates["head"][optimizer]}]
        return groups + [{"params": backbone, "lr": lr or self._rates[tune][optimizer]}] * (tune != "head")


def _warm_cosine(step: int, steps: float) -> float:
    warm_up = min(1.0, (step + 1) / min(100.0, 0.05 * steps))
    return warm_up * (1 + math.cos(math.pi * min(step / steps, 1.0))) / 2


def training_loader(trainer: Any) -> Any:
    """The user's training loader, also before the fit has opened it."""
    return trainer.fit_loop._data_source.dataloader()
