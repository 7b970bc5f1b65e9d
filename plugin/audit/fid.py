"""Fréchet and kernel distances between two sets of images, and the networks in whose features they are taken."""

import io
import os
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import torch
from torch import nn

from lightning_wgt.console import progress
from lightning_wgt.devices import all_32_bits
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import replacing
from lightning_wgt.models.pretrained import Pretrained, WeightsUnavailableError, load_timm, read_weights
from lightning_wgt.randomness import seeded

FALLBACKS = ("resnet18.a1_in1k", "resnet50.a1_in1k", "vit_small_patch14_dinov2.lvd142m")
MIRROR_VARIABLE = "LIGHTNING_WGT_INCEPTION_URL"
_ENOUGH_IMAGES = 500


@dataclass
class Features:
    name: str
    network: nn.Module
    """Takes colour images in [0, 1], of any size."""

    @torch.no_grad()
    @all_32_bits()
    def __call__(self, images: torch.Tensor, device: torch.device) -> torch.Tensor:
        self.network.to(device).eval()
        batches = progress(images.split(50), f"FID features ({self.name})")
        return torch.cat(
            [self._of(batch.to(device).expand(-1, 3, -1, -1)).flatten(1).cpu().double() for batch in batches]
        )

    def _of(self, images: torch.Tensor) -> torch.Tensor:
        network = self.network
        if not isinstance(network, Pretrained) or network.network.pretrained_cfg.get("fixed_input_size"):
            return network(images)
        # Small images are enlarged only fourfold: more adds cost and no detail.
        side = min(network.side, max(64, 4 * max(images.shape[2:])))
        return network.output_at(images.contiguous(memory_format=torch.channels_last), side)


def load_features(
    features: str | nn.Module = "auto", weights: str | os.PathLike[str] | None = None, makers: Sequence[str] = ()
) -> Features:
    """`"inception"`, a timm name, a module, or `"auto"`: Inception if its weights can be had, else a timm ResNet.

    `makers` names the networks that the images were fitted to. Such a network would flatter them, so none is used.
    """
    made_by = set(map(_architecture, makers))
    if isinstance(features, str) and _architecture(features) in made_by:
        raise UsageError(f"{features} makes the release, so it cannot judge it. Choose other features for FID.")
    if isinstance(features, nn.Module):
        return Features(type(features).__name__.lower(), features)
    if weights is not None and not Path(weights).is_file():
        raise UsageError(f"The FID weights {weights} do not exist. Check the path.")
    with seeded(0):  # Building a network draws random numbers, which must not shift the user's.
        if features not in ("auto", "inception"):
            return _timm(features, weights)
        try:
            return _inception(weights)
        except WeightsUnavailableError as error:
            if features == "inception":
                raise
            if not (unused := [name for name in FALLBACKS if _architecture(name) not in made_by]):
                raise
            fallback = _timm(unused[0], None)
            notify(f"{error} FID uses {fallback.name} instead, so it cannot be compared with published values.")
            return fallback


def _architecture(name: str) -> str:
    return name.removeprefix("timm/").partition(".")[0]


class _Inception(nn.Module):
    def __init__(self, weights: Path) -> None:
        from torchmetrics.image.fid import NoTrainInceptionV3

        super().__init__()
        # torch-fidelity would unpickle the file, so it gets a copy that holds nothing but tensors.
        checked = io.BytesIO()
        torch.save(read_weights(weights), checked)
        checked.seek(0)
        # Published values come from TensorFlow's resizing, which does no antialiasing.
        self.network = NoTrainInceptionV3("inception-v3-compat", ["2048"], checked, antialias=False)  # type: ignore[arg-type]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network((images * 255).round().to(torch.uint8))


def _inception(weights: str | os.PathLike[str] | None) -> Features:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    path = Path(weights or Path(torch.hub.get_dir(), "checkpoints", URL_INCEPTION_V3.rpartition("/")[2]))
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _download(os.environ.get(MIRROR_VARIABLE, URL_INCEPTION_V3), path)
        except (OSError, ValueError, HTTPException) as error:
            raise WeightsUnavailableError(f"Inception's weights could not be downloaded ({error}).") from error
    try:
        return Features("inception", _Inception(path))
    except Exception as error:
        raise UsageError(f"{path} does not hold the weights of FID's Inception: {str(error)[:200]}") from error


def _download(url: str, path: Path) -> None:
    """torch.hub's download has no timeout, and a firewall that drops packets would hang it."""
    with urllib.request.urlopen(url, timeout=10) as response, replacing(path) as scratch, scratch.open("wb") as file:
        for block in progress(iter(lambda: response.read(2**20), b""), "Downloading Inception (MB)"):
            file.write(block)
        if file.tell() < int(response.headers.get("Content-Length", 0)):
            raise OSError("the download was cut short")


def _timm(name: str, weights: str | os.PathLike[str] | None) -> Features:
    import timm

    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        raise UsageError(f"There are no features called {name!r}. Use 'auto', 'inception' or the name of a timm model.")
    return Features(_architecture(name), Pretrained(load_timm(name, weights)))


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
