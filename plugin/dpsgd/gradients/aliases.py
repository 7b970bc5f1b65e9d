"""Noticing a write in place that would reach other tensors under vmap than in the loop.

Whether `reshape` and its kin copy or share memory depends on the order in which the values lie, and under vmap that
order is another. So after a write to either side of such a call, the other side must not be read any more.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_batchedtensor

_MAY_COPY = ("view", "view_as", "reshape", "reshape_as", "flatten", "contiguous")


@dataclass
class _Memory:
    """Tensors with the same one surely share their values. With the same `writes` they may."""

    writes: list[None] = field(default_factory=list)
    known_writes: int = 0


def call_following_writes(func: Any, args: Any, kwargs: dict[str, Any], operands: list[torch.Tensor]) -> Any:
    """`operands` are the tensors among the arguments that differ between units."""
    source = operands[0]
    values = get_unwrapped(source)
    version, result = values._version, func(*args, **kwargs)
    results = [t for t in (result if isinstance(result, (tuple, list)) else [result]) if isinstance(t, torch.Tensor)]
    has_written = values._version != version
    for operand in operands if results or has_written else ():
        require_current(operand)
    if has_written:
        memory = _memory_of(source)
        memory.writes.append(None)
        memory.known_writes += 1
    elif func.__name__ in _MAY_COPY:
        result, memory = result[...] if result is source else result, _memory_of(source)
        vars(result)["_memory"] = _Memory(memory.writes, memory.known_writes)
    else:
        for item in results:
            if is_batchedtensor(item) and torch._C._is_alias_of(get_unwrapped(item), values):  # type: ignore[attr-defined]
                vars(item)["_memory"] = _memory_of(source)
    return result


def require_current(tensor: torch.Tensor) -> None:
    if (memory := getattr(tensor, "_memory", None)) and memory.known_writes != len(memory.writes):
        raise TypeError("it writes in place to a reshaped tensor, and then reads it in its other shape")


def _memory_of(tensor: torch.Tensor) -> _Memory:
    return vars(tensor).setdefault("_memory", _Memory())
