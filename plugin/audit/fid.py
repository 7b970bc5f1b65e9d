"""Fréchet and kernel distances between two sets of images."""

from dataclasses import dataclass

import torch
from torch import nn

from lightning_wgt.audit.features import Features
from lightning_wgt.common.randomness import seeded
from lightning_wgt.errors import UsageError, notify

_ENOUGH_IMAGES = 500


@dataclass(frozen=True)
class Distance:
    features: str
    value: float
    kid: float
    """Unlike FID, it is not biased upwards by a small count."""
    real_images: int
    synthetic_images: int


class _Given(nn.Identity):
    """Stands in for torchmetrics' extractor, as the features are computed once for both distances."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features


class Reference:
    """The features of real images, against which any number of other sets can be measured."""

    def __init__(self, features: Features, real: torch.Tensor, device: torch.device) -> None:
        self._features, self._device = features, device
        self._real = self._embed(real)

    def distance(self, synthetic: torch.Tensor, *, warn_if_few: bool = True) -> Distance:
        from torchmetrics.image.fid import FrechetInceptionDistance
        from torchmetrics.image.kid import poly_mmd

        fake = self._embed(synthetic)
        fewest = min(len(self._real), len(fake))
        if warn_if_few and fewest < _ENOUGH_IMAGES:
            notify(f"FID from only {fewest} images is much too high. Compare it only at equal counts, or use KID.")
        metric = FrechetInceptionDistance(_Given(fake.shape[1]), sync_on_compute=False)
        metric.update(self._real, real=True)
        metric.update(fake, real=False)
        value = float(metric.compute())
        rounding = 1e-5 * float(self._real.var(dim=0).sum())
        with seeded(0):
            real, fake_part = (rows[torch.randperm(len(rows))[:fewest]] for rows in (self._real, fake))
        kid = float(poly_mmd(real, fake_part))
        return Distance(self._features.name, value if value > rounding else 0.0, kid, len(self._real), len(fake))

    def _embed(self, images: torch.Tensor) -> torch.Tensor:
        if images.ndim != 4 or images.shape[1] not in (1, 3) or len(images) < 2:
            raise UsageError(f"FID needs two or more grey or colour images, channels first, not {tuple(images.shape)}.")
        if not images.isfinite().all():
            raise UsageError("FID was given an image with a NaN or infinite pixel.")
        if images.min() < -1e-3 or images.max() > 1 + 1e-3:
            raise UsageError(
                f"FID needs pixels in [0, 1], but these run from {images.min():g} to {images.max():g}. Rescale them."
            )
        rows = self._features(images.float().clamp(0, 1), self._device)
        if not rows.isfinite().all():
            raise UsageError(
                f"The features {self._features.name} are not finite for these images. Check their weights."
            )
        return rows
