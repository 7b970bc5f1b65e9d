"""Low-rank adapters (LoRA, Hu et al. 2022): a small trained detour around each frozen layer."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

_RANK = 4


def add_adapters(network: nn.Module, run: Callable[[], Any]) -> None:
    """Give one to each linear layer and plain convolution in the later half. They start at zero, and change nothing.

    `run` passes an image through the network, which shows the layers that it calls.
    """
    layers: list[Any] = [
        layer
        for layer in network.modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    called: set[nn.Module] = set()
    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        run()
    for layer in layers[len(layers) // 2 :]:
        outputs, inputs = layer.weight.shape[:2]
        down: Any = nn.Linear(inputs, _RANK, bias=False)
        up: Any = nn.Linear(_RANK, outputs, bias=False)
        if type(layer) is nn.Conv2d:
            form = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation")}
            down, up = nn.Conv2d(inputs, _RANK, bias=False, **form), nn.Conv2d(_RANK, outputs, 1, bias=False)
        nn.init.zeros_(up.weight)
        if layer in called or type(layer) is nn.Conv2d:
            layer.adapter = nn.Sequential(down, up)
            layer.register_forward_hook(_add_detour)
        else:
            layer.adapter, layer.__class__ = nn.Sequential(down, up), _MergedLinear


def _add_detour(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output + layer.adapter(inputs[0])


class _MergedLinear(nn.Linear):
    """A layer that is never called, because its model reads the weight, as the attention of EVA and SwinV2 does."""

    adapter: Any

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return self._parameters["weight"] + self.adapter[1].weight @ self.adapter[0].weight

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}uses_adapter"] = torch.tensor(True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Weights without the mark were trained while this adapter had no effect. DP-SGD's noise has moved it even so.
        if not state_dict.pop(f"{prefix}uses_adapter", False) and (up := f"{prefix}adapter.1.weight") in state_dict:
            state_dict[up] = torch.zeros_like(state_dict[up])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
