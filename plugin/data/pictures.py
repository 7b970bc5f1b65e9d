"""Contact sheets."""

import io

import torch
from PIL import Image
from torch.nn.functional import interpolate, max_pool2d

from lightning_wgt.data.images import ImageSet, in_class

_LARGEST_SIDE = 128
_OUTLINES = torch.tensor([[1, 0.85, 0], [0, 0.75, 1], [1, 0.3, 0.2], [0.2, 0.9, 0.4], [0.9, 0.4, 1], [1, 0.6, 0.1]])


def contact_sheet(rows: torch.Tensor) -> Image.Image:
    """One picture of images in [0, 1], given as (rows, columns, channels, height, width)."""
    images = flat(rows.flatten(0, 1)).float()
    if max(images.shape[2:]) > _LARGEST_SIDE:
        sides = [max(1, side * _LARGEST_SIDE // max(images.shape[2:])) for side in images.shape[2:]]
        images = interpolate(images, sides, mode="area")
    images = images.expand(-1, 3, -1, -1) if images.shape[1] in (1, 3) else images[:, :1].expand(-1, 3, -1, -1)
    framed = torch.nn.functional.pad(images, (1, 1, 1, 1), value=0.5).unflatten(0, rows.shape[:2])
    pixels = framed.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().numpy())


def flat(images: torch.Tensor) -> torch.Tensor:
    """A batch of volumes is shown by their middle axial slices, with the front at the top."""
    return images if images.ndim == 4 else images[..., images.shape[4] // 2].mT.flip(2)


def outlined(image: torch.Tensor, mask: torch.Tensor, shown: torch.Tensor | None = None) -> torch.Tensor:
    """In colour, with the rim of each structure. Of a volume, the slice is taken in which `shown` has most of them."""
    if mask.ndim == 3:
        index = (
            int((mask if shown is None else shown).bool().sum(dim=(0, 1)).argmax())
            if (mask if shown is None else shown).any()
            else mask.shape[2] // 2
        )
        image, mask = image[..., index].mT.flip(1), mask[..., index].T.flip(0)
    sides = [max(side * _LARGEST_SIDE // max(mask.shape), 1) for side in mask.shape]
    image = interpolate(image[None, : 3 if len(image) == 3 else 1], sides, mode="bilinear", antialias=True)[0]
    numbers = interpolate(mask[None, None].float(), sides, mode="nearest-exact")
    is_rim = (max_pool2d(numbers, 3, 1, 1) != -max_pool2d(-numbers, 3, 1, 1))[0] & (numbers[0] > 0)
    colours = _OUTLINES[(numbers[0, 0].long() - 1) % len(_OUTLINES)].permute(2, 0, 1)
    return torch.where(is_rim, colours, image.clamp(0, 1))


def examples_by_class(images: ImageSet, count: int, most_classes: int = 20) -> torch.Tensor:
    """A row of `count` images for each class, left grey where it has fewer. Masks are drawn on theirs, in one row."""
    if images.task.has_masks:
        return torch.stack(list(map(outlined, *images.some(count))))[None]
    rows = torch.full((min(len(images.classes), most_classes), count, *images.image_shape), 0.5)
    for label, row in enumerate(rows):
        chosen = images.take(in_class(images, label).nonzero()[0][:count])
        row[: len(chosen)] = chosen
    return rows


def as_png(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()
