"""Finding the state that a user's objects hold."""

import random
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

_MOST_ITEMS_OF_AN_ATTRIBUTE = 10_000
_CONTAINER = dict | list | tuple | set | frozenset | deque
# Objects of these packages are not followed. Callers put back what is found, and a noise source, a ledger, a message
# in flight or a queue must never return to an earlier state.
_MACHINERY = {"lightning", "lightning_wgt", *sys.stdlib_module_names}
_MACHINERY -= {"argparse", "collections", "functools", "types"}


def reachable(roots: list[Any], outside: Sequence[Any] = (), *, into_data: bool = True) -> list[Any]:
    """The roots and what their attributes hold, also through closures, short of the objects `outside`.

    An attribute may be the index of a whole data set, so only its first items are visited, the shallowest first.
    """
    found = [*roots, *map(vars, roots)]
    seen = set(map(id, (*found, *outside)))
    for attribute in [value for root in roots for value in vars(root).values()]:
        waiting, allowance = deque([attribute]), _MOST_ITEMS_OF_AN_ATTRIBUTE
        while waiting:
            value = waiting.popleft()
            if id(value) in seen or not may_be_state(value) or (not into_data and isinstance(value, Dataset)):
                continue
            seen.add(id(value))
            found.append(value)
            if isinstance(value, _CONTAINER) and len(value) <= allowance:
                allowance -= len(value)
                waiting.extend(value.values() if isinstance(value, dict) else value)
            waiting.extend(_parts(value))
    return found


def fields_of(value: Any) -> list[Any]:
    """Descriptors of what an object keeps outside its `__dict__`."""
    if isinstance(value, CellType):
        return [vars(CellType)["cell_contents"]]
    slotted = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    return [field for kind in slotted for field in vars(kind).values() if isinstance(field, MemberDescriptorType)]


def may_be_state(value: Any) -> bool:
    if isinstance(value, _CONTAINER | nn.Module | CellType | MethodType | random.Random):
        return True
    origin = value if isinstance(value, FunctionType) else type(value)
    is_machinery = str(origin.__module__).partition(".")[0] in _MACHINERY
    return not is_machinery and not isinstance(value, type | ModuleType | DataLoader | threading.Thread)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, MethodType):
        yield value.__self__
        return
    if isinstance(value, FunctionType):
        yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    with suppress(TypeError):
        yield vars(value)
    for field in fields_of(value):
        with suppress(AttributeError, ValueError):
            yield field.__get__(value)
