"""Telling image files from others, and decoding them with Pillow or pydicom."""

import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lightning_wgt.data import limits
from lightning_wgt.data.pixels import Stored, channels_first
from lightning_wgt.data.readers import dicom
from lightning_wgt.data.readers.volumes import is_nifti
from lightning_wgt.errors import UsageError

# Pillow knows these, but runs another program for them or cannot load their pixels.
_NOT_IMAGES = ("EPS", "HDF5", "MPEG", "WMF", "BUFR", "GRIB")
_SURE_SIGNATURES = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000")
_BITS, _PHOTOMETRIC, _MAX_SAMPLE, _SAMPLE_FORMAT = 258, 262, 281, 339
_SIGNED = 2
_VOLUMES = (".nii", ".nii.gz", ".mha", ".mhd", ".nrrd", ".mgz")
VOLUME = "it is a volume in a format that is not read. Convert it to NIfTI"


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(kind for kind in Image.ID if kind not in _NOT_IMAGES)


@cache
def image_suffixes() -> frozenset[str]:
    return frozenset(suffix for suffix, kind in Image.registered_extensions().items() if kind in (*_formats(), "MPO"))


def is_volume(name: str) -> bool:
    return name.lower().endswith(_VOLUMES)


def why_not_an_image(path: Path) -> str | None:
    """A file named like an image counts as one, so that damage to it is an error and not a silent loss."""
    if path.suffix.lower() in image_suffixes():
        return None
    if is_volume(path.name):
        return None if is_nifti(path.name) else VOLUME
    if not path.is_file():
        return "not a regular file"
    if dicom.is_dicom(path):
        return "DICOM without an image" if dicom.holds_no_image(path) else None
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_SURE_SIGNATURES):
            return None
    except Image.DecompressionBombError:
        return None
    except (OSError, ValueError):
        return "not an image"


def decode_file(path: Path) -> Stored:
    try:
        if path.is_dir() or is_nifti(path.name):
            raise UsageError("it is a volume, and the other images, or the size, are flat. Keep them apart")
        if not path.is_file():
            raise UsageError("it is not a regular file, or it is a broken link. Repair or remove it")
        if is_volume(path.name):
            raise UsageError(VOLUME)
        if dicom.is_dicom(path):
            return dicom.decode_dicom(path)
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_formats()) as image:
            limits.check_pixels(image.height, image.width)
            frames = _frames_in(image)
            tags = dict(getattr(image, "tag_v2", {}))
            lost_depth = image.mode.startswith("RGB") and any(";16" in str(tile.args) for tile in image.tile)
            ImageOps.exif_transpose(image, in_place=True)
            stored = _as_the_tiff_says(decode_picture(image), tags)._replace(frames=frames, lost_depth=lost_depth)
            return _at_its_stated_depth(stored, path, tags)
    except UsageError:
        raise
    except Image.DecompressionBombError as error:
        raise UsageError(f"it is past the limit of {limits.PIXELS_IN_A_FILE:,} pixels. Shrink or tile it") from error
    except Exception as error:  # The decoders raise many unrelated types.
        raise UsageError(f"it cannot be read as an image ({error}). Repair or remove it") from error


def _frames_in(image: Image.Image) -> int:
    """The second frame of a camera's JPEG (MPO) is only a preview, and so is a smaller page of a TIFF file."""
    if image.format == "MPO" or (frames := getattr(image, "n_frames", 1)) == 1:
        return 1
    image.seek(1)
    size = image.size
    image.seek(0)
    return frames if size == image.size else 1


def _at_its_stated_depth(stored: Stored, path: Path, tags: dict[int, Any]) -> Stored:
    """A 16-bit file may say that it uses fewer bits: PNG in its sBIT chunk, and TIFF by its MaxSampleValue."""
    if stored.values.dtype.kind != "u" or stored.values.itemsize != 2:
        return stored
    with path.open("rb") as file:
        chunk = re.match(rb"\x89PNG.*?\0\0\0\x01sBIT(.)", file.read(2**16).partition(b"IDAT")[0], re.DOTALL)
    white = 2 ** chunk[1][0] - 1 if chunk else int(np.ravel(tags.get(_MAX_SAMPLE, 0))[0])
    # Larger values show that the writer has stretched them to 16 bits already, as PNG's standard asks.
    if white not in (2**bits - 1 for bits in range(8, 16)) or stored.values.max() > white:
        return stored
    return stored._replace(full_range=(0, white), as_before=(stored.full_range, stored.low_is_white))


def decode_picture(image: Image.Image) -> Stored:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if "transparency" in image.info:
            values = np.where(values == image.info["transparency"], 0, values)
        return Stored(values[None])
    palette = np.reshape(image.getpalette() or [], (-1, 3)) if image.mode in ("P", "PA") else None
    grey = image.mode in ("1", "L", "LA", "La") or (palette is not None and (palette == palette[:, :1]).all())
    plain = ("L" if grey else "RGB") + ("A" if image.has_transparency_data else "")
    return Stored(channels_first(np.asarray(image if image.mode == plain else image.convert(plain)), prefer_last=True))


def _as_the_tiff_says(stored: Stored, tags: dict[int, Any]) -> Stored:
    """Pillow leaves the sign, the range and the polarity of grey TIFF files with over 8 bits to its caller."""
    if not tags or len(stored.values) != 1:
        return stored
    bits, sample_format = (int(np.ravel(tags.get(tag, 1))[0]) for tag in (_BITS, _SAMPLE_FORMAT))
    values, full_range = stored.values, None
    if sample_format == _SIGNED and bits <= 16:
        values = values.astype(f"i{bits // 8}")
    elif sample_format == 1 and bits in (12, 32):
        values, full_range = values.astype(np.uint32), (0.0, 2.0**bits - 1)
    return Stored(values, full_range, low_is_white=bits > 8 and tags.get(_PHOTOMETRIC) == 0)
