"""Scalars and pictures for whatever loggers a Trainer has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from PIL import Image

from lightning_wgt.data.pictures import as_png
from lightning_wgt.files import write_file


def log_scalars(trainer: L.Trainer, prefix: str, values: Mapping[str, Any], step: int | None = None) -> None:
    """Log every number in the nested `values`. Nothing is synced between ranks."""
    flat = _numbers(prefix, values)
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in flat.items()})
    for logger in trainer.loggers:
        logger.log_metrics(flat, trainer.global_step if step is None else step)


def _numbers(prefix: str, values: Mapping[str, Any]) -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= _numbers(f"{prefix}/{name}", value)
        elif isinstance(value, int | float):
            flat[f"{prefix}/{name}"] = float(value)
    return flat


def log_picture(trainer: L.Trainer, name: str, picture: Image.Image, *, private: bool, step: int | None = None) -> None:
    """Write a PNG beside the logs, and pass it to loggers that show pictures.

    A picture of private images has that in its name, and never goes to a logger that uploads.
    """
    name = f"PRIVATE/{name}" if private else name
    suffix = ("" if step is None else f"-{step}") + (f"-rank{trainer.global_rank}" if trainer.global_rank else "")
    step = trainer.global_step if step is None else step
    if not trainer.loggers:
        return
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            experiment = getattr(logger, "experiment", None)
            if type(experiment).__name__ == "SummaryWriter":
                experiment.add_image(name, np.asarray(picture), step, dataformats="HWC")  # type: ignore[union-attr]
            elif hasattr(logger, "log_image") and not private:
                logger.log_image(name, [picture], step)
    folder = (trainer.loggers[0].log_dir if trainer.is_global_zero else None) or trainer.default_root_dir
    if "://" not in str(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_file(Path(folder, f"{name.replace('/', '-')}{suffix}.png"), as_png(picture))
