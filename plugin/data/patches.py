"""Training on patches of an image or a volume that is too large for memory, and predicting with a sliding window."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_wgt.data.images import ImageSet
from lightning_wgt.tasks.segmentation import at_sides

MOST_VOXELS = 2**20
_VOXELS_IN_A_PATCH = 2**18
_ON_A_STRUCTURE = 0.5


def patch_for(sides: Sequence[int]) -> tuple[int, ...] | None:
    """None if a model can see the whole."""
    if math.prod(sides) <= MOST_VOXELS:
        return None
    side = round(_VOXELS_IN_A_PATCH ** (1 / len(sides)))
    return tuple(min(own, side) for own in sides)


def patch_of(images: ImageSet) -> tuple[int, ...] | None:
    return patch_for(images.image_shape[1:]) if images.task.has_masks else None


def random_patch(image: torch.Tensor, mask: torch.Tensor, patch: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """One for each draw of a record, so its patches count as that one record. Half of them show a structure."""
    places: Any = mask.flatten().nonzero()[:, 0] if torch.rand(()) < _ON_A_STRUCTURE else []
    place = places[torch.randint(len(places), ())] if len(places) else torch.randint(mask.numel(), ())
    window = _window([int(own) for own in torch.unravel_index(place, mask.shape)], patch, mask.shape)
    return image[(slice(None), *window)].clone(), mask[window].clone()


def central_patch(values: torch.Tensor, patch: Sequence[int]) -> torch.Tensor:
    """Along the last axes. What is smaller than the patch is filled up with zeros."""
    values = _padded(values, patch)
    sides = values.shape[-len(patch) :]
    window: Any = (..., *_window([side // 2 for side in sides], patch, sides))
    return values[window].clone()


def _padded(values: torch.Tensor, patch: Sequence[int]) -> torch.Tensor:
    missing = [max(own - side, 0) for own, side in zip(patch, values.shape[-len(patch) :], strict=True)]
    return (
        torch.nn.functional.pad(values, [amount for own in missing[::-1] for amount in (0, own)])
        if any(missing)
        else values
    )


def _window(centre: Sequence[int], patch: Sequence[int], sides: Sequence[int]) -> Any:
    starts = (
        max(min(middle - own // 2, side - own), 0) for middle, own, side in zip(centre, patch, sides, strict=True)
    )
    return tuple(slice(start, start + own) for start, own in zip(starts, patch, strict=True))


def by_windows(
    network: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor, patch: Sequence[int] | None
) -> torch.Tensor:
    """The logits of a batch, from windows that overlap by half. Each counts least at its rim, where it sees least."""
    sides = images.shape[2:]
    if patch is None or tuple(sides) == tuple(patch):
        return network(images)
    images = _padded(images, patch)
    ramps = (torch.linspace(0, math.pi, own + 2)[1:-1].sin() for own in patch)
    weight = torch.stack(torch.meshgrid(*ramps, indexing="ij")).prod(dim=0)
    centres = [
        [*range(own // 2, side - own // 2, max(own // 2, 1)), side]
        for own, side in zip(patch, images.shape[2:], strict=True)
    ]
    total, weights = None, torch.zeros(images.shape[2:])
    for centre in itertools.product(*centres):
        window: Any = (..., *_window(centre, patch, images.shape[2:]))
        logits = at_sides(network(images[window]).float().cpu(), patch)
        total = torch.zeros(*logits.shape[:2], *images.shape[2:]) if total is None else total
        total[window] += logits * weight
        weights[window] += weight
    assert total is not None
    window = (..., *map(slice, sides))
    return total.div_(weights)[window]
