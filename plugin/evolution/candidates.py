"""The public side of a run: a generator and an embedder, checked before any budget is spent."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.generators.base import conform
from lightning_wgt.evolution.spaces import tones
from lightning_wgt.evolution.spaces.bands import SMALLEST_SIDE, Bands
from lightning_wgt.evolution.spaces.basis import Basis
from lightning_wgt.evolution.spaces.embedders import Embedder, build_embedder

_VALUES_AT_A_TIME = 2**20
_OVERSHOOT = 0.1
# A view's name may come from a peer. These bounds lie a little above the largest views that a run plans.
_MOST_COEFFICIENTS, _MOST_CELLS = 1024, 8


class CandidateSource:
    """`generator` needs only `random` and `vary`. It need not be a `Generator`."""

    def __init__(
        self,
        generator: Any,
        embedder: str | Embedder,
        classes: Sequence[str],
        shape: tuple[int, int, int],
        device: torch.device,
    ) -> None:
        has_methods = all(callable(getattr(generator, method, None)) for method in ("random", "vary"))
        if not has_methods or isinstance(generator, type):
            raise UsageError(
                f"generator must be an object with random(label, n) and vary(samples, scale), not {generator!r}."
            )
        self.generator, self.classes, self.shape = generator, classes, shape
        self.is_slow = bool(getattr(generator, "is_slow", False))
        self.chunk = max(16, _VALUES_AT_A_TIME // (shape[0] * shape[1] * shape[2]))
        if hasattr(generator, "prepare"):
            generator.prepare(list(classes), shape, device)
        self._embedder = build_embedder(embedder, shape, device)

    def smoke_test(self, *, guided: bool) -> None:
        """Make every kind of call that the run will make, so that a faulty generator fails before ε is spent."""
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

    def random(self, label: int, n: int) -> torch.Tensor:
        return torch.as_tensor(self.generator.random(label, n)).cpu()

    def vary(self, samples: torch.Tensor, scale: float, label: int) -> torch.Tensor:
        if hasattr(self.generator, "label"):
            self.generator.label = label
        parts = [torch.as_tensor(self.generator.vary(part.clone(), scale)).cpu() for part in samples.split(self.chunk)]
        return torch.cat(parts).to(samples.dtype)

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
            return self._embedder if name == "embedder" else tones.histograms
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
