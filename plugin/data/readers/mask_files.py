"""One mask's file, as people save them. What is read of it depends on no other file but its image."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy import ndimage

from lightning_wgt.data import limits
from lightning_wgt.data.pixels import Stored
from lightning_wgt.data.readers.catalog import FileRecords
from lightning_wgt.data.readers.image_files import decode_file
from lightning_wgt.data.readers.volumes import grid_of, read_volume
from lightning_wgt.errors import UsageError

WHITE = 255
_MOST_GREYS, _BLUR = 8, 64
_BLURRED = "its values are blurred, as by JPEG or smooth resizing, and cannot be told apart. Save the original as PNG"
Value = int | str
"""A number, or a colour as #rrggbb. A palette's entry has both, as `3 #rrggbb`."""


@dataclass
class MaskRecords(FileRecords):
    images: list[Path] = field(default_factory=list)

    def load(self, index: int) -> Stored:
        path, image = self.paths[index], self.images[index]
        places, values = _volume_at(path, image) if self.are_volumes else _picture_at(path, image)
        if len(values) > limits.STRUCTURES + 1:
            raise UsageError(f"it has {len(values):,} values, and a mask may have {limits.STRUCTURES} structures")
        return Stored(places.astype(np.uint8)[None], mask_values=values)

    def files_of(self, index: int) -> list[Path]:
        return [self.paths[index], self.images[index]]

    def part(self, indices: list[int]) -> "MaskRecords":
        return replace(
            self, paths=[self.paths[n] for n in indices], images=[self.images[n] for n in indices], labels=[]
        )


def _volume_at(path: Path, image: Path) -> tuple[NDArray[Any], list[Value]]:
    grid, wanted = grid_of(path), grid_of(image)
    if not grid.lies_on(wanted) and (grid.is_stated or grid.sides != wanted.sides):
        same_size = grid.upright_sides == wanted.upright_sides
        what = "another spacing, origin or orientation" if same_size else f"{_sides(grid.upright_sides)} voxels"
        raise UsageError(f"it does not lie on its image ({image.name}): it has {what}. Resample it to the image's grid")
    values = read_volume([path], wanted).values
    if len(values) > 1:
        raise UsageError("it has several channels. Save one volume with a number for each structure")
    return _numbers(values[0])


def _picture_at(path: Path, image: Path) -> tuple[NDArray[Any], list[Value]]:
    stored, wanted = decode_file(path).values, decode_file(image).values.shape[1:]
    if stored.shape[1:] != wanted:
        sizes = f"{_sides(stored.shape[1:])} pixels, and its image ({image.name}) {_sides(wanted)}"
        raise UsageError(f"it has {sizes}. Save it at the image's size")
    palette, is_lossy = _about(path)
    if len(stored) in (2, 4):  # What is transparent is background, and a black drawing on that is a structure.
        is_drawn = stored[-1] > 127
        stored = stored[:-1] * is_drawn if stored[:-1].any() or is_drawn.all() else WHITE * is_drawn[None]
    if palette is not None or (len(stored) == 3 and np.ptp(stored, axis=0).max() > (_BLUR if is_lossy else 0)):
        if is_lossy:
            raise UsageError(_BLURRED)
        return _colours(stored.repeat(3 // len(stored), axis=0), palette)
    grey = np.where(stored[0] == 2**16 - 1, WHITE, stored[0])
    is_smooth = grey.max() > WHITE - _BLUR and len(np.unique(grey)) > _MOST_GREYS and grey.max() <= WHITE
    return _numbers(_sharpened(grey) if is_lossy or is_smooth else grey)


def _about(path: Path) -> tuple[NDArray[Any] | None, bool]:
    """Each pixel's place in the file's palette if it has one in colour, and whether the file is a JPEG."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            has_colours = file.mode == "P" and np.ptp(np.reshape(file.getpalette() or (), (-1, 3)), axis=1).any()
            places = np.asarray(ImageOps.exif_transpose(file)) if has_colours else None
            return places, file.format in ("JPEG", "MPO")
    except OSError:  # It is DICOM.
        return None, False


def _sharpened(grey: NDArray[Any]) -> NDArray[Any]:
    """Blur is harmless between black and white. Any other grey that covers an area was a further structure."""
    is_between = (grey > _BLUR) & (grey < WHITE - _BLUR)
    is_flat = ndimage.maximum_filter(grey, 3).astype(int) - ndimage.minimum_filter(grey, 3) < _BLUR / 4
    if (is_between & is_flat).any() or is_between.mean() > 0.25 or 0 < grey.max() <= WHITE / 2:
        raise UsageError(_BLURRED)
    return WHITE * (grey > WHITE / 2)


def _numbers(values: NDArray[Any]) -> tuple[NDArray[Any], list[Value]]:
    whole = np.rint(values) if values.dtype.kind == "f" else values
    if whole.min() < 0 or whole.max() >= 2**16 or (whole is not values and not np.abs(whole - values).max() < 0.01):
        raise UsageError("it has fractions or negative values. Save a whole number for each structure, and 0 elsewhere")
    whole = whole.astype(np.uint16)
    present = np.zeros(2**16, bool)
    present[whole] = True
    return (present.cumsum() - 1).astype(np.uint16)[whole], [*np.flatnonzero(present).tolist()]


def _colours(channels: NDArray[Any], palette: NDArray[Any] | None) -> tuple[NDArray[Any], list[Value]]:
    packed = np.tensordot([2**16, 2**8, 1], channels.astype(np.int64), 1)
    colours, firsts, places = np.unique(packed, return_index=True, return_inverse=True)
    if len(colours) > _MOST_GREYS and np.median(np.bincount(places.ravel())) < 4:
        raise UsageError(_BLURRED)
    numbers = [""] * len(firsts) if palette is None else [f"{number} " for number in palette.flat[firsts]]
    values: list[Value] = [f"{n}#{own:06x}" if own else 0 for n, own in zip(numbers, colours.tolist(), strict=True)]
    return places.reshape(packed.shape), values


def _sides(sides: tuple[int, ...]) -> str:
    return "×".join(map(str, sides))
