"""Recording one forward and backward pass, and turning it into a sum of clipped per-record gradients."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_wgt._patching import gradient_hooks_suspended
from lightning_wgt.dpsgd.layers import (
    RowFunction,
    Rows,
    by_autograd,
    free_to_go_channels_last,
    is_torch_s_own,
    row_function,
)
from lightning_wgt.errors import UsageError

_VALUES_IN_A_CHUNK = 2**20


@dataclass
class _Call:
    layer: nn.Module
    function: RowFunction | None
    inputs: torch.Tensor | None
    backprops: torch.Tensor | None = None
    rows: Rows | None = None


class Recording:
    """Hooks on `module` for one batch of `size` records. They are gone after `close`.

    Opacus's own module hooks cannot follow in-place operations, and keep every record's gradient at once. So its
    per-layer formulas are fed from tensor hooks here, a few records at a time, which also stays in the CPU's cache.
    Without `batch_gradient`, the backward pass is spared the parameters' own gradients, which nothing may use.
    """

    def __init__(
        self, module: nn.Module, parameters: Iterable[torch.Tensor], size: int, *, batch_gradient: bool = False
    ) -> None:
        self.parameters = list(parameters)
        self.size = size
        self.widths: list[int] = []
        self._calls: list[_Call] = []
        self._recomputing = False
        self._spoilt: torch.Tensor | None = None
        self._channels_last = free_to_go_channels_last(module)
        self._hidden: list[torch.Tensor] = []
        self._hooks = ExitStack()
        self._hooks.callback(self._reveal)
        # The fallback would run them once for each record, so one with state would carry a record into other rows.
        self._hooks.enter_context(gradient_hooks_suspended(module.parameters()))
        wanted = set(self.parameters)
        for name, layer in module.named_modules():
            own = [parameter for parameter in layer.parameters(recurse=False) if parameter in wanted]
            parametrized = getattr(layer, "parametrizations", None)
            own += [parameter for parameter in parametrized.parameters() if parameter in wanted] if parametrized else []
            if own and "parametrizations" not in name.split("."):
                hook = partial(self._after_forward, name or "the module", own)
                self._hooks.enter_context(layer.register_forward_hook(hook, prepend=True, always_call=True))
                if row_function(layer) is None:
                    self._hooks.enter_context(layer.register_forward_pre_hook(self._set_aside_non_finite))
                elif not batch_gradient and is_torch_s_own(layer):
                    self._hooks.enter_context(layer.register_forward_pre_hook(partial(self._hide, own)))

    def close(self) -> None:
        self._hooks.close()
        self._calls.clear()

    def rows(self, start: int, stop: int) -> Rows:
        """The part that each of these records has in the gradient of the batch's loss."""
        total: Rows = {}
        for call in self._calls:
            if call.rows is not None:
                found = {parameter: rows[start:stop] for parameter, rows in call.rows.items()}
            elif call.function is not None and call.inputs is not None and call.backprops is not None:
                dtype = next(call.layer.parameters()).dtype
                with self._unobserved(), torch.no_grad(), torch.autocast(call.inputs.device.type, enabled=False):
                    found = call.function(
                        call.layer, call.inputs[start:stop].to(dtype), call.backprops[start:stop].to(dtype)
                    )
            else:
                continue
            for parameter, rows in found.items():
                total[parameter] = total[parameter] + rows if parameter in total else rows
        return {parameter: total[parameter] for parameter in self.parameters if parameter in total}

    def add_clipped(self, sums: Rows, scale: float, max_norm: float) -> None:
        """Add each record's gradient, times `scale` and then cut to `max_norm`, to `sums`. A non-finite one is zero."""
        values = sum(parameter.numel() for parameter in self.parameters)
        on_cpu = self.parameters[0].device.type == "cpu"
        chunk = max(4, _VALUES_IN_A_CHUNK * (1 if on_cpu else 128) // values)
        for start in range(0, self.size, chunk):
            found = self.rows(start, start + chunk)
            flat = {parameter: _in_memory_order(rows).float() for parameter, rows in found.items()}
            if not flat:
                return
            norms = torch.stack([rows.norm(dim=1) for rows in flat.values()]).norm(dim=0)
            if self._spoilt is not None:
                norms = norms.masked_fill(self._spoilt[start : start + chunk], torch.nan)
            # The margin covers the rounding of a 32-bit norm.
            factors = (max_norm * (1 - 1e-5) / norms).clamp(max=scale)
            if not (finite := norms.isfinite()).all():
                factors, flat = factors[finite], {parameter: rows[finite] for parameter, rows in flat.items()}
            for parameter, rows in flat.items():
                part = _shaped_like_a_row(factors @ rows, found[parameter])
                sums[parameter] = sums[parameter].add_(part) if parameter in sums else part

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        self._recomputing = True
        try:
            yield
        finally:
            self._recomputing = False

    def _set_aside_non_finite(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Autograd tells records apart by multiplying with zero, through which one record's NaN would reach all."""
        first = inputs[0] if inputs else None
        if not isinstance(first, torch.Tensor) or not first.is_floating_point() or first.shape[:1] != (self.size,):
            return None
        spoilt = ~first.isfinite().reshape(self.size, -1).all(dim=1)
        self._spoilt = spoilt if self._spoilt is None else self._spoilt | spoilt
        clean = first.masked_fill(spoilt.view(-1, *[1] * (first.ndim - 1)), 0)
        return tuple(clean if value is first else value for value in inputs)

    def _hide(self, own: list[torch.Tensor], layer: nn.Module, inputs: Any) -> None:
        if len(inputs) == 1 and not self._recomputing:
            self._hidden = [parameter.requires_grad_(False) for parameter in own if parameter.requires_grad]

    def _reveal(self) -> bool:
        hidden, self._hidden = self._hidden, []
        for parameter in hidden:
            parameter.requires_grad_()
        return bool(hidden)

    def _after_forward(self, name: str, own: list[torch.Tensor], layer: nn.Module, inputs: Any, output: Any) -> Any:
        was_hidden = self._reveal()
        if self._recomputing or not torch.is_grad_enabled():
            return None
        first = output[0] if isinstance(output, tuple) else output
        if was_hidden and isinstance(first, torch.Tensor) and not first.requires_grad:
            # The first layer: the backward pass must still come this far. A CPU is faster with channels last.
            faster = layer in self._channels_last and first.is_cpu and first.ndim == 4
            first = first.requires_grad_().clone(memory_format=torch.channels_last if faster else torch.preserve_format)
        if not isinstance(first, torch.Tensor) or not first.requires_grad:
            return None
        if first.ndim == 0 or len(first) != self.size:
            raise UsageError(
                f"DPSGD clips rows, so each record must be exactly one row, but {name} gave the shape "
                f"{tuple(first.shape)} for {self.size} records. Two views of a record, or crops stacked along the "
                "batch, would make ε false. Keep the batch as the first axis, with one row for each record."
            )
        if first._is_view():  # A later in-place operation would drop a view's hook.
            first = first.clone()
        if first.ndim in (2, 4):
            self.widths.append(first.shape[1])
        function = row_function(layer) if len(inputs) == 1 and not isinstance(output, tuple) else None
        call = _Call(layer, function, inputs[0].detach() if function else None)
        self._calls.append(call)
        edge = None if function else torch.autograd.graph.get_gradient_edge(first)
        first.register_hook(partial(self._on_backward, call, own, edge))
        return (first, *output[1:]) if isinstance(output, tuple) else first

    def _on_backward(self, call: _Call, own: list[torch.Tensor], edge: Any, backprops: torch.Tensor) -> None:
        if self._recomputing:
            return
        if call.backprops is not None:
            raise UsageError("DPSGD needs one backward pass for each batch, so gradient penalties cannot be used.")
        call.backprops = backprops.detach()
        if edge is not None:
            with self._unobserved():
                call.rows = by_autograd(edge, own, call.backprops)
            for rows in call.rows.values() if self.size > 1 else ():
                if not rows.isfinite().reshape(self.size, -1).all(dim=1).any():
                    raise UsageError(
                        f"A value became NaN or infinite inside a {type(call.layer).__name__}, where DPSGD cannot keep "
                        "it to its own record. Check the inputs' range, or lower the learning rate."
                    )


def _memory_order(rows: torch.Tensor) -> list[int]:
    return sorted(range(1, rows.ndim), key=lambda axis: -rows.stride()[axis])


def _in_memory_order(rows: torch.Tensor) -> torch.Tensor:
    """Each row as a vector, without a copy whatever its layout."""
    return rows.permute(0, *_memory_order(rows)).reshape(len(rows), -1)


def _shaped_like_a_row(vector: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    order = _memory_order(rows)
    return vector.view([rows.shape[axis] for axis in order]).permute([order.index(axis) for axis in sorted(order)])
