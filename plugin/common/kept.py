"""Slow public work, kept on disk so that it is done once."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from lightning_wgt.common.files import write_file


def kept_tensor(file: Path, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    """What `file` holds. If it is missing or damaged, the tensor is made again and written there."""
    with suppress(OSError, SafetensorError, KeyError):
        return load(file.read_bytes())["format 1"]
    tensor = make().contiguous()
    write_file(file, save({"format 1": tensor}))
    return tensor
