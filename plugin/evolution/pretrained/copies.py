"""The images of a release: many varied copies of the few that were moved."""

from collections.abc import Sequence

import torch

from lightning_wgt.evolution.pretrained.descent import jittered
from lightning_wgt.evolution.pretrained.targets import LAYOUT_COEFFICIENTS
from lightning_wgt.evolution.spaces.basis import Basis

_CONTRAST, _LAYOUT_EXPONENT, _BRIGHTNESS = (1.15, 1.45), (1.25, 2.5), (0.85, 1.15)
_DARKEST = 0.05


def varied_copies(populations: Sequence[torch.Tensor], label: int, indices: torch.Tensor) -> torch.Tensor:
    """One copy of each of the images `indices` of class `label`. `populations` holds the moved images of each class.

    The penalty on roughness leaves edges weaker than real ones, so copies get more contrast. The gradient steps
    exaggerate how the classes' textures differ, and a learner would then ignore their layouts, so copies exaggerate
    those too. That is done by a factor, which leaves a black background black.
    """
    images, basis = jittered(populations[label][indices]), Basis(populations[label].shape[1:], LAYOUT_COEFFICIENTS)
    layouts = basis.images(basis.low(torch.stack([own.mean(dim=0) for own in populations]))).clamp_min(0) + _DARKEST
    contrast, exponent, brightness = (
        torch.empty(len(images), 1, 1, 1).uniform_(*bounds) for bounds in (_CONTRAST, _LAYOUT_EXPONENT, _BRIGHTNESS)
    )
    grey = images.mean(dim=(1, 2, 3), keepdim=True)
    images = (grey + contrast * (images - grey)).clamp(0, 1)
    return (images * (layouts[label] / layouts.mean(dim=0)) ** exponent * brightness).clamp(0, 1)
