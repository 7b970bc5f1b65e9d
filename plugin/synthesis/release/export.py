"""A release in forms that need no code of ours to read."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lightning_wgt.console import progress
from lightning_wgt.data.images import in_class, stored_pixels
from lightning_wgt.data.release_files import EXPORTED_ARRAYS, EXPORTED_CLASSES, EXPORTED_LABELS
from lightning_wgt.files import as_text, class_columns, replacing, write_table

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


def write(release: Any, folder: Path, format: str, is_val: NDArray[np.bool_], documents: dict[str, bytes]) -> None:
    pixels = stored_pixels(release).transpose(0, 2, 3, 1)
    pixels = pixels[..., 0] if pixels.shape[3] == 1 else pixels
    names, in_folders = folder_names(release.classes), release.task.one_class_each
    # The first word keeps a class that is called "path" or "site" from being read as that column.
    kind, written = ("folder", names) if in_folders else ("column", [as_text(f"has {name}") for name in names])
    with replacing(folder) as scratch:
        scratch.mkdir()
        if not release.task.gives_classes:
            _write_with_targets(release, pixels, scratch, np.where(is_val, "val", "train").tolist())
        elif format == "npz":
            labels = release.labels.astype(np.int64).reshape(len(release), -1)
            beside = {"families": release.families, "probabilities": release.probabilities}
            np.savez_compressed(scratch / EXPORTED_ARRAYS, train_images=pixels, train_labels=labels, **beside)
        else:
            splits = np.where(is_val, "val", "train").tolist()
            files = _write_pictures(release, pixels, scratch, splits, names if in_folders else [])
            write_table(scratch / EXPORTED_LABELS, _table(release, files, [] if in_folders else written))
        classes = [{"name": name, kind: safe} for name, safe in zip(release.classes, written, strict=True)]
        listed = {EXPORTED_CLASSES: json.dumps(classes, indent=1).encode()} if release.task.gives_classes else {}
        for name, content in (documents | listed).items():
            (scratch / name).write_bytes(content)


def _write_with_targets(release: Any, pixels: NDArray[Any], folder: Path, splits: list[str]) -> None:
    """`labels.csv` is a manifest, with each file's mask or number."""
    rows = [["path", "mask" if release.task.has_masks else "label", "split", "family"]]
    for name in ("images", "masks")[: 1 + release.task.has_masks]:
        (folder / name).mkdir()
    for index, picture in enumerate(progress(pixels, "Writing PNG files")):
        name, target = f"{release.families[index]}-{index:06}.png", release.targets([index])[0]
        Image.fromarray(picture).save(folder / "images" / name)
        if release.task.has_masks:
            Image.fromarray(target.byte().numpy()).save(folder / "masks" / name)
        cell = f"masks/{name}" if release.task.has_masks else np.format_float_positional(target.numpy(), trim="-")
        rows.append([f"images/{name}", cell, splits[index], str(release.families[index])])
    write_table(folder / EXPORTED_LABELS, rows)


def _write_pictures(
    release: Any, pixels: NDArray[Any], folder: Path, splits: list[str], names: list[str]
) -> list[Path]:
    """Into the class folders called `names`, if there are any. A file's name starts with its family."""
    for split, name in itertools.product(set(splits), names or [""]):
        (folder / split / name).mkdir(parents=True)
    files = [
        Path(split, names[label] if names else "", f"{family}-{index:06}.png")
        for index, (split, label, family) in enumerate(zip(splits, release.labels, release.families, strict=True))
    ]
    for file, picture in zip(progress(files, "Writing PNG files"), pixels, strict=True):
        Image.fromarray(picture).save(folder / file)
    return files


def _table(release: Any, files: list[Path], findings: list[str]) -> Iterator[list[str]]:
    """Multi-label images lie in no class folder, so their split and a 0 or 1 for each of `findings` follow."""
    own = ["path", "label", "family", *["split", *findings] * bool(findings)]
    has = np.column_stack([in_class(release, label) for label in range(len(release.classes))])
    yield [*own[:3], *class_columns(release.classes, own), *own[3:]]
    for file, family, chances, row in zip(files, release.families, release.probabilities, has, strict=True):
        label = as_text("|".join(itertools.compress(release.classes, row)))
        last = [file.parts[0], *(str(int(value)) for value in row)] * bool(findings)
        yield [file.as_posix(), label, str(family), *(f"{chance:.6f}" for chance in chances), *last]
