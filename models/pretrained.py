"""Pretrained networks: their one loader, which unpickles nothing but tensors, and their one wrapper."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn

from lightning_wgt.devices import sent_to
from lightning_wgt.errors import UsageError
from lightning_wgt.files import checksum_of

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
WeightsFile = str | os.PathLike[str]


class WeightsUnavailableError(UsageError):
    """A download failed, as it does on a machine without the internet."""


class Loaded(NamedTuple):
    """A network without its classifier, and the form in which it expects its images."""

    name: str
    network: Any
    side: int
    mean: Sequence[float]
    std: Sequence[float]
    checksum: str = ""
    """The SHA-256 of the weights' file, if they came from a single one."""


class Pretrained(nn.Module):
    """Maps grey or colour images in [0, 1], of any size, to the network's features. No image affects another's."""

    def __init__(self, loaded: Loaded) -> None:
        super().__init__()
        self.name, self.side, self.checksum = loaded.name, loaded.side, loaded.checksum
        self.network: Any = loaded.network.eval()
        self._normalisation = [loaded.mean, loaded.std]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.output_at(images, self.side)

    def output_at(self, images: torch.Tensor, side: int) -> torch.Tensor:
        output = self.network(self.prepared(images, side))
        if isinstance(output, torch.Tensor):
            return output
        summary = getattr(output, "pooler_output", None)  # A Hugging Face model gives several outputs.
        return output.last_hidden_state.mean(dim=1) if summary is None else summary

    def prepared(self, images: torch.Tensor, side: int) -> torch.Tensor:
        if images.shape[2:] != (side, side):
            images = nn.functional.interpolate(images, (side, side), mode="bilinear", antialias=True)
        mean, std = sent_to(torch.tensor(self._normalisation, dtype=images.dtype), images.device).view(2, -1, 1, 1)
        return (images - mean) / std


def backbone_for(architecture: str) -> str:
    """The default architecture, `"cnn"`, has no public weights, and so stands for the default backbone."""
    return DEFAULT_BACKBONE if architecture == "cnn" else architecture


def read_weights(path: WeightsFile) -> dict[str, torch.Tensor]:
    return load_file(path) if str(path).endswith(".safetensors") else torch.load(path, "cpu", weights_only=True)


def load_timm(name: str, weights: WeightsFile | None = None, *, option: str = "weights=", **settings: Any) -> Loaded:
    """timm's model `name`, built with `settings`. `option` is how the user would name a local file of `weights`."""
    import timm

    name = name.removeprefix("timm/")
    if weights is not None and not Path(weights).is_file():
        raise UsageError(f"The weights {weights} do not exist. Check the path.")
    file = Path(weights or _downloaded(name, option))
    try:
        overlay = {"state_dict": read_weights(file) or {"nothing": torch.zeros(())}}
        network: Any = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **settings)
    except Exception as error:  # Readers of weights raise many unrelated types.
        raise UsageError(f"{file} does not hold the weights of {name}: {str(error)[:200]}") from error
    del network.pretrained_cfg["state_dict"]
    return without_classifier(name, network, checksum_of(file))


def without_classifier(name: str, network: Any, checksum: str = "") -> Loaded:
    """For a timm model."""
    if hasattr(network, "reset_classifier"):  # The encoders of language models have none.
        network.reset_classifier(0)
    config = network.pretrained_cfg
    return Loaded(name, network, config["input_size"][-1], config["mean"], config["std"], checksum)


def load_by_name(name: str) -> Loaded:
    """A timm or Hugging Face vision model, by its name or its folder."""
    import timm

    if timm.is_model(name.removeprefix("timm/")):
        return load_timm(name, option="its folder in place of the name")
    if (config := Path(name, "config.json")).is_file() and "architecture" in json.loads(config.read_bytes()):
        return without_classifier(name, timm.create_model(f"local-dir:{name}", pretrained=True))
    from transformers import AutoImageProcessor, AutoModel

    processor, network = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name, use_safetensors=True)
    sizes = dict(getattr(processor, "crop_size", None) or processor.size)
    side = sizes.get("height") or sizes["shortest_edge"]
    return Loaded(name, getattr(network, "vision_model", network), side, processor.image_mean, processor.image_std)


def _downloaded(name: str, option: str) -> str:
    import timm
    from huggingface_hub import hf_hub_download

    try:
        config: Any = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UsageError(f"timm has no weights called {name!r}: {error}") from error
    if not (config and config.hf_hub_id):
        raise UsageError(
            f"timm has no pretrained weights for {name} on its hub. Choose another model, or give {option}."
        )
    file = config.hf_hub_filename or "model.safetensors"
    try:
        return hf_hub_download(config.hf_hub_id, file)
    except Exception as error:  # The hub's client raises many unrelated types.
        raise WeightsUnavailableError(
            f"The weights of {name} could not be downloaded ({type(error).__name__}). On a connected machine, fetch "
            f"{file} of {config.hf_hub_id} from Hugging Face, carry it over, and give it as {option}."
        ) from error
