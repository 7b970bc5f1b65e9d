"""From one stored image to pixels of the public size, channel count and range. No step looks at another image."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.data.images import Pixels, as_floats
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.readers.stored import Stored
from lightning_wgt.errors import UsageError

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)


def standardize(stored: Stored, options: ReadOptions) -> Pixels:
    values = stored.values
    if values.dtype.kind not in "buif" or values.size == 0:
        raise UsageError("it holds no numeric pixels")
    has_alpha = len(values) in (2, 4)
    if has_alpha and values.dtype.kind in "iu" and values.itemsize > 1:
        raise UsageError(f"it has {len(values)} deep channels. Only grey and colour are read, so choose one or three")
    if stored.lost_depth and options.intensity_range is not None and options.intensity_range[1] > 255:
        raise UsageError(
            "it is a 16-bit colour image, of which only the upper 8 bits are read. Save it as 16-bit grey, or leave "
            "out intensity_range"
        )
    pixels = _scaled(values[:-1] if has_alpha else values, options.intensity_range or stored.full_range)
    if stored.low_is_white:
        pixels = 1 - as_floats(pixels)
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


def as_integers(pixels: Pixels, stored: Stored) -> Pixels:
    """16 bits if the image was stored with more than 8. Its own file decides, and no other image."""
    if pixels.dtype.kind == "u":
        return pixels
    dtype = np.uint16 if stored.values.itemsize > 1 else np.uint8
    return np.rint(pixels * np.float32(np.iinfo(dtype).max)).astype(dtype)


def _range_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Black and white by the type alone. Wide integers count as 16-bit, as in Pillow."""
    if dtype.kind in "fb":
        return 0.0, 1.0
    if dtype.itemsize <= 2:
        return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    return 0.0, 65535.0


def _scaled(values: NDArray[Any], given: tuple[float, float] | None) -> Pixels:
    if values.dtype == np.uint8 and given in (None, (0, 255)):
        return values
    lowest, highest = float(values.min()), float(values.max())
    if not np.isfinite([lowest, highest]).all():
        raise UsageError("it has a NaN or infinite pixel. Repair or remove it")
    black, white = given or _range_of(values.dtype)
    slack = 1e-3 * (white - black)
    if given is None and (lowest < black - slack or highest > white + slack):
        raise UsageError(
            f"it has values outside {black:g} to {white:g}. Say which values are black and white with "
            "intensity_range=(black, white) (--intensity-range), for example (0, 255) or (-1, 1)"
        )
    scaled = values.astype(np.promote_types(values.dtype, np.float32))
    scaled -= black
    scaled /= white - black
    return scaled.clip(0, 1, out=scaled).astype(np.float32, copy=False)
