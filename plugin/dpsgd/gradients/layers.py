"""Layers whose gradient for each unit follows from their inputs and output gradients, as in Opacus.

That is much faster than running them with a weight for each unit, which works for every layer.
"""

from typing import Any

import torch
from torch.nn import functional

from lightning_wgt.dpsgd.gradients.weight_gradients import Convolution, of_a_convolution, of_a_product

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSED = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)
ARGUMENTS: dict[Any, tuple[str, ...]] = {
    functional.linear: ("input", "weight", "bias"),
    functional.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
    **dict.fromkeys(_CONVOLUTIONS, ("input", "weight", "bias", "stride", "padding", "dilation", "groups")),
    **dict.fromkeys(
        _TRANSPOSED, ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
    ),
}


class LayerCall:
    """One call of a function in `ARGUMENTS`, with the same weights for all units."""

    def __init__(self, func: Any, arguments: dict[str, Any]) -> None:
        self._func, self._options = func, dict(arguments)
        self.input, self.weight, self.bias = (self._options.pop(name, None) for name in ("input", "weight", "bias"))
        self.found: list[tuple[Any, Any]] = []
        """After the backward pass: the weight and the bias, each with its gradient for each unit."""

    @property
    def has_formula(self) -> bool:
        if self._func is functional.linear:
            return self.weight.ndim == 2
        if self._func is functional.group_norm:
            return self.weight.dtype == torch.float32 and self.input.dtype in (torch.float32, torch.bfloat16)
        return self.input.ndim == self.weight.ndim and not isinstance(self._options.get("padding"), str)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """`inputs` has an axis for the units before the layer's own."""
        leading = inputs.shape[: -1 if self._func is functional.linear else 2]
        inputs, self._units = inputs.flatten(0, len(leading) - 1), len(inputs)
        weight, bias = self.weight.detach(), None if self.bias is None else self.bias.detach()
        if self._func is functional.group_norm:
            inputs, output = self._group_norm(inputs, weight, bias)
        else:
            if inputs.is_cpu and inputs.ndim == 4 and weight.is_contiguous() and weight.numel() > inputs.numel():
                inputs = inputs.clone(memory_format=torch.contiguous_format)  # Or the larger weight would be reordered.
            output = self._func(inputs, weight, bias, **self._options)
            if output.dtype == torch.bfloat16:  # Under autocast this is what the layer saw, at half the memory.
                inputs = inputs.detach().bfloat16()
        if not output.requires_grad:
            # The backward pass must reach the first layer too. From here on, a CPU is faster with channels last.
            layout = torch.channels_last if output.ndim == 4 and output.is_cpu else torch.preserve_format
            output = torch.nn.Parameter(output).clone(memory_format=layout)
        self.input, self._version = inputs.detach(), inputs._version
        output.register_hook(self._backward)
        return output.unflatten(0, leading)

    def _group_norm(self, given: torch.Tensor, weight: Any, bias: Any) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = given.float()
        if inputs.ndim != 4 or not inputs.is_contiguous(memory_format=torch.channels_last) or not inputs.is_cpu:
            inputs = inputs.contiguous()
        sizes: Any = (*inputs.shape[:2], inputs[0, 0].numel(), self._options["num_groups"], self._options["eps"])
        output, *moments = torch.native_group_norm(inputs, weight, bias, *sizes)
        # The graph holds this object through its hook. If this held the graph too, neither would ever be freed.
        self._moments = [moment.detach() for moment in moments]
        return inputs, output.to(given.dtype) if output.is_cpu else output  # Autocast gives 32 bits on a GPU only.

    def _backward(self, backprops: torch.Tensor) -> None:
        if self.input._version != self._version:
            raise TypeError("it changes a layer's input in place")
        inputs, self.input = self.input, None
        if inputs.dtype != torch.bfloat16:
            inputs, backprops = inputs.float(), backprops.float()
        of_bias = _over_positions(backprops)
        if self._func is functional.group_norm:
            mean, scale = (moment.repeat_interleave(len(self.weight) // moment.shape[1], 1) for moment in self._moments)
            of_weight: Any = self._over_records((_over_positions(backprops * inputs) - mean * of_bias) * scale)
        elif self._func is functional.linear:
            by_unit = self._units, len(inputs) // self._units
            of_weight = of_a_product(inputs.unflatten(0, by_unit), backprops.unflatten(0, by_unit), self.weight)
        else:
            layer = Convolution.of(self.weight, self._func in _TRANSPOSED, self._options)
            of_weight = of_a_convolution(layer, inputs, backprops, self._units)
        self.found += [(self.weight, of_weight), (self.bias, self._over_records(of_bias))]

    def _over_records(self, rows: torch.Tensor) -> torch.Tensor:
        is_one_each = len(rows) == self._units
        return rows if is_one_each else rows.unflatten(0, (self._units, -1)).sum(dim=1, dtype=torch.float32)


def _over_positions(maps: torch.Tensor) -> torch.Tensor:
    return maps.sum(dim=tuple(range(2, maps.ndim)), dtype=torch.float32) if maps.ndim > 2 else maps
