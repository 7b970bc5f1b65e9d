"""From one stored image to pixels of the public size, channel count and range. No step looks at another image."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from lightning_wgt.data.images import Pixels, as_floats
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.errors import UsageError

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)


def decode_file(path: Path) -> NDArray[Any]:
    try:
        with Image.open(path) as image:
            return decode_picture(ImageOps.exif_transpose(image))
    except Exception as error:  # Pillow's decoders raise many unrelated types.
        raise UsageError(f"it cannot be read as an image ({error}). Repair or remove it") from error


def decode_picture(image: Image.Image) -> NDArray[Any]:
    """The stored values, channels first and at their own bit depth."""
    if not image.mode.startswith(("I", "F")):
        grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert(("L" if grey else "RGB") + ("A" if image.has_transparency_data else ""))
    values = np.asarray(image)
    return values[None] if values.ndim == 2 else values.transpose(2, 0, 1)


def channels_first(values: NDArray[Any], *, prefer_last: bool) -> NDArray[Any]:
    """Find the channel axis of one image: the first or last, whichever has at most four entries."""
    if values.ndim == 2:
        return values[None]
    if values.ndim == 3:
        if values.shape[2] <= 4 and (prefer_last or values.shape[0] > 4):
            return values.transpose(2, 0, 1)
        if values.shape[0] <= 4:
            return values
    raise UsageError(f"its shape is {values.shape}. An image has a height, a width and at most four channels")


def full_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Black and white by the type alone. Wide integers count as 16-bit, as in Pillow."""
    if dtype.kind in "fb":
        return 0.0, 1.0
    if dtype.itemsize <= 2:
        return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    return 0.0, 65535.0


def standardize(values: NDArray[Any], options: ReadOptions) -> Pixels:
    if values.dtype.kind not in "buif" or values.size == 0:
        raise UsageError("it holds no numeric pixels")
    has_alpha = len(values) in (2, 4)
    pixels = _scaled(values[:-1] if has_alpha else values, options.intensity_range)
    if has_alpha:
        pixels = as_floats(pixels) * as_floats(_scaled(values[-1:], None))  # On a black background.
    if options.channels == 1 and len(pixels) == 3:
        pixels = np.tensordot(_LUMA, as_floats(pixels), 1)[None].clip(0, 1)
    if options.size is not None and pixels.shape[1:] != options.size:
        batch = torch.from_numpy(as_floats(pixels))[None]
        pixels = torch.nn.functional.interpolate(batch, options.size, mode="bilinear", antialias=True)[0].numpy()
        pixels = pixels.clip(0, 1)
    if options.channels == 3 and len(pixels) == 1:
        pixels = pixels.repeat(3, axis=0)
    return pixels


def _scaled(values: NDArray[Any], intensity_range: tuple[float, float] | None) -> Pixels:
    if values.dtype == np.uint8 and intensity_range in (None, (0, 255)):
        return values
    if not np.isfinite(values).all():
        raise UsageError("it has a NaN or infinite pixel. Repair or remove it")
    black, white = intensity_range or full_range(values.dtype)
    scaled = (values.astype(np.float64) - black) / (white - black)
    if intensity_range is None and (scaled.min() < -1e-3 or scaled.max() > 1 + 1e-3):
        raise UsageError(
            f"it has values outside {black:g} to {white:g}. Say which values are black and white with "
            "intensity_range=(black, white) (--intensity-range), for example (0, 255) or (-1, 1)"
        )
    return scaled.clip(0, 1).astype(np.float32)
