"""Layers whose gradient for each unit follows from their inputs and output gradients, as in Opacus.

That is much faster than running them with a weight for each unit, which works for every layer.
"""

from typing import Any

import torch
from torch.nn import functional
from torch.nn.grad import conv3d_weight
from torch.nn.modules.utils import _pair

from lightning_wgt.dpsgd.clipping import Factored

ARGUMENTS: dict[Any, tuple[str, ...]] = {
    functional.linear: ("input", "weight", "bias"),
    functional.conv2d: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    functional.conv3d: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    functional.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
}
_PATCH_VALUES_IN_THE_CACHE = 2**18


class LayerCall:
    """One call of a function in `ARGUMENTS`, with the same weights for all units."""

    def __init__(self, func: Any, arguments: dict[str, Any]) -> None:
        self._func, self._options = func, dict(arguments)
        self.input, self.weight, self.bias = (self._options.pop(name, None) for name in ("input", "weight", "bias"))
        self.found: list[tuple[Any, Any]] = []
        """After the backward pass: the weight and the bias, each with its gradient for each unit."""

    @property
    def has_formula(self) -> bool:
        if self._func in (functional.conv2d, functional.conv3d):
            is_plain = self._options.get("groups", 1) == 1 and not isinstance(self._options.get("padding"), str)
            return is_plain and self.input.ndim == self.weight.ndim
        return self.weight.ndim == 2 if self._func is functional.linear else self.input.dtype == torch.float32

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """`inputs` has an axis for the units before the layer's own."""
        leading = inputs.shape[: -1 if self._func is functional.linear else 2]
        inputs, self._units = inputs.flatten(0, len(leading) - 1), len(inputs)
        weight, bias = self.weight.detach(), None if self.bias is None else self.bias.detach()
        if self._func is functional.group_norm:
            if inputs.ndim != 4 or not inputs.is_contiguous(memory_format=torch.channels_last) or not inputs.is_cpu:
                inputs = inputs.contiguous()
            sizes: Any = (*inputs.shape[:2], inputs[0, 0].numel(), self._options["num_groups"], self._options["eps"])
            output, *moments = torch.native_group_norm(inputs, weight, bias, *sizes)
            # The graph holds this object through its hook. If this held the graph too, neither would ever be freed.
            self._moments = [moment.detach() for moment in moments]
        else:
            output = self._func(inputs, weight, bias, **self._options)
        if not output.requires_grad:
            # The backward pass must reach the first layer too. From here on, a CPU is faster with channels last.
            layout = torch.channels_last if output.ndim == 4 and output.is_cpu else torch.preserve_format
            output = torch.nn.Parameter(output).clone(memory_format=layout)
        self.input, self._version = inputs.detach(), inputs._version
        output.register_hook(self._backward)
        return output.unflatten(0, leading)

    def _backward(self, backprops: torch.Tensor) -> None:
        if self.input._version != self._version:
            raise TypeError("it changes a layer's input in place")
        channels, inputs = len(self.weight), self.input.float()
        as_given, backprops = backprops, backprops.float().movedim(1, -1).reshape(len(inputs), -1, channels)
        of_bias = backprops.sum(dim=1)
        if self._func is functional.group_norm:
            mean, scale = (moment.repeat_interleave(channels // moment.shape[1], dim=1) for moment in self._moments)
            paired = (backprops * inputs.movedim(1, -1).reshape(backprops.shape)).sum(dim=1)
            of_weight: Any = ((paired - mean * of_bias) * scale).view(self._units, -1, channels).sum(dim=1)
        elif self._func is functional.conv3d:
            # A volume's patches would take 27 times its memory, and one unit alone keeps the kernel busy.
            pairs = zip(inputs.chunk(self._units), as_given.float().chunk(self._units), strict=True)
            of_weight = torch.stack(
                [conv3d_weight(own, self.weight.shape, back, **self._options) for own, back in pairs]
            )
        else:
            patches = inputs if self._func is functional.linear else self._patches(inputs)
            of_weight = self._product(
                patches.unflatten(0, (self._units, -1)), backprops.reshape(self._units, -1, channels)
            )
        self.found += [(self.weight, of_weight), (self.bias, of_bias.view(self._units, -1, channels).sum(dim=1))]
        self.input = None

    def _patches(self, inputs: torch.Tensor) -> torch.Tensor:
        """A view of what the kernel covers at each position, with channels last, so that it is copied in long runs."""
        stride, padding, dilation = (
            _pair(self._options.get(name, default))
            for name, default in (("stride", 1), ("padding", 0), ("dilation", 1))
        )
        patches = functional.pad(inputs.movedim(1, -1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
        for axis, side in enumerate(self.weight.shape[2:]):
            patches = patches.unfold(1 + axis, dilation[axis] * (side - 1) + 1, stride[axis])[..., :: dilation[axis]]
        return patches.movedim(3, -1)

    def _product(self, patches: torch.Tensor, backprops: torch.Tensor) -> torch.Tensor | Factored:
        (units, positions, fan_out), fan_in = backprops.shape, self.weight[0].numel()
        channel_axes = (-1, -3) if self.weight.ndim == 4 else (-1, -1)
        if positions * (fan_in + fan_out) <= fan_in * fan_out:
            return Factored(patches.movedim(*channel_axes).reshape(units, positions, fan_in), backprops)
        product = backprops.new_empty(units, fan_out, fan_in)
        step = max(1, _PATCH_VALUES_IN_THE_CACHE // (positions * fan_in)) if patches.is_cpu else units
        for left, right, out in zip(backprops.mT.split(step), patches.split(step), product.split(step), strict=True):
            torch.bmm(left, right.reshape(-1, positions, fan_in), out=out)
        return product.unflatten(2, (*self.weight.shape[2:], -1)).movedim(*channel_axes)
