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

    A generator never sees a private image.

    Attributes:
        classes: The class names.
        image_shape: The channels, height and width of the release.
        label: The class of the samples that `vary` is being given.
        varies_images: Whether `vary` takes any image, which guided votes need. True by default.
        is_slow: Set it to make populations and releases default to small sizes.
        denoises: Set it if a small variation makes an image more natural. With `pretrained`, each image then gets one
            late on.
    """

    classes: Sequence[str]
    image_shape: tuple[int, int, int]
    label: int = 0
    varies_images: bool = True
    is_slow: bool = False
    denoises: bool = False

    def prepare(self, classes: Sequence[str], image_shape: tuple[int, int, int], device: torch.device) -> None:
        """Called once, before any budget is spent. Load and check here."""
        self.classes, self.image_shape = classes, image_shape

    def random(self, label: int, n: int) -> torch.Tensor:
        """Give `n` samples for the class `self.classes[label]`."""
        raise NotImplementedError

    def vary(self, samples: torch.Tensor, scale: float) -> torch.Tensor:
        """One variation of each of the `samples`: hardly changed near `scale` 0, and only loosely related at 1."""
        raise NotImplementedError

    def render(self, samples: torch.Tensor) -> torch.Tensor:
        """Turn the `samples` into images, if they are something else."""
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
