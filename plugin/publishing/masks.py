"""Predicted masks as files, each of which lies exactly on its input."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.readers import volumes
from lightning_wgt.data.readers.catalog import FileRecords, Records
from lightning_wgt.errors import UsageError
from lightning_wgt.files import replacing
from lightning_wgt.publishing.running import PublishedModel
from lightning_wgt.tasks.segmentation import mask_at


def require_usable(out: Path) -> None:
    """Nothing tells an earlier prediction from a mask that somebody has drawn, so none is overwritten."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"This model gives masks, and {out} is not an empty folder. Choose a new one for --out.")


def write(model: PublishedModel, splits: list[tuple[ImageSet, Records]], out: Path) -> int:
    """A picture's mask is a PNG and a volume's a NIfTI file, under the name and in the folders of its input."""
    about, cases = model.about, [(records, index) for images, records in splits for index in range(len(images))]
    if not all(isinstance(records, FileRecords) for _, records in splits):
        raise UsageError("Masks are predicted for files. Give a folder of them, or a manifest.")
    sources = [records.paths[index].absolute() for records, index in cases]  # type: ignore[attr-defined]
    values, is_flat = np.array(about.mask_values or range(len(about.classes))), len(about.image_shape) == 3
    values = values.astype(np.uint8 if values.max() < 2**8 else np.uint16)
    with replacing(out) as scratch:
        scratch.mkdir(0o700)
        predicted = (logits for images, _ in splits for logits in model.logits(images))
        for (records, index), logits, source, name in zip(cases, predicted, sources, names_of(sources), strict=True):
            sides = records.load(index).values.shape[1:] if is_flat else volumes.grid_of(source).upright_sides
            mask = values[mask_at(logits, sides).numpy()]
            (file := scratch / f"{name}{'.png' if is_flat else '.nii.gz'}").parent.mkdir(parents=True, exist_ok=True)
            _save_picture(mask, file) if is_flat else volumes.write_mask(file, mask, source)
    return len(cases)


def names_of(sources: list[Path]) -> list[str]:
    """Files that differ only in their suffix keep it."""
    root = os.path.commonpath([source.parent for source in sources])
    names = [source.parent.relative_to(root) / volumes.stem_of(source) for source in sources]
    counts = Counter(str(name).casefold() for name in names)
    return [
        str(name if counts[str(name).casefold()] == 1 else source.relative_to(root))
        for name, source in zip(names, sources, strict=True)
    ]


def _save_picture(mask: np.ndarray, file: Path) -> None:
    """A palette makes small numbers visible in a viewer, and a program still reads the numbers."""
    picture = Image.fromarray(mask)
    if picture.mode == "L":
        picture.putpalette(
            [0, 0, 0, *((number * step + 128) % 256 for number in range(1, 256) for step in (97, 59, 151))]
        )
    picture.save(file)
