"""The variation of this kind of evolution: gradient steps on public images, towards noisy targets."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from lightning_wgt.console import progress
from lightning_wgt.synthesis.pretrained.targets import LAYOUT, Target
from lightning_wgt.synthesis.spaces.embedders import Embedder

_RATE, _MOMENTUM, _LONGEST_STEP = 0.028, 0.7, 3.0
_COARSEST_SIDE = 7
_JITTER, _BRIGHTNESS_JITTER = 0.03, 0.06
_OUT_OF_RANGE_WEIGHT, _TOTAL_VARIATION_WEIGHT = 10.0, 2.0
_DENOISED_AFTER = 0.7


class Batch(NamedTuple):
    """Images that are moved together. It holds plain data, so another rank can be asked to move it."""

    images: torch.Tensor
    """(classes, images of each, channels, height, width)"""
    labels: list[int]
    targets: Mapping[str, Target]
    """With a mean for each of `labels`."""
    steps: int


@contextmanager
def _with_any_kernels() -> Iterator[None]:
    """On a GPU, resizing and pooling have no deterministic gradient, which `Trainer(deterministic=True)` refuses."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


@_with_any_kernels()
@torch.enable_grad()
def descend(
    batch: Batch, views: Mapping[str, Embedder], denoise: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> torch.Tensor:
    """Move the images until each class's mean in each view is its target. Single images stay free to differ.

    A change is a sum of pictures of halving sizes, and the networks see the images jittered. Without the two, the
    steps would find faint patterns that fool these networks and teach no other.
    """
    start = batch.images.flatten(0, 1)
    levels = _levels(start)
    velocities = [torch.zeros_like(level) for level in levels]

    def current() -> torch.Tensor:
        return start + sum(_resized(level, start.shape[2:]) for level in levels)

    for step in progress(range(batch.steps), "Steps of this batch"):
        if denoise is not None and step == int(_DENOISED_AFTER * batch.steps):
            before = current().detach()
            start = start + denoise(before.clamp(0, 1).view_as(batch.images)).flatten(0, 1).to(start) - before
        gradients = torch.autograd.grad(_loss(current(), batch, views), levels)
        rate = _RATE * (1 + math.cos(math.pi * step / batch.steps)) / 2
        for level, velocity, gradient in zip(levels, velocities, gradients, strict=True):
            # One scale for a whole picture, and not one for each pixel as in Adam, leaves flat regions flat.
            scale = gradient.square().mean(dim=(1, 2, 3), keepdim=True).sqrt().clamp_min(1e-20)
            velocity.lerp_((gradient / scale).nan_to_num(0, 0, 0), 1 - _MOMENTUM)
            level.data -= rate * _gain(max(level.shape[2:])) * velocity.clamp(-_LONGEST_STEP, _LONGEST_STEP)
    return current().detach().clamp(0, 1).view_as(batch.images)


def _loss(unbounded: torch.Tensor, batch: Batch, views: Mapping[str, Embedder]) -> torch.Tensor:
    excess = unbounded - unbounded.clamp(0, 1)
    images = unbounded - excess.detach()
    shifted, loss = _jittered(images), _OUT_OF_RANGE_WEIGHT * excess.square().mean()
    loss = loss + _TOTAL_VARIATION_WEIGHT * sum(images.diff(dim=axis).abs().mean() for axis in (2, 3))
    for name, target in batch.targets.items():
        rows = views[name](images if name == LAYOUT else shifted).unflatten(0, batch.images.shape[:2])
        errors = (rows - target.means.to(rows)[:, None]) / target.radius
        # What all classes get wrong alike counts twice, because it sets synthetic images apart from real ones.
        of_means = errors.mean(dim=1).square().sum(dim=1).mean() + errors.mean(dim=(0, 1)).square().sum()
        # Along the head's axes every single image is pulled, so that each is a clear example of its class.
        along_axes = (errors @ target.axes.to(rows).T).square().sum(dim=2).mean()
        loss = loss + target.weight * ((of_means + 0.01).sqrt() + (along_axes + 0.003).sqrt())
    return loss


def _jittered(images: torch.Tensor) -> torch.Tensor:
    """Each image slightly shifted, stretched and brightened or darkened. None is mirrored, since sides may matter."""
    matrices = []
    for side in images.shape[2:]:
        stretch, shift = _JITTER * torch.randn(2, len(images), 1, 1)
        places = (torch.linspace(-1, 1, side) * stretch.exp() + shift).clamp(-1, 1)
        matrices.append(_cubic((places + 1) / 2 * (side - 1), side).to(images))
    brightness = (_BRIGHTNESS_JITTER * torch.randn(len(images), 1, 1, 1)).exp().to(images)
    return brightness * (matrices[0] @ images @ matrices[1].mT)


def _levels(images: torch.Tensor) -> list[torch.Tensor]:
    sizes = [list(images.shape[2:])]
    while max(sizes[-1]) > _COARSEST_SIDE:
        sizes.append([math.ceil(side / 2) for side in sizes[-1]])
    return [images.new_zeros(*images.shape[:2], *size, requires_grad=True) for size in sizes]


def _gain(side: int) -> float:
    """Shapes of middling size change fastest. Coarse steps would upset the layout, and fine ones add grain."""
    return min(1.0, side / 28, (56 / side) ** 1.7)


def _resized(level: torch.Tensor, sides: torch.Size) -> torch.Tensor:
    if level.shape[2:] == sides:
        return level
    down, across = (
        _cubic(torch.linspace(0, own - 1, side), own).to(level)
        for own, side in zip(level.shape[2:], sides, strict=True)
    )
    return down @ level @ across.T


def _cubic(places: torch.Tensor, pixels: int) -> torch.Tensor:
    """Bicubic interpolation as a matrix, whose gradient is many times faster on a CPU than that of `grid_sample`."""
    gap = (places[..., None] - torch.arange(pixels)).abs().clamp_max(2)
    weights = torch.where(gap < 1, (1.25 * gap - 2.25) * gap**2 + 1, ((3.75 - 0.75 * gap) * gap - 6) * gap + 3)
    return weights / weights.sum(dim=-1, keepdim=True)
