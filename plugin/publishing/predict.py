"""A published model's predictions for new images, as a table or as masks."""

import csv
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.problems import some_of
from lightning_wgt.data.readers import dicom
from lightning_wgt.data.readers.catalog import FileRecords, Records
from lightning_wgt.data.reading import Reader
from lightning_wgt.data.subgroups import by_first_spelling
from lightning_wgt.errors import UsageError
from lightning_wgt.files import as_text, class_columns, make_folder, replacing, write_table
from lightning_wgt.publishing import masks
from lightning_wgt.publishing.model_folder import Description
from lightning_wgt.publishing.running import PublishedModel
from lightning_wgt.tasks.names import class_named


def predict(
    folder: Path,
    source: str,
    out: Path,
    reading: ReadOptions,
    *,
    device: str = "auto",
    per: str = "image",
    combine: str = "mean",
    positive: str | None = None,
) -> int:
    """Write a mask for each image of `source`, whatever its split, or a row for each image, patient or series.

    Returns their number.
    """
    model = PublishedModel(folder, device)
    about, first = model.about, ["path"] if per == "image" else [per, "images"]
    first += ["label"] * about.task.gives_classes
    header = [*first, *class_columns(about.classes, first)]
    if about.task.has_masks:
        if per != "image":
            raise UsageError("This model gives a mask for each image, and those cannot be joined. Leave out --per.")
        masks.require_usable(out)
    elif out.exists() and (out.is_dir() or _header_of(out) != header):
        raise UsageError(f"{out} exists, and does not hold earlier predictions of this model. Choose another --out.")
    if (combine == "max" and about.task.activation == "softmax") != (positive is not None):
        raise UsageError("--combine max needs --positive CLASS if each image has one class, and nothing else takes it.")
    looked_for = None if positive is None else about.classes.index(class_named(positive, about.classes, "--positive"))
    make_folder(out.absolute().parent)
    reader = model.reader(source, replace(reading, labelled=False, purpose="prediction"))
    listed = {split: reader.catalog.splits[split]() for split in reader.splits}
    names = [name for records in listed.values() for name in _names(reader, records, per)]
    splits = [(model.read(reader, split), listed[split]) for split in listed]
    if about.task.has_masks:
        return masks.write(model, splits, out)
    chances = torch.cat([model.probabilities(images) for images, _ in splits])
    if per == "image":
        rows = [[as_text(name), *_cells(own, about)] for name, own in zip(names, chances, strict=True)]
    else:
        members = defaultdict[str, list[int]](list)
        for index, name in enumerate(by_first_spelling(names)):
            members[name].append(index)
        rows = [
            [as_text(name), str(len(own)), *_cells(_combined(chances[own], combine, looked_for), about)]
            for name, own in members.items()
        ]
    with replacing(out) as scratch:
        scratch.touch(0o600)
        write_table(scratch, [header, *rows])
    return len(rows)


def _names(reader: Reader, records: Records, per: str) -> list[str]:
    """Of each image's row."""
    images = list(map(records.describe, range(len(records.labels))))
    if per == "image":
        return images
    if not isinstance(records, FileRecords):
        raise UsageError(f"--per {per} needs image files. Give a folder of them, or a manifest.")
    names = reader.patients.as_written(records) if per == "patient" else list(map(_series_of, records.paths))
    if unknown := [image for image, name in zip(images, names, strict=True) if not name]:
        raise UsageError(
            f"The patient of {some_of(unknown)} is unknown. Name the patients in a manifest (--columns.patient), or "
            "by their paths (--patients)."
        )
    return names


def _series_of(path: Path) -> str:
    """A file without DICOM's SeriesInstanceUID belongs to the series of its folder."""
    if path.is_dir():
        return str(path)
    return str((dicom.is_dicom(path) and dicom.header_of(path).get("SeriesInstanceUID")) or path.parent)


def _combined(chances: torch.Tensor, combine: str, positive: int | None) -> torch.Tensor:
    if combine == "mean":
        return chances.mean(dim=0)
    return chances.amax(dim=0) if positive is None else chances[chances[:, positive].argmax()]


def _cells(chances: torch.Tensor, about: Description) -> list[str]:
    if not about.task.gives_classes:
        return [f"{float(chances):.7g}"]
    label = about.task.decided(chances[None]).numpy()
    names = (name for number, name in enumerate(about.classes) if about.task.in_class(label, number)[0])
    return [as_text("|".join(names)), *(f"{p:.6f}" for p in chances.tolist())]


def _header_of(file: Path) -> list[str]:
    with file.open(encoding="utf-8", errors="replace", newline="") as content:
        return next(csv.reader([content.readline(2**17).replace("\0", "")]), [])
