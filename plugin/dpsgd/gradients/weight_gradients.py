"""The gradient of a linear or convolutional layer's weight for each unit, in the way that is fastest for its shapes."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from lightning_wgt.dpsgd.clipping import Factored

_PATCH_VALUES_AT_A_TIME = {"cpu": 2**18, "other": 2**27}
_MOST_POSITIONS_FOR_PATCHES = 64
"""On larger maps, the CPU's kernel for convolutions is faster than copying patches and multiplying them."""
_CHANNELS_IN_A_REGISTER, _FEW_CHANNELS = 16, 3


class Convolution(NamedTuple):
    weight: torch.Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @classmethod
    def of(cls, weight: torch.Tensor, transposed: bool, options: dict[str, Any]) -> "Convolution":
        def for_each_axis(name: str, default: int) -> list[int]:
            given = options.get(name, default)
            values = list(given) if isinstance(given, tuple | list) else [given]
            return values * ((weight.ndim - 2) // len(values))

        steps = for_each_axis("stride", 1), for_each_axis("padding", 0), for_each_axis("dilation", 1)
        return cls(weight, *steps, transposed, for_each_axis("output_padding", 0), options.get("groups", 1))


def of_a_convolution(
    layer: Convolution, inputs: torch.Tensor, backprops: torch.Tensor, units: int
) -> torch.Tensor | Factored:
    positions, is_pointwise = backprops[:, 0].numel() // units, math.prod(layer.weight.shape[2:]) == 1
    # A volume's patches would take 27 times its memory.
    is_flat = inputs.ndim < 5 and (not inputs.is_cpu or inputs.shape[1] <= _FEW_CHANNELS)
    suits_patches = is_pointwise or is_flat or positions <= _MOST_POSITIONS_FOR_PATCHES
    if layer.transposed or layer.groups > 1 or not suits_patches:
        return _as_groups(layer, inputs, backprops, units)
    backprops = backprops.movedim(1, -1).reshape(units, positions, -1)
    return of_a_product(_patches(layer, inputs).unflatten(0, (units, -1)), backprops, layer.weight)


def _as_groups(layer: Convolution, inputs: torch.Tensor, backprops: torch.Tensor, units: int) -> torch.Tensor:
    """The units side by side are the groups of one wide convolution, whose weight has a part for each."""
    # The CPU's kernels for volumes fill up narrow groups with zeros, unless the channels come last.
    is_narrow = inputs.is_cpu and inputs.ndim == 5 and layer.weight.shape[1] < _CHANNELS_IN_A_REGISTER

    def side_by_side(maps: torch.Tensor) -> torch.Tensor:
        maps = maps.unflatten(0, (units, -1)).transpose(0, 1)
        if is_narrow:
            return maps.movedim((1, 2), (-2, -1)).contiguous().flatten(-2).movedim(-1, 1)
        return maps.contiguous().flatten(1, 2)

    weight = inputs.new_empty(units * len(layer.weight), *layer.weight.shape[1:])  # Only its shape is read.
    options = layer._replace(groups=units * layer.groups)[1:]
    found = torch.ops.aten.convolution_backward(
        side_by_side(backprops), side_by_side(inputs), weight, None, *options, [False, True, False]
    )
    return found[1].unflatten(0, (units, -1))


def _patches(layer: Convolution, inputs: torch.Tensor) -> torch.Tensor:
    """A view of what the kernel covers at each position: (records, *positions, channels, *kernel)."""
    patches = inputs.movedim(1, -1)
    if any(layer.padding):
        patches = functional.pad(patches, [0, 0, *(side for side in layer.padding[::-1] for _ in range(2))])
    for axis, (side, stride, gap) in enumerate(zip(layer.weight.shape[2:], layer.stride, layer.dilation, strict=True)):
        patches = patches.unfold(1 + axis, gap * (side - 1) + 1, stride)[..., ::gap]
    return patches


def of_a_product(inputs: torch.Tensor, backprops: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | Factored:
    """`backprops` are (units, positions, fan-out), and `inputs` end with the axes of one row of `weight`."""
    (units, positions, fan_out), fan_in = backprops.shape, weight[0].numel()
    # On a GPU the smaller form is the faster. A CPU also pays for a ghost norm's products in 64 bits.
    dearness = 3 + positions / 10 if inputs.is_cpu else 1
    if dearness * positions * (fan_in + fan_out) <= fan_in * fan_out:
        dtype = torch.float32 if inputs.is_cpu else inputs.dtype
        return Factored(inputs.to(dtype), backprops.to(dtype), weight.ndim - 2)
    # Patches are copied in the order that has the longest runs: along the channels, or else along the image.
    by_rows, axes = weight.ndim > 2 and weight.shape[1] <= _FEW_CHANNELS, tuple(range(1 - weight.ndim, 0))
    inputs = inputs.movedim(axes, tuple(range(1, weight.ndim))) if by_rows else inputs.movedim(axes[0], -1)
    product = backprops.new_empty(units, fan_out, fan_in)
    room = _PATCH_VALUES_AT_A_TIME["cpu" if inputs.is_cpu else "other"]
    step = units if inputs.is_contiguous() else max(1, room // (positions * fan_in))
    for left, right, out in zip(backprops.mT.split(step), inputs.split(step), product.split(step), strict=True):
        patches = right.reshape(-1, fan_in, positions).mT if by_rows else right.reshape(-1, positions, fan_in)
        torch.bmm(left, patches, out=out)
    if by_rows:
        return product.view(units, *weight.shape)
    return product.unflatten(2, (*weight.shape[2:], -1)).movedim(-1, 2)
