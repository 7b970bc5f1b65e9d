"""Following which tensors come from a record, to see what a step keeps, and whether that feeds a later gradient.

This catches mistakes. It cannot follow Python numbers or NumPy arrays.
"""

import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_wgt.errors import UsageError

_WRITES = ("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__")
_SHOWS = ("__reduce_ex__", "__deepcopy__", "__format__", "__repr__")


class Private(torch.Tensor):
    """A tensor that has outlived the call that its record was for. What is made from it is `Private` too."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _SHOWS:  # It is saved and printed as a plain tensor.
                return func(args[0].detach().as_subclass(torch.Tensor), *args[1:], **kwargs)
            result = func(*args, **kwargs)
            sources, results = _flow(name, args, kwargs, result)
            if any(type(source) is cls for source in sources):
                mark_private(results)
        return result


def mark_private(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is torch.Tensor:
            tensor.__class__ = Private


class Trace(TorchFunctionMode):
    """Sees every torch function of one call of the user's step.

    `squeeze()` takes the first axis off a batch of one, which breaks code that was written for larger batches. With
    `keeps_batch_axis` it leaves that axis.
    """

    def __init__(self, *, keeps_batch_axis: bool = False) -> None:
        super().__init__()
        self._keeps_batch_axis, self.has_squeezed, self.has_16_bits = keeps_batch_axis, False, False
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], bool]] = {}

    def note(self, tensor: Any, from_record: bool = True) -> Any:
        if isinstance(tensor, torch.Tensor):
            self._made[id(tensor)] = (weakref.ref(tensor), from_record)
            self.has_16_bits |= tensor.dtype in (torch.bfloat16, torch.float16)
        return tensor

    def is_from_record(self, value: Any) -> bool:
        reference, from_record = self._made.get(id(value), (None, False))
        return from_record and reference is not None and reference() is value

    def kept(self) -> list[torch.Tensor]:
        """The tensors that the call made or changed, and that something still holds."""
        return [tensor for reference, _ in self._made.values() if (tensor := reference()) is not None]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            raise UsageError(
                f"DPSGD cannot let training_step call torch.distributed.{name}: it would send a record's values "
                "without noise. Use self.log or a torchmetrics metric."
            )
        if func is functional.l1_loss and "weight" not in kwargs:  # torch forgets to hand this argument to a mode.
            call = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code is func.__code__)
            kwargs["weight"] = call.f_locals["weight"]
        if name == "squeeze" and len(args) == 1 and not kwargs and self.is_from_record(args[0]) and args[0].ndim:
            self.has_squeezed = True
            args = (args[0], tuple(range(1, args[0].ndim))) if self._keeps_batch_axis else args
        result = self.apply(func, args, kwargs)
        sources, results = _flow(name, args, kwargs, result)
        from_record = any(map(self.is_from_record, sources))
        for tensor in results:
            self.note(tensor, from_record)
        return result

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def graph_holding_no_originals() -> saved_tensors_hooks:
    """The graph saves aliases, so that `Trace.kept` can be asked before the backward pass has freed it."""

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        with torch._C.DisableTorchFunction():
            return tensor.detach(), tensor._version

    def unpack(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
        if saved[0]._version != saved[1]:  # With hooks, torch no longer checks this itself.
            raise RuntimeError("A tensor that the backward pass needs was changed in place.")
        return saved[0]

    return saved_tensors_hooks(pack, unpack)


def _flow(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors whose values the torch function `name` has read, and those that it has made or written to."""
    given = _tensors([*args, *kwargs.values()])
    if given and (name in _WRITES or (name.endswith("_") and not name.endswith("__"))):
        return given, _tensors([given[0], given[0]._base])
    results = [tensor for tensor in _tensors([result]) if not any(tensor is other for other in given)]
    if name.endswith("_like") or name.startswith("new_"):  # These take only a shape, a type and a device.
        return [], results
    return given[:1] if name == "to" or name.endswith("_as") else given, results + _tensors([kwargs.get("out")])


def _tensors(values: list[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found
