"""FID from Lightning's hooks."""

import os
from dataclasses import asdict
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import Dataset

from lightning_wgt.audit import real_images
from lightning_wgt.audit.fid import Features, Reference, WeightsUnavailableError, load_features
from lightning_wgt.audit.loggers import log_picture, log_scalars
from lightning_wgt.data.pictures import contact_sheet, examples_by_class
from lightning_wgt.errors import UsageError, notify, require_count
from lightning_wgt.synthesis.release.release import Release, networks_of


class FID(L.Callback):
    """Log how far the training images are from real ones, as `fid/<features>` and `kid/<features>`.

    A release is measured against the private images, and so is each round of its evolution. Real training images
    are measured against the test images, which shows the floor. It runs on rank 0 when training starts. The result
    comes from private images, so it is outside ε.

    These are the Fréchet and the kernel distance, and lower is better. Only Inception's figures compare with published
    ones. The rounds are logged as `fid_by_round/<features>`. They are measured on about 200 images, so compare them
    only with each other.

    Args:
        features: `"inception"`, a timm name, or a module that takes colour images in [0, 1]. `"auto"` is Inception if
            its weights can be had, and otherwise timm's ResNet-18, or ResNet-50 if that one made the release. A network
            that made the release would flatter it, and is refused.
        weights: A local file with the weights of `features`. Otherwise they are downloaded, and the environment
            variable `LIGHTNING_WGT_INCEPTION_URL` may name a mirror for Inception's.
        images: The most images to use on each side.
        real: The real images, if the data module does not supply them.
        rounds: Whether to measure the rounds too.

    Attributes:
        result: The `features`, the distance as `value`, `kid` and the numbers of images.
    """

    def __init__(
        self,
        features: str | nn.Module = "auto",
        weights: str | os.PathLike[str] | None = None,
        *,
        images: int = 2000,
        real: Dataset[Any] | None = None,
        rounds: bool = True,
    ) -> None:
        require_count("images", images, minimum=2)
        self.result: dict[str, Any] | None = None
        self._choice, self._weights, self._images, self._real, self._rounds = features, weights, images, real, rounds

    def _load(self, release: Release | None) -> Features | None:
        try:
            return load_features(self._choice, self._weights, networks_of(release) if release else ())
        except WeightsUnavailableError as error:
            if self._choice != "auto":
                raise
            notify(f"FID is left out, because no pretrained model could be had. {error}")
            return None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero and (features := self._load(real_images.synthetic_images(trainer))) is not None:
            self._measure(trainer, features)

    def _measure(self, trainer: L.Trainer, features: Features) -> None:
        release = real_images.synthetic_images(trainer)
        real = real_images.real_images(trainer, "train" if release else "test") if self._real is None else self._real
        trained_on = release or real_images.real_images(trainer, "train")
        if real is None or trained_on is None:
            raise UsageError("FID found no real images to compare with. Pass them as FID(real=...).")
        if self._real is None and real_images.are_one_set(real, trained_on):
            notify("FID is left out, because training and evaluation have one data set. Pass FID(real=...).")
            return
        real_pixels, images = (real_images.pixels(dataset, self._images) for dataset in (real, trained_on))
        reference = Reference(features, real_pixels, trainer.strategy.root_device)
        distance = reference.distance(images)
        self.result = asdict(distance)
        count = min(distance.real_images, distance.synthetic_images)
        for name, value in (("fid", distance.value), ("kid", distance.kid), ("fid_images", count)):
            log_scalars(trainer, name, {features.name: value})
        shown = min(count, 12)
        if real_pixels.shape[1:] == images.shape[1:]:
            log_picture(
                trainer,
                "real_above_training",
                contact_sheet(torch.stack([real_pixels[:shown], images[:shown]])),
                private=True,
            )
        if release is None:
            return
        log_picture(trainer, "synthetic", contact_sheet(examples_by_class(release, 12)), private=False)
        for number, population in enumerate(release.rounds if self._rounds else ()):
            distance = reference.distance(real_images.pixels(population, self._images), warn_if_few=False)
            log_scalars(trainer, "fid_by_round", {features.name: distance.value}, step=number)
            log_picture(trainer, "round", contact_sheet(examples_by_class(population, 12)), private=False, step=number)
