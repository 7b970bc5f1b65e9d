"""A release in forms that need no code of ours to read."""

import json
import re
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_wgt.common.files import replacing
from lightning_wgt.common.progress import progress
from lightning_wgt.data.images import ImageSet

_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*%]|^[. =+@-]|[. ]$')
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def folder_names(classes: list[str]) -> list[str]:
    """Names that stay one visible folder on any system. What is unsafe is percent-encoded."""
    names = [_UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name) for name in classes]
    names = [name.encode(errors="replace")[:200].decode(errors="ignore") for name in names]
    collide = len({name.casefold() for name in names}) < len(names)
    if collide or any(not name or _DEVICES.fullmatch(name) for name in names):
        return [f"{label}-{name}" for label, name in enumerate(names)]
    return names


def write(images: ImageSet, folder: Path, format: str, documents: dict[str, bytes]) -> None:
    pixels = np.asarray(images._pixels).transpose(0, 2, 3, 1)
    pixels = pixels[..., 0] if pixels.shape[3] == 1 else pixels
    names = folder_names(images.classes)
    with replacing(folder) as scratch:
        scratch.mkdir()
        if format == "npz":
            np.savez_compressed(scratch / "images.npz", train_images=pixels, train_labels=images.labels[:, None])
        else:
            for name in names:
                (scratch / "images" / name).mkdir(parents=True)
            for index in progress(range(len(images)), "Writing PNG files"):
                file = scratch / "images" / names[images.labels[index]] / f"{index:06}.png"
                Image.fromarray(pixels[index]).save(file)
        classes = [{"name": name, "folder": safe} for name, safe in zip(images.classes, names, strict=True)]
        for name, content in (documents | {"classes.json": json.dumps(classes, indent=1).encode()}).items():
            (scratch / name).write_bytes(content)
