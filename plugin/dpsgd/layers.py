"""One gradient for each record, for one call of one layer."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

Rows = dict[torch.Tensor, torch.Tensor]
"""For each parameter, its gradient for each record, stacked."""
RowFunction = Callable[[nn.Module, torch.Tensor, torch.Tensor], Rows]

_PATCH_VALUES_IN_THE_CACHE = 2**17
_PER_RECORD_LAYERS = (_ConvNd, nn.Linear, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, _NormBase, nn.PReLU)


def row_function(layer: nn.Module) -> RowFunction | None:
    """How to get rows from a layer's input and its output's gradient, or None if only autograd knows."""
    if not isinstance(layer, _PER_RECORD_LAYERS) or any(True for child in layer.children() for _ in child.parameters()):
        return None
    if "forward" in vars(layer) or not isinstance(layer.weight, nn.Parameter):
        return None
    if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and layer.groups == 1:
        return _by_opacus if isinstance(layer.padding, str) else _by_patches
    opacus_is_right = (
        type(layer) in (nn.Linear, nn.GroupNorm)
        or (type(layer) in (nn.Conv1d, nn.Conv3d) and layer.padding_mode == "zeros" and layer.groups == 1)
        or (type(layer) is nn.LayerNorm and layer.bias is not None)
    )
    return _by_opacus if opacus_is_right else _by_vmap


def free_to_go_channels_last(module: nn.Module) -> set[nn.Module]:
    """Convolutions whose output meets only torch's own layers until it is flattened, so no `view` can mind
    its layout.
    """
    found: set[nn.Module] = set()
    for chain in module.modules():
        if type(chain) is nn.Sequential:
            run = list(itertools.takewhile(is_torch_s_own, chain))
            flattened = next((place for place, layer in enumerate(run) if type(layer) is nn.Flatten), 0)
            found.update(layer for layer in run[:flattened] if type(layer) is nn.Conv2d)
    return found


def is_torch_s_own(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.modules") and not any(True for _ in layer.children())


def _by_opacus(layer: nn.Module, inputs: torch.Tensor, backprops: torch.Tensor) -> Rows:
    if isinstance(layer, _ConvNd):  # Opacus unfolds with strides that assume the default memory layout.
        inputs = inputs.contiguous()
    return GradSampleModule.GRAD_SAMPLERS[type(layer)](layer, [inputs], backprops)


def _by_patches(layer: Any, inputs: torch.Tensor, backprops: torch.Tensor) -> Rows:
    """Opacus's formula for `Conv2d`, with channels last, where patches are copied in long runs."""
    rows: Rows = {}
    slopes = backprops.flatten(2)
    if layer.weight.requires_grad:
        (down, across), (height, width) = layer.padding, layer.kernel_size
        padded = nn.functional.pad(inputs.permute(0, 2, 3, 1), (0, 0, across, across, down, down))
        record, line, pixel, channel = padded.stride()
        steps = [
            length * step
            for steps in (layer.stride, layer.dilation)
            for length, step in zip((line, pixel), steps, strict=True)
        ]
        patches = padded.as_strided(
            (len(inputs), *backprops.shape[2:], height, width, layer.in_channels), (record, *steps, channel)
        )
        product = slopes.new_empty(len(inputs), layer.out_channels, layer.weight[0].numel())
        records = max(1, _PATCH_VALUES_IN_THE_CACHE // patches[0].numel()) if inputs.is_cpu else len(inputs)
        for left, right, out in zip(*(part.split(records) for part in (slopes, patches, product)), strict=True):
            torch.bmm(left, right.reshape(len(right), slopes.shape[2], -1), out=out)
        rows[layer.weight] = product.unflatten(2, (height, width, -1)).permute(0, 1, 4, 2, 3)
    if layer.bias is not None and layer.bias.requires_grad:
        rows[layer.bias] = slopes.sum(dim=2)
    return rows


def _by_vmap(layer: nn.Module, inputs: torch.Tensor, backprops: torch.Tensor) -> Rows:
    own = {name: parameter for name, parameter in layer.named_parameters(recurse=False) if parameter.requires_grad}

    def pairing(parameters: dict[str, Any], record: torch.Tensor, backprop: torch.Tensor) -> torch.Tensor:
        return (torch.func.functional_call(layer, parameters, record[None]) * backprop).sum()

    values = {name: parameter.detach() for name, parameter in own.items()}
    rows = torch.vmap(torch.func.grad(pairing), in_dims=(None, 0, 0))(values, inputs, backprops)
    return {own[name]: value for name, value in rows.items()}


def by_autograd(output: Any, parameters: list[torch.Tensor], backprops: torch.Tensor) -> Rows:
    """One backward pass for each record, from the layer's output to its own parameters. Slow, but general."""
    found = []
    for record in range(len(backprops)):
        alone = torch.zeros_like(backprops)
        alone[record] = backprops[record]
        found.append(torch.autograd.grad([output], parameters, [alone], retain_graph=True, allow_unused=True))
    columns = zip(parameters, zip(*found, strict=True), strict=True)
    return {parameter: torch.stack(column) for parameter, column in columns if column[0] is not None}
