"""Contact sheets."""

import io

import torch
from PIL import Image

from lightning_wgt.data.images import ImageSet, in_class

_LARGEST_SIDE = 128


def contact_sheet(rows: torch.Tensor) -> Image.Image:
    """One picture of images in [0, 1], given as (rows, columns, channels, height, width)."""
    images = rows.flatten(0, 1).float()
    if max(images.shape[2:]) > _LARGEST_SIDE:
        sides = [max(1, side * _LARGEST_SIDE // max(images.shape[2:])) for side in images.shape[2:]]
        images = torch.nn.functional.interpolate(images, sides, mode="area")
    images = images.expand(-1, 3, -1, -1) if images.shape[1] in (1, 3) else images[:, :1].expand(-1, 3, -1, -1)
    framed = torch.nn.functional.pad(images, (1, 1, 1, 1), value=0.5).unflatten(0, rows.shape[:2])
    pixels = framed.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().numpy())


def examples_by_class(images: ImageSet, count: int, most_classes: int = 20) -> torch.Tensor:
    """A row of `count` images for each class, left grey where it has fewer."""
    rows = torch.full((min(len(images.classes), most_classes), count, *images.image_shape), 0.5)
    for label, row in enumerate(rows):
        chosen = images.take(in_class(images, label).nonzero()[0][:count])
        row[: len(chosen)] = chosen
    return rows


def as_png(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()
