"""Cheap variations, which make many images of a few. None is mirrored, since sides may matter."""

import torch
from torch.nn import functional

from lightning_wgt.synthesis.generators.plain import smooth_fields
from lightning_wgt.synthesis.pretrained.teacher import Teacher
from lightning_wgt.synthesis.spaces.basis import Basis

_TURN, _ZOOM, _STRETCH, _SHIFT, _BEND, _TONE = 0.14, 0.1, 0.05, 0.07, 0.035, 0.12
_STRENGTH, _KNOTS, _TRIES = 0.65, 5, 6


def warped(images: torch.Tensor, strength: float) -> torch.Tensor:
    return with_maps(images, images[:, :0], strength)[0]


def with_maps(images: torch.Tensor, maps: torch.Tensor, strength: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Each image turned, zoomed, shifted and bent, and with other tones, as another scan of its patient might be.

    Its `maps`, which may be coarser or have no channel, are moved with it.
    """
    count, _, height, width = images.shape
    own = _STRENGTH * strength * (0.3 + torch.rand(count))
    turn, zoom, stretch, right, down, gamma, gain = own * torch.randn(7, count)
    cos, sin, zoom, stretch = (
        (_TURN * turn).cos(),
        (_TURN * turn).sin(),
        (_ZOOM * zoom).exp(),
        (_STRETCH * stretch).exp(),
    )
    rows = [zoom * stretch * cos, -zoom * sin, _SHIFT * right, zoom * sin, zoom / stretch * cos, _SHIFT * down]
    grid = functional.affine_grid(torch.stack(rows, dim=1).view(-1, 2, 3), list(images.shape), align_corners=False)
    bend = smooth_fields(own.view(-1, 1, 1, 1) * torch.randn(count, 2, _KNOTS, _KNOTS), [height, width])
    grid = grid + _BEND * bend.permute(0, 2, 3, 1)
    moved = functional.grid_sample(images, grid, mode="bicubic", padding_mode="border", align_corners=False)
    maps = functional.grid_sample(maps, grid, padding_mode="border", align_corners=False) if maps.numel() else maps
    return toned(moved, (_TONE * gamma).exp().view(-1, 1, 1, 1), (_TONE * gain).exp().view(-1, 1, 1, 1)), maps


def toned(images: torch.Tensor, gamma: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return (images.clamp(0, 1) ** gamma * gain).clamp(0, 1)


def most_typical(
    images: torch.Tensor, has: torch.Tensor, strength: float, basis: Basis, teacher: Teacher | None
) -> torch.Tensor:
    """Of a few warps of each image, the one whose layout best fits the classes that its row of `has` marks.

    A network from scratch learns mostly from layouts. This choice tells it what the private layouts say of a class.
    """
    if teacher is None:
        return warped(images, strength)
    tries = torch.stack([warped(images, strength) for _ in range(_TRIES)])
    fits = torch.stack([(teacher.logits(basis.low(own)).log_softmax(dim=1) * has).sum(dim=1) for own in tries])
    return tries[fits.argmax(dim=0), torch.arange(len(images))]
