"""A release in forms that need no code of ours to read."""

import json
import re
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_wgt.common.files import replacing
from lightning_wgt.common.progress import progress
from lightning_wgt.common.spreadsheets import as_text, write_table
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.release_files import EXPORTED_ARRAYS, EXPORTED_CLASSES, EXPORTED_FOLDER, EXPORTED_LABELS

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
    # The first word keeps a class that is called "path" or "site" from being read as that column.
    kind, written = ("column", [as_text(f"has {name}") for name in names]) if images.multilabel else ("folder", names)
    with replacing(folder) as scratch:
        scratch.mkdir()
        if format == "npz":
            labels = images.labels.astype(np.int64).reshape(len(images), -1)
            np.savez_compressed(scratch / EXPORTED_ARRAYS, train_images=pixels, train_labels=labels)
        else:
            _write_pictures(images, pixels, scratch, written)
        classes = [{"name": name, kind: safe} for name, safe in zip(images.classes, written, strict=True)]
        for name, content in (documents | {EXPORTED_CLASSES: json.dumps(classes, indent=1).encode()}).items():
            (scratch / name).write_bytes(content)


def _write_pictures(images: ImageSet, pixels: np.ndarray, folder: Path, names: list[str]) -> None:
    """In one folder for each class, or if they are multi-label in one folder with a manifest."""
    for name in [""] if images.multilabel else names:
        (folder / EXPORTED_FOLDER / name).mkdir(parents=True)
    files = [
        Path(EXPORTED_FOLDER, "" if images.multilabel else names[label], f"{index:06}.png")
        for index, label in enumerate(images.labels)
    ]
    for file, picture in zip(progress(files, "Writing PNG files"), pixels, strict=True):
        Image.fromarray(picture).save(folder / file)
    if images.multilabel:
        rows = (
            [file.as_posix(), *(f"{has:.0f}" for has in row)] for file, row in zip(files, images.labels, strict=True)
        )
        write_table(folder / EXPORTED_LABELS, [["path", *names], *rows])
