"""How a file becomes a model's input, found by passing made-up pictures through the user's transform and collation.

Only code is asked, and no private image. What is found is checked on a further picture, so a pipeline that does more
than resize, crop and scale is noticed, and is not described wrongly.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import torch
from PIL import Image

from lightning_wgt.data.framing import FramingStep
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.own_data import OwnData
from lightning_wgt.data.patches import patch_of
from lightning_wgt.data.pixels import Stored, standardize
from lightning_wgt.data.records import Scale, image_and_label, places_in, values_of, with_fields
from lightning_wgt.data.transforms import steps_of, transform_of
from lightning_wgt.errors import UsageError
from lightning_wgt.randomness import seeded, state_of

_TOLERANCE = 0.012
"""Of the mean error on a smooth picture in [0, 1]. Rounding to 8 bits and another filter stay below it."""
_KEEPS_THE_FRAME = re.compile(r"Random(\w*Flip|Rotation|Affine|Erasing|Perspective)|ColorJitter|\w*Augment\w*")
Pipeline = Callable[[torch.Tensor], Any]
"""From a picture in [0, 1] to a record."""


class Preprocessing(NamedTuple):
    shape: Sequence[int]
    """Of the images in [0, 1] that the exported model takes."""
    framing: Sequence[FramingStep] = ()
    scale: Scale | None = Scale()
    """What the exported model applies first. None if it is unknown: the model then takes what the module does."""
    is_inferred: bool = False
    """Whether it follows from the range of the private records' values."""
    patch: Sequence[int] | None = None
    """The sides of the window that slides over such an image, if the model does not see the whole."""

    @classmethod
    def of(cls, images: ImageSet) -> "Preprocessing":
        """For images that this package has read."""
        return cls(images.image_shape, patch=patch_of(images))

    @property
    def input_shape(self) -> Sequence[int]:
        return self.shape if self.patch is None else (self.shape[0], *self.patch)


def preprocessing_of(own: OwnData, *, for_the_module: bool = True) -> Preprocessing:
    """Up to the batch that the user's module gets, or else up to a record whose values are put back into [0, 1]."""
    plain = own.black_record()

    def ending(record: Any) -> torch.Tensor:
        if for_the_module:
            return image_and_label(own.batch_of([record]))[0][0].float()
        return own.form.unit_image(record, (own.channels, *own.size))

    if len(own.size) == 3:  # Made-up pictures cannot show how a user reads, turns and resamples volumes.
        return Preprocessing(tuple(ending(plain).shape), (), None)
    transform = transform_of(own.evaluated.dataset)
    framing = [step for step in map(FramingStep.of, steps_of(transform)) if step is not None and step.is_valid]
    pipelines = list(_through(_without_augmentation(transform), own, plain))
    for pipeline, channels in pipelines:
        if found := _fitted(pipeline, channels, ending, framing, own.size):
            is_cropped = own.task.has_masks and any(step.kind == "crop" for step in framing)
            # The mask of a cropped image would not lie on the whole file.
            return Preprocessing(tuple(ending(plain).shape), (), None) if is_cropped else found
    is_inferred = not pipelines and own.is_scale_inferred
    is_followed = not pipelines and own.is_scale_exact and (transform is None or own.has_a_given_range)
    if is_followed and (found := _fitted(own.made_up, own.channels, ending, framing, own.size)):
        return found._replace(is_inferred=is_inferred)
    return Preprocessing(tuple(ending(plain).shape), (), None, is_inferred)


def _without_augmentation(transform: Any) -> Any:
    """Held-out records often share the training transform. Its steps that keep the frame mean nothing for `predict`."""
    steps = list(steps_of(transform))
    kept = [step for step in steps if not _KEEPS_THE_FRAME.fullmatch(type(step).__name__)]
    return transform if len(kept) == len(steps) else lambda image: reduce(lambda own, step: step(own), kept, image)


def _through(transform: Any, own: OwnData, plain: Any) -> Iterator[tuple[Pipeline, int]]:
    """The ways of calling the transform that draw nothing, and give records in the range of the real ones."""
    for channels, make in ((3, _picture), (1, _picture), (3, torch.clone), (1, torch.clone)) if transform else ():

        def pipeline(picture: torch.Tensor, make: Any = make) -> Any:
            return with_fields(plain, {places_in(plain)[0]: transform(make(picture))})

        with suppress(Exception), seeded(0):  # A transform that is given the wrong type fails in many ways.
            before, image = state_of(), image_and_label(pipeline(_smooth_picture(channels, *own.size)))[0]
            if state_of() == before and len(values_of(image)) == own.channels and _fits(pipeline, channels, own):
                yield pipeline, channels


def _fits(pipeline: Pipeline, channels: int, own: OwnData) -> bool:
    """A transform that fails on a flat picture, or gives black and white alike, scales each image by itself."""
    try:
        scale = _scale_of(lambda picture: values_of(image_and_label(pipeline(picture))[0]), (channels, *own.size))
    except UsageError:
        return True
    return scale.black == scale.white or own.extremes.lie_within(scale)


def _scale_of(function: Callable[[torch.Tensor], torch.Tensor], shape: tuple[int, ...]) -> Scale:
    ends = (function(torch.full(shape, value)) for value in (0.0, 1.0))
    return Scale(*(tuple(end.flatten(1).median(dim=1).values.tolist()) for end in ends))


def _picture(image: torch.Tensor) -> Image.Image:
    return Image.fromarray((image * 255).round().byte().movedim(0, -1).squeeze(-1).numpy())


def _fitted(
    pipeline: Pipeline,
    channels: int,
    ending: Callable[[Any], torch.Tensor],
    framing: list[FramingStep],
    sides: tuple[int, ...],
) -> Preprocessing | None:
    with suppress(Exception), seeded(0):
        scale = _scale_of(lambda picture: ending(pipeline(picture)), (channels, *sides))
        plain, picture = (_smooth_picture(channels, *own) for own in (sides, (sides[0] * 3 // 2, sides[1] * 2)))
        if ending(pipeline(picture)).shape != ending(pipeline(plain)).shape:  # It does not resize.
            picture = plain
        theirs = scale.undone(ending(pipeline(picture)))
        for read in (channels, 1):  # A pipeline may make a picture grey, and repeat that for three channels.
            options = ReadOptions(theirs.shape[1:], read, framing=tuple(framing))
            ours = torch.from_numpy(standardize(Stored(picture.numpy()), options))
            if len(ours) <= len(theirs) and (ours - theirs).abs().mean() < _TOLERANCE:
                return Preprocessing(tuple(ours.shape), framing, scale)
    return None


def _smooth_picture(channels: int, height: int, width: int) -> torch.Tensor:
    """It does not reach black or white, so that a pipeline which stretches each image's values changes it."""
    down, across = torch.linspace(0, 1, height)[:, None], torch.linspace(0, 1, width)
    planes = [0.45 + 0.2 * (5 * across + n).sin() + 0.15 * (4 * down - 2 * n).cos() for n in range(channels)]
    return torch.stack(planes)
