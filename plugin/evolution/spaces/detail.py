"""How much fine detail an image has. Networks hardly notice it, so images that are fitted to them get it wrong."""

import torch
from torch.nn import functional

SMALLEST_SIDE = 8
_SCALES, _REGIONS = 3, 3
_FLOOR = 1e-5
_COLOUR_DIFFERENCES = torch.tensor([[0.5, -0.5, 0.0], [0.25, 0.25, -0.5]])


def detail(images: torch.Tensor) -> torch.Tensor:
    """The logarithm of how much neighbouring pixels differ, at three scales: typically, and as a mean square."""
    planes, rows = images.mean(dim=1, keepdim=True), []
    if images.shape[1] == 3:
        planes = torch.cat([planes, torch.einsum("pc,nchw->nphw", _COLOUR_DIFFERENCES.to(images), images)], dim=1)
    for scale in range(_SCALES):
        planes = functional.avg_pool2d(planes, 2) if scale else planes
        down, across = planes.diff(dim=2), planes.diff(dim=3)
        for difference in (down, across, down.diff(dim=3)):
            energy = difference.square() + _FLOOR
            typical = functional.adaptive_avg_pool2d(energy.log() / 2, 1 if scale else _REGIONS)
            rows += [typical.flatten(1), energy.mean(dim=(2, 3)).log()]
    return torch.cat(rows, dim=1)
