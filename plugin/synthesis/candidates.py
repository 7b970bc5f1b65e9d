"""The public side of a run: a generator, an embedder and any networks, checked before any budget is spent."""

import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from lightning_wgt.data.images import ImageSet, stored_pixels
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.statements import with_checksum
from lightning_wgt.synthesis.generators import Diffusion, Pool
from lightning_wgt.synthesis.generators.base import conform
from lightning_wgt.synthesis.pretrained.descent import Batch, descend
from lightning_wgt.synthesis.pretrained.targets import DETAIL, FIRST_NETWORK, LAYOUT, LAYOUT_COEFFICIENTS, Target
from lightning_wgt.synthesis.queries import PATCHES
from lightning_wgt.synthesis.spaces import pixel_statistics
from lightning_wgt.synthesis.spaces.bands import SMALLEST_SIDE, Bands
from lightning_wgt.synthesis.spaces.basis import Basis
from lightning_wgt.synthesis.spaces.embedders import Embedder, build_embedder
from lightning_wgt.synthesis.spaces.networks import PublicNetwork

_VALUES_AT_A_TIME = 2**20
_OVERSHOOT = 0.1
_DENOISING = 0.05
_PIXELS_MOVED_AT_A_TIME, _MOST_MOVED_AT_A_TIME = 8 * 224**2, 32
# A view's name may come from a peer. These bounds lie a little above the largest views that a run plans.
_MOST_COEFFICIENTS, _MOST_CELLS = 1024, 8


