"""A published model's predictions for new images, as a table."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from lightning_wgt.compare.published.model_folder import WEIGHTS, Description
from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.objections import objections_to
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.readers.catalog import Records
from lightning_wgt.data.reading import Reader
from lightning_wgt.devices import all_32_bits, usable_device
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import as_text, class_columns, make_folder, replacing, write_table
from lightning_wgt.models import Classifier

_IMAGES_AT_A_TIME = 32


def predict(folder: Path, source: str, out: Path, reading: ReadOptions, *, device: str = "auto") -> int:
    """Write a row for each image of `source`, whatever its split, and return their number."""
    about, chosen = Description.load(folder), usable_device(device)
    header = ["path", "label", *class_columns(about.classes, ("path", "label"))]
    if out.exists() and (out.is_dir() or _header_of(out) != header):
        raise UsageError(f"{out} exists, and does not hold earlier predictions of this model. Choose another --out.")
    make_folder(out.parent)
    channels, *size = about.image_shape
    # Each image is used once, so no second copy of it is left on disk.
    settings: Any = {"size": size, "channels": channels, "pixel_cache": False, "old_reading": about.old_reading}
    settings["intensity_range"] = reading.intensity_range or about.intensity_range
    reader = Reader(source, replace(reading, labelled=False, purpose="prediction", **settings))
    splits = {split: reader.read(split) for split in reader.splits or ["train"]}
    for images in splits.values():
        if misfit := objections_to(images).get("intensity_range"):
            # An old model may have learnt from flat images, and then needs them flat.
            if not (about.old_reading and reading.intensity_range):
                raise UsageError(misfit)
            notify(misfit)
    model = Classifier(about.architecture, group_norm=True, pretrained=about.pretrained, tune=about.tune)
    model.load_state_dict(load_file(folder / WEIGHTS))
    model.eval().to(chosen)
    rows = [
        [as_text(name), as_text(_label(chances, about)), *(f"{p:.6f}" for p in chances.tolist())]
        for split, images in splits.items()
        for name, chances in _probabilities(model, images, reader.catalog.splits[split]())
    ]
    with replacing(out) as scratch:
        scratch.touch(0o600)
        write_table(scratch, [header, *rows])
    return len(rows)


def _label(chances: torch.Tensor, about: Description) -> str:
    label = about.task.decided(chances[None]).numpy()
    return "|".join(name for number, name in enumerate(about.classes) if about.task.in_class(label, number)[0])


@torch.no_grad()
def _probabilities(model: Classifier, images: ImageSet, records: Records) -> Iterator[tuple[str, torch.Tensor]]:
    for indices in progress(torch.arange(len(images)).split(_IMAGES_AT_A_TIME), "Predicting"):
        with all_32_bits():  # TF32 would show in the six digits of the table.
            logits = model(images.take(indices).to(model.device))
        chances = model.task.probabilities(logits).cpu()
        yield from zip(map(records.describe, indices.tolist()), chances, strict=True)


def _header_of(file: Path) -> list[str]:
    with file.open(encoding="utf-8", errors="replace", newline="") as content:
        return next(csv.reader([content.readline(2**17).replace("\0", "")]), [])
