"""Low-rank adapters (LoRA, Hu et al. 2022): a small trained detour around each frozen layer."""

from typing import Any

import torch
from torch import nn

_RANK = 4


def add_adapters(network: nn.Module) -> None:
    """Give one to each linear layer and plain convolution in the later half. They start at zero, and change nothing."""
    layers: list[Any] = [
        layer
        for layer in network.modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    for layer in layers[len(layers) // 2 :]:
        outputs, inputs = layer.weight.shape[:2]
        down: Any = nn.Linear(inputs, _RANK, bias=False)
        up: Any = nn.Linear(_RANK, outputs, bias=False)
        if type(layer) is nn.Conv2d:
            form = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation")}
            down, up = nn.Conv2d(inputs, _RANK, bias=False, **form), nn.Conv2d(_RANK, outputs, 1, bias=False)
        nn.init.zeros_(up.weight)
        layer.adapter = nn.Sequential(down, up)
        layer.register_forward_hook(_add_detour)


def _add_detour(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output + layer.adapter(inputs[0])
