"""Putting a user's objects back as they were."""

import random
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

_MOST_ITEMS = 2000
_MOST_BYTES = 2**26
_SEQUENCES = list | tuple | set | frozenset | deque
_NOT_STATE = type | ModuleType | Dataset | DataLoader | threading.Thread
# A noise source, a ledger, a message in flight or a queue must never be wound back.
_MACHINERY = sys.stdlib_module_names - {"argparse", "collections", "functools", "types"} | {
    "lightning",
    "lightning_wgt",
}


@contextmanager
def restored(module: nn.Module, *others: Any, outside: Iterable[Any] = ()) -> Iterator[None]:
    """Undo what the block does to `module`, to `others`, and to all that they hold, short of the objects `outside`.

    The block runs on the objects themselves, because a closure in a copy would still point at the original.
    Not undone: data sets, iterators, the items of very long containers, and plain arrays beyond the smallest 64 MB.
    """
    held = {id(value): value for value in reachable([*module.modules(), *others], outside)}
    with ExitStack() as undo:
        for value in held.values():
            _keep_contents(value, undo)
        for parameter in filter(_is_dense, module.parameters()):
            _keep_tensor(parameter, undo)
            parameter.data, parameter.grad = parameter.data.clone(), None  # WGT may be sending from its memory.
            held.pop(id(parameter), None)
        for buffer in filter(_is_dense, module.buffers()):
            _keep_values(buffer, undo)
            held.pop(id(buffer), None)
        room = _MOST_BYTES
        for array in sorted(filter(_is_dense, held.values()), key=lambda array: array.nbytes):
            if (room := room - array.nbytes) >= 0:
                _keep_values(array, undo)
        yield


def reachable(roots: list[Any], outside: Iterable[Any] = ()) -> list[Any]:
    """The roots and what they hold, also through closures."""
    barred, found = set(map(id, outside)), {id(root): root for root in roots}
    waiting = list(roots)
    while waiting:
        for value in _parts(waiting.pop()):
            if id(value) not in found and id(value) not in barred and _may_be_state(value):
                found[id(value)] = value
                waiting.append(value)
    return list(found.values())


def _may_be_state(value: Any) -> bool:
    if isinstance(value, nn.Module | dict | _SEQUENCES | CellType | MethodType | random.Random):
        return not isinstance(value, Dataset)
    origin = value if isinstance(value, FunctionType) else type(value)
    return not isinstance(value, _NOT_STATE) and str(origin.__module__).partition(".")[0] not in _MACHINERY


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | _SEQUENCES) and len(value) <= _MOST_ITEMS:
        yield from list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, FunctionType):
        yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    with suppress(TypeError):
        if not isinstance(value, MethodType):
            yield vars(value)
    for field in _fields(value):
        with suppress(AttributeError, ValueError):
            yield field.__get__(value)


def _fields(value: Any) -> list[Any]:
    """Descriptors of what an object keeps outside its `__dict__`."""
    if isinstance(value, CellType):
        return [vars(CellType)["cell_contents"]]
    slotted = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    return [field for kind in slotted for field in vars(kind).values() if isinstance(field, MemberDescriptorType)]


def _keep_contents(value: Any, undo: ExitStack) -> None:
    if isinstance(value, dict | list | set | deque):
        undo.callback(_refill, value, _items(value), list(value.values()) if isinstance(value, dict) else [])
    elif isinstance(value, random.Random):
        with suppress(NotImplementedError):  # SystemRandom has no state.
            undo.callback(value.setstate, value.getstate())
    elif isinstance(value, torch.Generator | np.random.RandomState):
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    for field in _fields(value):
        with suppress(AttributeError, ValueError):
            undo.callback(field.__set__, value, field.__get__(value))


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any], values: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, values, strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is_dense(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (nn.parameter.is_lazy(value) or value.is_meta or value.is_nested) and value.layout == torch.strided
    return isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject


def _keep_tensor(tensor: torch.Tensor, undo: ExitStack) -> None:
    if tensor.is_leaf and not tensor.is_inference():
        for name in ("grad", "requires_grad", "data"):
            undo.callback(setattr, tensor, name, getattr(tensor, name))


def _keep_values(array: torch.Tensor | np.ndarray, undo: ExitStack) -> None:
    if isinstance(array, torch.Tensor):
        _keep_tensor(array, undo)
        undo.callback(_write_back, array.data, array.data.clone())
    else:
        undo.callback(np.copyto, array, array.copy())


def _write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if not torch.equal(tensor, values):
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(values)
