"""A published model's predictions for new images, as a table or as masks."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from lightning_wgt.console import progress
from lightning_wgt.data.framing import FramingStep
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.objections import objections_to
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.readers.catalog import Records
from lightning_wgt.data.reading import Reader
from lightning_wgt.devices import all_32_bits, usable_device
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import as_text, class_columns, make_folder, replacing, write_table
from lightning_wgt.models.for_tasks import module_for
from lightning_wgt.publishing import masks
from lightning_wgt.publishing.export import ONNX, runner_of
from lightning_wgt.publishing.model_folder import WEIGHTS, Description

_IMAGES_AT_A_TIME = 32
Network = Callable[[torch.Tensor], torch.Tensor]


def predict(folder: Path, source: str, out: Path, reading: ReadOptions, *, device: str = "auto") -> int:
    """Write a row or a mask for each image of `source`, whatever its split, and return their number."""
    about, chosen = Description.load(folder), usable_device(device)
    network = _network(folder, about, chosen)
    first = ("path", "label") if about.task.gives_classes else ("path",)
    header = [*first, *class_columns(about.classes, first)]
    if about.task.has_masks:
        masks.require_usable(out)
    elif out.exists() and (out.is_dir() or _header_of(out) != header):
        raise UsageError(f"{out} exists, and does not hold earlier predictions of this model. Choose another --out.")
    make_folder(out.absolute().parent)
    channels, *size = about.image_shape
    # Each image is used once, so no second copy of it is left on disk.
    settings: Any = {
        "size": size,
        "channels": channels if len(size) == 2 else None,
        "pixel_cache": False,
        "old_reading": about.old_reading,
    }
    settings["joins_channels"] = len(size) == 3 and channels > 1
    settings["framing"] = tuple(FramingStep(*step) for step in about.framing)
    settings["intensity_range"] = reading.intensity_range or about.intensity_range
    reader = Reader(source, replace(reading, labelled=False, purpose="prediction", **settings))
    splits = {split: reader.read(split) for split in reader.splits or ["train"]}
    for images in splits.values():
        if images.image_shape[0] != channels:
            raise UsageError(
                f"The model takes {channels} channels, and the volumes of {source} have {images.image_shape[0]}."
            )
        if misfit := objections_to(images).get("intensity_range"):
            # An old model may have learnt from flat images, and then needs them flat.
            if not (about.old_reading and reading.intensity_range):
                raise UsageError(misfit)
            notify(misfit)
    if about.task.has_masks:
        return masks.write(
            network, about, [(own, reader.catalog.splits[split]()) for split, own in splits.items()], out
        )
    rows = [
        [as_text(name), *_cells(chances, about)]
        for split, images in splits.items()
        for name, chances in _probabilities(network, about, images, reader.catalog.splits[split]())
    ]
    with replacing(out) as scratch:
        scratch.touch(0o600)
        write_table(scratch, [header, *rows])
    return len(rows)


def _cells(chances: torch.Tensor, about: Description) -> list[str]:
    if not about.task.gives_classes:
        return [f"{float(chances):.7g}"]
    label = about.task.decided(chances[None]).numpy()
    names = (name for number, name in enumerate(about.classes) if about.task.in_class(label, number)[0])
    return [as_text("|".join(names)), *(f"{p:.6f}" for p in chances.tolist())]


def _network(folder: Path, about: Description, device: torch.device) -> Network:
    """Nothing in the folder can name code to run: a user's own model is read from its ONNX file alone."""
    if not about.is_preprocessing_known:
        raise UsageError(
            f"The model {folder} does not say how a file becomes its input, because its owner's preprocessing could "
            "not be followed. Prepare the images as they did, and run the exported model as its card shows."
        )
    if about.architecture is not None:
        model = module_for(about.task)(
            about.architecture, group_norm=True, pretrained=about.pretrained, tune=about.tune
        )
        model.load_state_dict(load_file(folder / WEIGHTS))
        model.eval().to(device)
        return lambda images: model(images.to(device))
    if not (folder / ONNX).exists():
        raise UsageError(f"{folder} has no {ONNX}, so its weights can be used only with its owner's own module.")
    try:
        return runner_of((folder / ONNX).read_bytes(), device.type)
    except Exception as error:  # onnxruntime raises many unrelated types.
        raise UsageError(f"{folder / ONNX} cannot be run: {error}") from error


@torch.no_grad()
def _probabilities(
    network: Network, about: Description, images: ImageSet, records: Records
) -> Iterator[tuple[str, torch.Tensor]]:
    for indices in progress(
        torch.arange(len(images)).split(_IMAGES_AT_A_TIME if len(images.image_shape) == 3 else 1), "Predicting"
    ):
        with all_32_bits():  # TF32 would show in the six digits of the table.
            chances = about.task.probabilities(network(images.take(indices))).cpu()
        yield from zip(map(records.describe, indices.tolist()), chances, strict=True)


def _header_of(file: Path) -> list[str]:
    with file.open(encoding="utf-8", errors="replace", newline="") as content:
        return next(csv.reader([content.readline(2**17).replace("\0", "")]), [])
