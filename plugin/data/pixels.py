"""From one stored image to pixels of the public size, channel count and range. No step looks at another image."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import adaptive_avg_pool3d, interpolate

from lightning_wgt.data.images import Pixels, as_floats
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.errors import UsageError

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
FLAT = 0.1
"""A picture that spans less of the way from black to white is flat."""
_MOSTLY = 0.8
_FITS = "fine"
PERCENTILES = (0.5, 99.5)
Range = tuple[float, float]


class Stored(NamedTuple):
    values: NDArray[Any]
    """Channels first, with alpha as the second of two or the fourth of four."""
    full_range: tuple[float, float] | None = None
    """The values of black and white, if the file tells more than the type of `values`."""
    low_is_white: bool = False
    frames: int = 1
    """How many the file has. Only the first is read."""
    patient: str = ""
    lost_depth: bool = False
    """Whether the file has 16 bits a channel, and `values` only the upper 8."""
    as_before: tuple[tuple[float, float] | None, bool] | None = None
    """`full_range` and `low_is_white` under the old reading, if the file's header now decides them."""
    mask_values: list[Any] | None = None
    """Of a mask, whose `values` are places in this list."""

    @property
    def states_its_scale(self) -> bool:
        return self.as_before is not None

    def under_the_old_reading(self) -> "Stored":
        full_range, low_is_white = self.as_before or (self.full_range, self.low_is_white)
        return self._replace(full_range=full_range, low_is_white=low_is_white)


def standardize(stored: Stored, options: ReadOptions) -> Pixels:
    values = stored.values
    if values.dtype.kind not in "buif" or values.size == 0:
        raise UsageError("it holds no numeric pixels")
    if stored.mask_values is not None:  # The nearest pixel is taken, since a mean of two classes would be a third.
        return interpolate(torch.from_numpy(values)[None], options.size or values.shape[1:], mode="nearest-exact")[
            0
        ].numpy()
    if values.ndim == 4:
        return _as_a_volume(values, options)
    has_alpha = len(values) in (2, 4)
    if has_alpha and values.dtype.kind in "iu" and values.itemsize > 1:
        raise UsageError(f"it has {len(values)} deep channels. Only grey and colour are read, so choose one or three")
    if stored.lost_depth and options.intensity_range is not None and options.intensity_range[1] > 255:
        raise UsageError(
            "it is a 16-bit colour image, of which only the upper 8 bits are read. Save it as 16-bit grey, or set "
            "intensity_range=(0, 255) (--intensity-range 0 255)"
        )
    pixels = _scaled(values[:-1] if has_alpha else values, options.intensity_range or stored.full_range)
    if stored.low_is_white:
        pixels = 1 - as_floats(pixels)
    if has_alpha:
        pixels = as_floats(pixels) * as_floats(_scaled(values[-1:], None))  # On a black background.
    if options.channels == 1 and len(pixels) == 3:
        pixels = np.tensordot(_LUMA, as_floats(pixels), 1)[None].clip(0, 1)
    for step in options.framing:
        pixels = step.applied(torch.from_numpy(as_floats(pixels))).numpy()
    if options.size is not None and pixels.shape[1:] != options.size:
        batch = torch.from_numpy(as_floats(pixels))[None]
        pixels = interpolate(batch, options.size, mode="bilinear", antialias=True)[0].numpy()
        pixels = pixels.clip(0, 1)
    if options.channels == 3 and len(pixels) == 1:
        pixels = pixels.repeat(3, axis=0)
    return pixels


def _as_a_volume(values: NDArray[Any], options: ReadOptions) -> Pixels:
    """Its values have no agreed range, so each channel is scaled by its own, without the few that lie far out."""
    channels = []
    for own in values.mean(axis=0, keepdims=True) if options.channels == 1 else values:
        own = (
            np.nan_to_num(own, nan=float(np.nanmin(own)), posinf=np.inf, neginf=np.inf)
            if own.dtype.kind == "f"
            else own
        )
        black, white = options.intensity_range or np.percentile(own.flat[:: own.size // 2**22 | 1], PERCENTILES)
        black, white = (black, white) if white > black else (black, max(float(own.max()), black + 1))
        volume = torch.from_numpy(as_floats(_scaled(own, (float(black), float(white)))))[None, None]
        if options.size is not None and volume.shape[2:] != options.size:
            # Averaging first keeps fine detail from turning into noise where a side shrinks to under a half.
            halves = [min(old, 2 * new) for old, new in zip(volume.shape[2:], options.size, strict=True)]
            volume = interpolate(adaptive_avg_pool3d(volume, halves), options.size, mode="trilinear")  # type: ignore[arg-type]
        channels.append(volume[0, 0].clamp(0, 1).numpy())
    return np.stack(channels * (3 if options.channels == 3 and len(channels) == 1 else 1))


def look_under(stored: Stored, options: ReadOptions) -> str:
    """How the image comes out. Empty if there is no doubt about its scale, as with 8 bits or a file that states one."""
    if stored.mask_values is not None:
        return ""
    values = stored.values[:-1] if len(stored.values) in (2, 4) and stored.values.ndim == 3 else stored.values
    is_in_doubt = values.dtype.kind in "iu" and values.itemsize > 1 and not stored.states_its_scale
    if options.intensity_range is None and not is_in_doubt and not stored.lost_depth:
        return ""
    return look_of(values, options.intensity_range or stored.full_range or _range_of(values.dtype))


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


def span(values: NDArray[Any], scale: Range) -> float:
    darkest, brightest = np.clip([float(values.min()), float(values.max())], *scale)
    return float(brightest - darkest) / (scale[1] - scale[0])


def is_burnt_out(values: NDArray[Any], scale: Range) -> bool:
    """The background does not count, since a narrow window rightly leaves much of a scan black."""
    return bool(np.count_nonzero(values > scale[1]) > _MOSTLY * np.count_nonzero(values > scale[0]))


def look_of(values: NDArray[Any], scale: Range) -> str:
    """Empty for a blank image, which no range could help."""
    if values.min() == values.max():
        return ""
    if is_burnt_out(values, scale):
        return "clipped to white"
    is_for_deeper_files = values.dtype == np.uint8 and (scale[0] < 0 or scale[1] > 256)
    return "flat" if is_for_deeper_files or span(values, scale) < FLAT else _FITS


def misfit(images: Iterable[tuple[str, bool, str]], given: Range | None) -> str:
    """What is wrong with a set's scale, if anything. Each image has a name, whether it has over 8 bits, and a look.

    Each depth is judged by itself, so that many 8-bit files do not hide a few of 12 bits.
    """
    by_depth = defaultdict(list)
    for name, is_deep, look in images:
        by_depth[is_deep].append((name, look))
    for is_deep, own in by_depth.items():
        bad = [(name, look) for name, look in own if look != _FITS]
        # A window that was chosen on purpose may well leave some slices empty.
        if len(bad) > len(own) / (2 if given else 4):
            scale = f"the intensity range {given[0]:g} to {given[1]:g}" if given else "the full range of their type"
            example = "0 4095 for 12-bit scans" if is_deep else "0 255"
            mixed = " One range holds for all files, so save them at one depth." * (len(by_depth) > 1)
            return (
                f"{len(bad):,} images of {'over ' * is_deep}8 bits, such as {bad[0][0]}, come out {bad[0][1]} under "
                f"{scale}. Say which values are black and white with intensity_range= (--intensity-range, such as "
                f"{example}).{mixed}"
            )
    return ""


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
