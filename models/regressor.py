"""A ready `LightningModule` for regression."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_wgt.data.images import ImageProvider
from lightning_wgt.data.records import image_and_label
from lightning_wgt.models.classifier import RATES, Classifier, training_loader
from lightning_wgt.randomness import seeded
from lightning_wgt.tasks import REGRESSION, Task
from lightning_wgt.tasks.regression import checked_range
from lightning_wgt.weights import was_trained

_BATCHES_MEASURED = 32


class TargetScale(nn.Module):
    """Turns a network's output, which is near 0 and spreads by about 1, into the target's own unit."""

    is_measured = False
    """Whether it was set from the data of a fit in this process."""

    def __init__(self) -> None:
        super().__init__()
        # These are frozen parameters and not buffers, because WGT sends buffers to its neighbours at every step.
        self.centre, self.spread, self.is_set = (nn.Parameter(torch.tensor([own]), False) for own in (0.0, 1.0, 0.0))

    @torch.no_grad()
    def set_to(self, low: float, high: float, *, is_measured: bool = True) -> None:
        """Nearly all targets lie between these."""
        self.centre.fill_((low + high) / 2)
        self.spread.fill_((high - low) / 4 or 1.0)
        self.is_set.fill_(1)
        self.is_measured = is_measured

    def forward(self, output: torch.Tensor) -> torch.Tensor:
        return self.centre + self.spread * output.float()


def unset_scales_in(module: nn.Module) -> list[TargetScale]:
    return [layer for layer in module.modules() if isinstance(layer, TargetScale) and not layer.is_set]


class Regressor(Classifier):
    """Predicts one number for an image or a volume, in that number's own unit. The loss is the absolute error.

    It logs `mae` in place of `accuracy`.

    Args:
        architecture: As for `Classifier`.
        target_range: The lowest and the highest value to expect, if that is public knowledge. Otherwise it is measured
            on the training data. `DPSGD` does that with noise, which needs a few hundred patients at ε = 1. That takes
            7% of the budget, and finds a narrow range far from zero, such as 1990 to 2000, only coarsely.
        **options: Any other argument of `Classifier`.
    """

    _rates = RATES | {"head": {"adam": 0.02, "momentum": 0.1, "sgd": 0.5}}

    def __init__(
        self, architecture: str = "cnn", *, target_range: Sequence[float] | None = None, **options: Any
    ) -> None:
        target_range = checked_range(target_range)
        options["num_classes"] = 1
        super().__init__(architecture, **options)
        self.save_hyperparameters({"target_range": target_range})
        self.scale = TargetScale()
        if target_range is not None:
            self.scale.set_to(*target_range, is_measured=False)

    @property
    def task(self) -> Task:
        return REGRESSION

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.scale(super().forward(images))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.scale.is_measured and not was_trained(self):
            self.scale = TargetScale()  # A fit that took no step has left it, and this fit's ε would not cover it.
        is_private = any(hasattr(callback, "dpsgd_options") for callback in self.trainer.callbacks)  # type: ignore[attr-defined]
        if stage == "fit" and unset_scales_in(self) and not is_private:
            self.scale.set_to(*self._training_targets().quantile(torch.tensor([0.02, 0.98])).tolist())

    def _training_targets(self) -> torch.Tensor:
        if isinstance(data := self.trainer.datamodule, ImageProvider):  # type: ignore[attr-defined]
            return torch.tensor(data.training_images().labels)
        with seeded(0):
            batches = itertools.islice(training_loader(self.trainer), _BATCHES_MEASURED)
            return torch.cat([self._pair(batch)[1] for batch in batches])

    def _require_same_labels(self, classes: list[str]) -> None:
        """One output serves under any name."""

    def _pair(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = image_and_label(batch)
        return images, self.task.as_targets(labels)

    def _training_loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.task.loss(self(images), labels) / self.scale.spread[0]
