"""The form of a user's records and batches: where the image and the label are, and how they are stored."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from lightning_wgt.data.pixels import channels_first
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks import SEGMENTATION

_IMAGE_KEYS, _LABEL_KEYS = ("image", "img", "pixel_values", "x"), ("label", "labels", "target", "y", "mask", "seg")


def places_in(record: Any) -> tuple[Any, Any]:
    """The key or the position of the image, and that of the label. A batch has them where its records do."""
    if isinstance(record, tuple | list) and len(record) >= 2:
        return 0, 1
    if isinstance(record, Mapping):
        pictures = [key for key, own in record.items() if isinstance(own, Image.Image) or _axes(own) >= 3]
        numbers = [key for key, own in record.items() if 0 <= _axes(own) < 3]
        images = [key for key in _IMAGE_KEYS if key in record][:1] or pictures
        labels = [key for key in _LABEL_KEYS if key in record][:1] or numbers
        if len(images) == len(labels) == 1:
            return images[0], labels[0]
    raise UsageError("Each record of the Dataset must be (image, label), or a dict with the keys image and label.")


def _axes(value: Any) -> int:
    return 0 if isinstance(value, int | float) else getattr(value, "ndim", -1)


def image_and_label(record: Any) -> tuple[Any, Any]:
    image, label = places_in(record)
    return record[image], record[label]


def first_of(record: Any) -> Any:
    """A MONAI data set that cuts several patches from a volume gives them as a list of records."""
    return record[0] if isinstance(record, list) and record and isinstance(record[0], Mapping) else record


def is_a_mask(label: Any, image: Any) -> bool:
    sides = values_of(image).shape[1:] if _axes(label) > 1 or isinstance(label, Image.Image) else None
    return sides is not None and np.shape(label)[-len(sides) :] == sides


def mask_of(label: Any, axes: int) -> torch.Tensor:
    """Of one record, whose image has so many `axes` with its channels."""
    values = (
        label.detach().cpu().as_subclass(torch.Tensor) if torch.is_tensor(label) else torch.tensor(np.asarray(label))
    )
    return SEGMENTATION.as_targets(values[None], axes)[0]


def with_fields(record: Any, fields: Mapping[Any, Any]) -> Any:
    """A copy in which these keys or positions have other values."""
    if isinstance(record, tuple | list):
        values = [fields.get(position, value) for position, value in enumerate(record)]
        return type(record)(*values) if hasattr(record, "_fields") else type(record)(values)
    twin = copy.copy(record) if isinstance(record, MutableMapping) else dict(record)
    twin.update(fields)
    return twin


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of each field, at any depth."""
    if isinstance(value, Mapping | tuple | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return with_fields(value, {key: mapped(function, own) for key, own in items})
    return function(value)


def blank(record: Any, number: int = 1) -> Any:
    """A record or a batch of the same form that holds nothing of this one. Every number in it is `number`."""

    def of_a_field(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.full(value.shape, number, dtype=value.dtype, device=value.device)
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str):
            return np.full(value.shape, number, value.dtype)[() if isinstance(value, np.generic) else ...]
        if isinstance(value, Image.Image):
            return Image.new(value.mode, (1, 1))
        return type(value)(number) if type(value) in (bool, int, float) else "" if isinstance(value, str) else None

    return mapped(of_a_field, record)


def shared_form(first: Any, second: Any) -> Any:
    """What two `blank` records have in common. A key or a length that only one has would tell of that record."""
    kept = {place: first[place] for place in places_in(first)}
    if not isinstance(first, Mapping) and len(first) != len(second):
        return type(first)(kept.values())
    return with_fields(_in_common(first, second), kept)


def _in_common(first: Any, second: Any) -> Any:
    if type(first) is not type(second):
        return None
    if isinstance(first, Mapping):
        both = {key: _in_common(own, second[key]) for key, own in first.items() if key in second}
        return with_fields(first, both) if len(both) == len(first) else both
    if isinstance(first, tuple | list):
        is_alike = len(first) == len(second)
        return with_fields(first, dict(enumerate(map(_in_common, first, second)))) if is_alike else type(first)()
    if _axes(first) > 0 or _axes(second) > 0:
        if first.ndim != second.ndim:
            return first.reshape(-1)[:0]
        return first[tuple(slice(None if a == b else 0) for a, b in zip(first.shape, second.shape, strict=True))]
    return first


def values_of(image: Any) -> torch.Tensor:
    """A record's image with its channels first, and its values unchanged."""
    if isinstance(image, Image.Image):
        image = image if image.mode[0] in "LIF" and image.mode != "LA" else image.convert("RGB")
    is_tensor = isinstance(image, torch.Tensor)
    stored = image.detach().cpu().float().as_subclass(torch.Tensor).numpy() if is_tensor else np.asarray(image)
    first = stored if stored.ndim == 4 else channels_first(stored, prefer_last=not is_tensor)
    values = torch.from_numpy(first.astype(np.float32))
    if (len(values) not in (1, 3) and values.ndim == 3) or not values.isfinite().all():
        raise UsageError(f"it has the shape {stored.shape} or a NaN. An image is grey or colour, with finite values")
    return values


@dataclass(frozen=True)
class Scale:
    """The values that stand for black and for white: one for each channel, or one for all."""

    black: tuple[float, ...] = (0.0,)
    white: tuple[float, ...] = (1.0,)

    def applied(self, images: torch.Tensor, sides: int | None = None) -> torch.Tensor:
        """To an image in [0, 1], or to a batch of images with so many `sides`."""
        black, white = self._ends(images, sides)
        return black + images * (white - black)

    def undone(self, images: torch.Tensor) -> torch.Tensor:
        black, white = self._ends(images)
        return ((images - black) / (white - black)).clamp(0, 1)

    def _ends(self, like: torch.Tensor, sides: int | None = None) -> torch.Tensor:
        return like.new_tensor([self.black, self.white]).view(2, -1, *[1] * (sides or like.ndim - 1))


@dataclass(frozen=True)
class RecordForm:
    """Makes records like those of a user's data set. It holds no value of a real one, so they give nothing away."""

    example: Any
    """A `blank` record."""
    scale: Scale
    shape: tuple[int, ...] | None = None
    """Of every image, channels first, if the module may rely on one."""

    def record(self, image: torch.Tensor, label: Any) -> Any:
        """`image` is in [0, 1]. Fields other than the image and the label hold 1, or an empty text."""
        fields = self._image(image), self._label(label)
        return with_fields(self.example, dict(zip(places_in(self.example), fields, strict=True)))

    def unit_image(self, record: Any, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """A record's image in [0, 1], with its channels first."""
        return _in_the_shape(self.scale.undone(values_of(image_and_label(record)[0])), shape)

    def _image(self, image: torch.Tensor) -> Any:
        like, image = image_and_label(self.example)[0], _in_the_shape(image, self.shape)
        values = self.scale.applied(image)
        if isinstance(like, Image.Image):
            kind = np.asarray(like).dtype if like.mode[0] in "IF" else np.dtype(np.uint8)
            return Image.fromarray(_as_type(values.movedim(0, -1).squeeze(-1), kind))
        if like.ndim == 2:
            values = values[0]
        elif like.ndim == 3 and like.shape[-1] <= 4 and (isinstance(like, np.ndarray) or like.shape[0] > 4):
            values = values.movedim(0, -1)
        if isinstance(like, np.ndarray):
            return _as_type(values, like.dtype)
        return (values if like.is_floating_point() else values.round()).to(like.dtype)

    def _label(self, label: Any) -> Any:
        like, label = (
            image_and_label(self.example)[1],
            torch.as_tensor(np.asarray(label) if isinstance(label, Image.Image) else label),
        )
        if isinstance(like, Image.Image):
            return Image.fromarray(label.byte().numpy())
        if label.numel() != np.size(like if not torch.is_tensor(like) else like.cpu().numpy()):
            return label  # It has a probability for each class.
        if isinstance(like, torch.Tensor):
            return label.reshape(like.shape).to(like.dtype)
        if isinstance(like, np.ndarray | np.number):
            return label.numpy().reshape(like.shape).astype(like.dtype)[() if isinstance(like, np.number) else ...]
        return type(like)(label.flatten().tolist() if isinstance(like, list | tuple) else label.item())


def _in_the_shape(image: torch.Tensor, shape: tuple[int, ...] | None) -> torch.Tensor:
    if shape is None or image.shape == shape:
        return image
    if image.ndim == 4:
        return torch.nn.functional.interpolate(image[None], shape[1:], mode="trilinear")[0]
    image = torch.nn.functional.interpolate(image[None], shape[1:], mode="bilinear", antialias=True)[0]
    return image.mean(dim=0, keepdim=True) if shape[0] == 1 else image.expand(shape)


def _as_type(values: torch.Tensor, kind: np.dtype[Any]) -> Any:
    return np.ascontiguousarray((values if kind.kind == "f" else values.round()).numpy().astype(kind))
