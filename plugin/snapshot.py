"""Putting a user's objects back as they were, for code that must run on those very objects.

DP-SGD repeats a step from one state, and reads any difference as chance. A copy would not do there: whatever it shared
with the original would make the repeats differ, and a step that carries values between records would then be accepted.
"""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_wgt.user_objects import fields_of, reachable

_MOST_BYTES_OF_DATA = 2**26


@contextmanager
def restored(
    module: nn.Module, *others: Any, outside: Sequence[Any] = (), changed: list[Any] | None = None
) -> Iterator[list[Any]]:
    """Undo what the block does to all that is `reachable` from `module` and `others`, which is also what it yields.

    Of the arrays in data sets and in `others`, only the smallest 64 MB are put back. `changed` gets each container,
    array and field that had to be put back.
    """
    lists_changes, changed = changed is not None, [] if changed is None else changed
    held = reachable([*module.modules(), *others], outside).state
    parameters, buffers = ({id(tensor): tensor for tensor in kind} for kind in (module.parameters(), module.buffers()))
    arrays = {id(value): value for value in held} | parameters | buffers
    own = {*buffers, *map(id, reachable(list(module.modules()), outside, into_data=False).state)}
    with ExitStack() as undo:
        for layer in module.modules():
            undo.callback(setattr, layer, "training", layer.training)  # A scripted layer has it outside `vars`.
        for value in held:
            _keep_contents(value, undo, changed)
        room = _MOST_BYTES_OF_DATA
        for array in sorted(filter(_is_dense, arrays.values()), key=lambda array: array.nbytes):
            if id(array) in parameters:
                _keep_tensor(array, undo)
                # The block gets a copy, because WGT may still be sending from the parameter's own memory.
                values, array.data, array.grad = array.data, array.data.clone(), None
            elif id(array) in own or (room := room - array.nbytes) >= 0:
                values = _keep_values(array, undo)
            else:
                continue
            if lists_changes:
                undo.callback(_compare, array, values, changed)
        yield held


def _keep_contents(value: Any, undo: ExitStack, changed: list[Any]) -> None:
    if isinstance(value, dict | list | set | deque):
        undo.callback(_refill, value, _items(value), list(value.values()) if isinstance(value, dict) else [], changed)
    elif isinstance(value, random.Random):
        with suppress(NotImplementedError):  # SystemRandom has no state.
            undo.callback(value.setstate, value.getstate())
    elif isinstance(value, torch.Generator | np.random.RandomState):
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    for field in fields_of(value):
        with suppress(AttributeError, ValueError):
            undo.callback(_set_field, field, value, field.__get__(value), changed)


def _set_field(field: Any, owner: Any, value: Any, changed: list[Any]) -> None:
    with suppress(AttributeError, ValueError):  # It has been deleted.
        if field.__get__(owner) is value:
            return
    changed.append(field)
    field.__set__(owner, value)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any], values: list[Any], changed: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    changed.append(container)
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
    return type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject


def _keep_tensor(tensor: torch.Tensor, undo: ExitStack) -> None:
    if tensor.is_leaf and not tensor.is_inference():
        for name in ("grad", "requires_grad", "data"):
            undo.callback(setattr, tensor, name, getattr(tensor, name))


def _keep_values(array: torch.Tensor | np.ndarray, undo: ExitStack) -> Any:
    """Returns the copy."""
    if isinstance(array, torch.Tensor):
        _keep_tensor(array, undo)
        undo.callback(_write_back, array.data, values := array.data.clone())
        return values
    undo.callback(np.copyto, array, copy := array.copy())
    return copy


def _compare(array: Any, values: Any, changed: list[Any]) -> None:
    if isinstance(array, np.ndarray):
        is_same = np.array_equal(array, values)
    else:
        is_same = (array.device, array.dtype) == (values.device, values.dtype) and torch.equal(array, values)
    changed += [] if is_same else [array]


def _write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if not torch.equal(tensor, values):
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(values)
