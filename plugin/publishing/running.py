"""Running a published model on the images of a source, which are read as its training images were."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from lightning_wgt.console import progress
from lightning_wgt.data.decoder import report
from lightning_wgt.data.decoding import decode_all
from lightning_wgt.data.framing import FramingStep
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.patches import by_windows
from lightning_wgt.data.pixels import misfit
from lightning_wgt.data.readers.catalog import UNLABELLED
from lightning_wgt.data.reading import Reader
from lightning_wgt.devices import all_32_bits, usable_device
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.models.for_tasks import module_for
from lightning_wgt.publishing.export import ONNX, runner_of
from lightning_wgt.publishing.model_folder import WEIGHTS, Description

_IMAGES_AT_A_TIME = 32
Network = Callable[[torch.Tensor], torch.Tensor]


class PublishedModel:
    def __init__(self, folder: Path, device: str = "auto") -> None:
        self.about = Description.load(folder)
        self._network = _network(folder, self.about, usable_device(device))

    def reader(self, source: str, reading: ReadOptions) -> Reader:
        about, (channels, *size) = self.about, self.about.image_shape
        settings: Any = {
            "size": size,
            "channels": channels if len(size) == 2 else None,
            "joins_channels": len(size) == 3 and channels > 1,
            "framing": tuple(FramingStep(*step) for step in about.framing),
            "intensity_range": reading.intensity_range or about.intensity_range,
            "old_reading": about.old_reading,
            "pixel_cache": False,  # Each image is used once, so no second copy of it is left on disk.
        }
        self._has_given_range = reading.intensity_range is not None
        if not (reader := Reader(source, replace(reading, **settings))).splits:
            raise UsageError(f"{source} holds no images. Check that it is the right source.")
        return reader

    def read(self, reader: Reader, split: str) -> ImageSet:
        """Without their labels."""
        records, channels = reader.catalog.splits[split](), self.about.image_shape[0]
        pixels, facts = decode_all(records, reader.options, reader.origin(split))
        report(facts, f"the images of {reader.name}", reader.options)
        if facts[0].channels != channels:
            raise UsageError(
                f"The model takes {channels} channels, and the volumes of {reader.name} have {facts[0].channels}."
            )
        looks = ((records.describe(index), own.is_deep, own.look) for index, own in enumerate(facts) if own.look)
        if objection := misfit(looks, reader.options.intensity_range):
            # An old model may have learnt from flat images, and then needs them flat.
            if not (self.about.old_reading and self._has_given_range):
                raise UsageError(objection)
            notify(objection)
        return ImageSet(pixels, np.zeros(len(facts), np.int64), [UNLABELLED])

    def logits(self, images: ImageSet) -> Iterator[torch.Tensor]:
        """Of each image in turn."""
        is_light = len(images.image_shape) == 3 and not self.about.task.has_masks
        for indices in progress(torch.arange(len(images)).split(_IMAGES_AT_A_TIME if is_light else 1), "Predicting"):
            with torch.no_grad(), all_32_bits():  # TF32 would show in the six digits of a table.
                logits = by_windows(self._network, images.take(indices), self.about.patch).cpu()
            yield from logits

    def probabilities(self, images: ImageSet) -> torch.Tensor:
        return self.about.task.probabilities(torch.stack(list(self.logits(images))))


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
