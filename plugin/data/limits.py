"""Bounds on what a source may ask of memory. Each is checked on a header, before anything is unpacked."""

import math
from collections.abc import Sequence

from lightning_wgt.errors import UsageError

PIXELS_IN_A_FILE = 80_000_000
SIDE_AFTER_RESIZING = 4096
VOXELS_IN_A_FILE, VOXELS_AFTER_RESIZING, CHANNELS_OF_A_VOLUME = 2**29, 2**26, 16
CLASSES, STRUCTURES = 10_000, 255
ARRAY_BYTES = 2**35
TEXT_BYTES = 2**29
ARRAY_HEADER_BYTES = 10_000
FOLDER_DEPTH = 100
LINES_ABOVE_A_HEADER = 1000
# A large array may unpack to 200 times its stored size. Real images compress by a factor of a few, and masks by a few
# dozen, while a file that is made to exhaust memory reaches a thousand.
_HARMLESS_BYTES, _EXPANSION = 2**28, 200


def check_pixels(height: int, width: int) -> None:
    if height * width > PIXELS_IN_A_FILE:
        raise UsageError(f"it has {height}×{width} pixels, and the limit is {PIXELS_IN_A_FILE:,}. Shrink or tile it")


def check_voxels(sides: Sequence[int], channels: int = 1) -> None:
    if math.prod(sides) * channels > VOXELS_IN_A_FILE or channels > CHANNELS_OF_A_VOLUME or 0 in (*sides, channels):
        raise UsageError(
            f"it has {'×'.join(map(str, sides))} voxels in {channels} channels, and the limits are "
            f"{VOXELS_IN_A_FILE:,} values and {CHANNELS_OF_A_VOLUME} channels. Crop or shrink it"
        )


def check_array(origin: str, shape: Sequence[int], item_size: int, packed: int) -> None:
    # A 0 counts as 1, or the product would hide that another axis is huge.
    unpacked = math.prod(max(n, 1) for n in (*shape, item_size))
    if unpacked > ARRAY_BYTES:
        raise UsageError(
            f"{origin} would take {unpacked / 2**30:,.0f} GiB, and the limit is {ARRAY_BYTES // 2**30} GiB. Store the "
            "images as files, which stream from disk."
        )
    if unpacked > max(_HARMLESS_BYTES, _EXPANSION * packed):
        raise UsageError(
            f"{origin} would expand to {unpacked / 2**20:,.0f} MiB, which passes the limit of {_EXPANSION} times its "
            "stored size. If that is right, save it without compression."
        )


def check_classes(origin: str, count: int) -> None:
    if count > CLASSES:
        raise UsageError(
            f"{origin} has {count:,} classes, and the limit is {CLASSES:,}. Check that the labels are classes, and "
            "not names of images or patients."
        )