class CandidateSource:
    """`generator` needs only `random` and `vary`. It need not be a `Generator`."""

    ranks = 1
    """How many batches `descend` moves at once."""

    def __init__(
        self,
        generator: Any,
        embedder: str | Embedder,
        classes: Sequence[str],
        shape: tuple[int, int, int],
        device: torch.device,
        pretrained: Sequence[str] = (),
    ) -> None:
        has_methods = all(callable(getattr(generator, method, None)) for method in ("random", "vary"))
        if not has_methods or isinstance(generator, type):
            raise UsageError(
                f"generator must be an object with random(label, n) and vary(samples, scale), not {generator!r}."
            )
        self.generator, self.classes, self.shape = generator, classes, shape
        self.is_slow = bool(getattr(generator, "is_slow", False))
        self.chunk = max(16, _VALUES_AT_A_TIME // (shape[0] * shape[1] * shape[2]))
        if pretrained and (shape[0] not in (1, 3) or min(shape[1:]) < pixel_statistics.SMALLEST_SIDE):
            raise UsageError(
                f"pretrained= needs grey or colour images of at least {pixel_statistics.SMALLEST_SIDE} pixels a side, "
                f"and these have the shape {tuple(shape)}. Set size= and channels=, or leave it out."
            )
        self.networks = {
            f"network {number}": PublicNetwork(chosen, shape, device) for number, chosen in enumerate(pretrained, 1)
        }
        if hasattr(generator, "prepare"):
            generator.prepare(list(classes), shape, device)
        self.device = device
        self._embedder = self._joined_features if pretrained else build_embedder(embedder, shape, device)

    @property
    def moved_at_a_time(self) -> int:
        """The images in one batch of `descend`, which then takes about the same memory at any size."""
        side = max(network.side for network in self.networks.values())
        return min(_PIXELS_MOVED_AT_A_TIME // side**2, _MOST_MOVED_AT_A_TIME)

    @property
    def public_models(self) -> list[str]:
        """The pretrained weights that the run rests on, as a statement names them."""
        named = [with_checksum(network.name, network.checksum) for network in self.networks.values()]
        return [*named, *filter(None, [getattr(self.generator, "public_weights", None)])]

    @cached_property
    def pool(self) -> ImageSet | None:
        """The pictures of a `Pool`, or those that a diffusion model has drawn for all classes."""
        if not self.has_pool:
            return self.generator.images if isinstance(self.generator, Pool) else None
        pixels: Any = np.concatenate([stored_pixels(pool.images) for pool in dict.fromkeys(self.generator.pools)])
        return ImageSet(pixels, np.zeros(len(pixels)), ["public"])

    @property
    def public_pools(self) -> list[str]:
        """As a statement names them."""
        return [self.generator.public_name] if isinstance(self.generator, Pool) else []

    def smoke_test(self, *, guided: bool) -> None:
        """Make every kind of call that the run will make, so that a faulty generator fails before ε is spent."""
        self._try_the_networks(moving=guided)
        if guided and not getattr(self.generator, "varies_images", True):
            raise UsageError("Guided votes need a generator that can vary any image. Use votes='counts' with this one.")
        try:
            last = len(self.classes) - 1
            samples = self.random(last, 2)
            _require_unit_range(self._as_rendered(samples))
            samples = self.render(samples) if guided else samples
            for scale in (0.01, 1.0):
                if len(self.embed(self.render(self.vary(samples, scale, last)))) != 2:
                    raise UsageError("The generator must give one variation for each sample.")
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"The generator failed in a trial before any budget was spent: {error!r}.") from error

    def _try_the_networks(self, *, moving: bool) -> None:
        """With `moving`, also one gradient step on a whole batch, so that too little memory shows early."""
        if not self.networks:
            return
        try:
            images = torch.rand(2, *self.shape)
            if not all((rows := network(images)).isfinite().all() and rows.any() for network in self.networks.values()):
                raise ValueError("the features are zero or not finite")
            if moving:
                views = self.quick_views(images)
                targets = {name: Target(rows[:1], 1.0, 1.0, rows[:0]) for name, rows in views.items()}
                whole = torch.rand(1, self.moved_at_a_time, *self.shape, device=self.device)
                descend(Batch(whole, [0], targets, 1), self._views())
        except Exception as error:
            names = " or ".join(network.name for network in self.networks.values())
            raise UsageError(
                f"{names} failed on images of shape {tuple(self.shape)}, in a trial before any budget was spent: "
                f"{error!r}. Choose another model, or a smaller one if memory ran out."
            ) from error

    def random(self, label: int, n: int) -> torch.Tensor:
        return torch.as_tensor(self.generator.random(label, n)).cpu()

    def vary(self, samples: torch.Tensor, scale: float, label: int) -> torch.Tensor:
        if hasattr(self.generator, "label"):
            self.generator.label = label
        parts = [torch.as_tensor(self.generator.vary(part.clone(), scale)).cpu() for part in samples.split(self.chunk)]
        return torch.cat(parts).to(samples.dtype)

    def vary_cheaply(self, samples: torch.Tensor, scale: float, label: int) -> torch.Tensor:
        """A slow generator that has a pool offers similar images of that, so that early rounds cost it nothing."""
        if not self.has_pool:
            return self.vary(samples, scale, label)
        return self.generator.pools[label].vary(samples, scale)

    @property
    def has_pool(self) -> bool:
        return isinstance(self.generator, Diffusion) and bool(self.generator.pools)

    def descend(self, batches: list[Batch]) -> list[torch.Tensor]:
        """Each batch's images, moved towards its targets."""
        moved = []
        for batch in batches:
            denoise = partial(self._denoised, batch.labels) if getattr(self.generator, "denoises", False) else None
            moved.append(descend(batch._replace(images=batch.images.to(self.device)), self._views(), denoise).cpu())
        return moved

    @torch.no_grad()
    def _denoised(self, labels: list[int], images: torch.Tensor) -> torch.Tensor:
        by_class = zip(labels, images.cpu(), strict=True)
        # A subclass may share `vary` between the ranks, but each of them is busy with a batch of its own here.
        return torch.stack([self.render(CandidateSource.vary(self, own, _DENOISING, label)) for label, own in by_class])

    @torch.no_grad()
    def quick_views(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Public images in each view that `descend` can move them in."""
        return {name: view(images) for name, view in self._views().items()}

    @torch.no_grad()
    def features(self, images: torch.Tensor) -> torch.Tensor:
        """Public images in the view of the first network."""
        return self.networks[FIRST_NETWORK](images)

    def _views(self) -> dict[str, Embedder]:
        plain: dict[str, Embedder] = {
            LAYOUT: Basis(self.shape, LAYOUT_COEFFICIENTS).low,
            DETAIL: pixel_statistics.detail,
        }
        return plain | {name: network.quickly for name, network in self.networks.items()}

    def _joined_features(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([network(images) for network in self.networks.values()], dim=1)

    def render(self, samples: torch.Tensor) -> torch.Tensor:
        return conform(self._as_rendered(samples), self.shape)

    def _as_rendered(self, samples: torch.Tensor) -> torch.Tensor:
        render = getattr(self.generator, "render", lambda images: images)
        images = torch.cat([torch.as_tensor(render(part)).float().cpu() for part in samples.split(self.chunk)])
        if images.ndim != 4 or not images.isfinite().all():
            raise UsageError(
                f"The generator must give finite images as (n, channels, height, width), not {tuple(images.shape)}."
            )
        return images

    def embed(self, images: torch.Tensor) -> torch.Tensor:
        return self._embedder(images)

    def view_named(self, name: str) -> Embedder:
        """The embedding that a query names. `Voters` applies it to the private images, always in its own process."""
        if name in ("embedder", "tones"):
            return self._embedder if name == "embedder" else pixel_statistics.histograms
        if name == PATCHES and self.networks:
            return self.networks[FIRST_NETWORK].patches
        if name in self.networks or (name == DETAIL and self.networks):
            return self.networks.get(name, pixel_statistics.detail)
        kind, _, digits = name.partition(" ")
        size = int(digits) if re.fullmatch("[1-9][0-9]{0,3}", digits) else 0
        if kind == "basis" and 0 < size <= _MOST_COEFFICIENTS:
            return Basis(self.shape, size)
        if kind == "bands" and 0 < size <= _MOST_CELLS and min(self.shape[1:]) >= SMALLEST_SIDE:
            return Bands(self.shape, size)
        raise UsageError(f"A query was refused: these images have no view called {name[:40]!r}.")


def _require_unit_range(images: torch.Tensor) -> None:
    if (images - images.clamp(0, 1)).abs().mean() > _OVERSHOOT:
        raise UsageError(
            f"The generator must give pixels in [0, 1], but they run from {float(images.min()):.3g} to "
            f"{float(images.max()):.3g}. Rescale them."
        )
