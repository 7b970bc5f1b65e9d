"""Large matrix products on the CPU. torch gives them to MKL, which has half of oneDNN's speed on AMD's processors."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_FEWEST_PRODUCTS = 2**22
"""For smaller matrices, compiling oneDNN's kernel would take longer than it saves."""


class ProductsByOneDNN(TorchDispatchMode):
    """The results are the same but for rounding. Every operation passes Python, so it only pays for large networks."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (_aten.mm.default, _aten.addmm.default) and not kwargs:
            *bias, inputs, columns = args
            found = _linear(inputs, columns.T, *bias)
        else:  # Below autograd, as within an operator, a linear layer arrives whole.
            found = _linear(*args) if func is _aten.linear.default and not kwargs else None
        return func(*args, **kwargs or {}) if found is None else found


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.ndim > 1 and weight.ndim == 2
    fits = bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous())
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if is_plain and fits and has_both and inputs.numel() * len(weight) >= _FEWEST_PRODUCTS:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return None
