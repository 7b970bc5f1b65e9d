"""What Private Evolution asks of a generator."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from lightning_wgt.files import write_file


class Generator:
    """Subclass it and write `random` and `vary`. Samples are the rows of a tensor, and usually images in [0, 1].

    Draw random numbers from torch's, NumPy's or Python's global generator, which a run seeds and restores.
    """

    classes: Sequence[str]
    image_shape: tuple[int, int, int]
    label: int = 0
    """The class of the samples that `vary` is being given."""
    varies_images: bool = True
    """Whether `vary` takes any image, which guided votes need."""
    is_slow: bool = False
    """Populations and releases then default to small sizes."""
    denoises: bool = False
    """Whether a small variation makes an image more natural. With `pretrained`, each image then gets one late on."""

    def prepare(self, classes: Sequence[str], image_shape: tuple[int, int, int], device: torch.device) -> None:
        """Called once, before any budget is spent. Load and check here."""
        self.classes, self.image_shape = classes, image_shape

    def random(self, label: int, n: int) -> torch.Tensor:
        """`n` samples for the class `self.classes[label]`."""
        raise NotImplementedError

    def vary(self, samples: torch.Tensor, scale: float) -> torch.Tensor:
        """One variation of each sample: hardly changed near scale 0, and only loosely related at 1."""
        raise NotImplementedError

    def render(self, samples: torch.Tensor) -> torch.Tensor:
        """The samples as images, if they are something else."""
        return samples


def conform(images: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Public images with the channels and the size of `shape`."""
    if images.shape[1] != shape[0]:
        images = images.mean(dim=1, keepdim=True).expand(-1, shape[0], -1, -1)
    if list(images.shape[2:]) != list(shape[1:]):
        images = torch.nn.functional.interpolate(images, tuple(shape[1:]), mode="bilinear", antialias=True)
    return images.clamp(0, 1)


def kept_tensor(file: Path, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    """What `file` holds. If it is missing or damaged, the tensor is made again and written there."""
    with suppress(OSError, SafetensorError, KeyError):
        return load(file.read_bytes())["format 1"]
    tensor = make().contiguous()
    write_file(file, save({"format 1": tensor}), public=True)
    return tensor
