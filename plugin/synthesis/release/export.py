"""A release in forms that need no code of ours to read."""

import json
import re
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet, stored_pixels
from lightning_wgt.data.release_files import EXPORTED_ARRAYS, EXPORTED_CLASSES, EXPORTED_FOLDER, EXPORTED_LABELS
from lightning_wgt.files import as_text, replacing, write_table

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
    pixels = stored_pixels(images).transpose(0, 2, 3, 1)
    pixels = pixels[..., 0] if pixels.shape[3] == 1 else pixels
    names, in_folders = folder_names(images.classes), images.task.one_class_each
    # The first word keeps a class that is called "path" or "site" from being read as that column.
    kind, written = ("folder", names) if in_folders else ("column", [as_text(f"has {name}") for name in names])
    with replacing(folder) as scratch:
        scratch.mkdir()
        if format == "npz":
            labels = images.labels.astype(np.int64).reshape(len(images), -1)
            np.savez_compressed(scratch / EXPORTED_ARRAYS, train_images=pixels, train_labels=labels)
        else:
            (_in_class_folders if in_folders else _with_a_manifest)(pixels, images.labels, scratch, written)
        classes = [{"name": name, kind: safe} for name, safe in zip(images.classes, written, strict=True)]
        for name, content in (documents | {EXPORTED_CLASSES: json.dumps(classes, indent=1).encode()}).items():
            (scratch / name).write_bytes(content)


def _in_class_folders(pixels: np.ndarray, labels: np.ndarray, folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / EXPORTED_FOLDER / name).mkdir(parents=True)
    _write_pictures(pixels, folder, [names[label] for label in labels])


def _with_a_manifest(pixels: np.ndarray, labels: np.ndarray, folder: Path, names: list[str]) -> None:
    (folder / EXPORTED_FOLDER).mkdir()
    files = _write_pictures(pixels, folder, [""] * len(pixels))
    rows = ([file.as_posix(), *(f"{has:.0f}" for has in row)] for file, row in zip(files, labels, strict=True))
    write_table(folder / EXPORTED_LABELS, [["path", *names], *rows])


def _write_pictures(pixels: np.ndarray, folder: Path, subfolders: list[str]) -> list[Path]:
    files = [Path(EXPORTED_FOLDER, name, f"{index:06}.png") for index, name in enumerate(subfolders)]
    for file, picture in zip(progress(files, "Writing PNG files"), pixels, strict=True):
        Image.fromarray(picture).save(folder / file)
    return files
