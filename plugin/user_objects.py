"""Finding the state that a user's objects hold, and copying them so that work on a copy cannot change them."""

import copy
import random
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

Module = TypeVar("Module")

_MOST_ITEMS_OF_AN_ATTRIBUTE = 10_000
_CONTAINER = dict | list | tuple | set | frozenset | deque
# Objects of these packages are not followed, copied or put back. There must be only one of a noise source, a ledger or
# a queue, and it must never return to an earlier state.
_MACHINERY = {"lightning", "lightning_wgt", *sys.stdlib_module_names}
_MACHINERY -= {"argparse", "collections", "functools", "types"}


class Reached(NamedTuple):
    state: list[Any]
    """The roots and what their attributes hold, also through closures."""
    left_out: list[Any]
    """What they hold, but was not followed."""


def reachable(roots: list[Any], outside: Sequence[Any] = (), *, into_data: bool = True) -> Reached:
    """It stops at the objects `outside`.

    An attribute may be the index of a whole data set, so only its first items are visited, the shallowest first.
    """
    found = Reached([*roots, *map(vars, roots)], [])
    seen = set(map(id, (*found.state, *outside)))
    for attribute in [value for root in roots for value in vars(root).values()]:
        waiting, allowance = deque([attribute]), _MOST_ITEMS_OF_AN_ATTRIBUTE
        while waiting:
            if id(value := waiting.popleft()) in seen:
                continue
            seen.add(id(value))
            if not may_be_state(value) or (not into_data and isinstance(value, Dataset)):
                found.left_out.append(value)
                continue
            found.state.append(value)
            if isinstance(value, _CONTAINER) and len(value) <= allowance:
                allowance -= len(value)
                waiting.extend(value.values() if isinstance(value, dict) else value)
            waiting.extend(_parts(value))
    return found


def may_be_state(value: Any) -> bool:
    if isinstance(value, _CONTAINER | nn.Module | CellType | MethodType | random.Random):
        return True
    if isinstance(value, Dataset) and hasattr(value, "dataset"):  # One of ours may hold a user's records or transform.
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


def fields_of(value: Any) -> list[Any]:
    """Descriptors of what an object keeps outside its `__dict__`."""
    own: Any = type(value)
    return _fields_of_a_class(own)


@lru_cache(1024)
def _fields_of_a_class(own: type) -> list[Any]:
    if own is CellType:
        return [vars(CellType)["cell_contents"]]
    slotted = (kind for kind in own.__mro__ if "__slots__" in vars(kind))
    return [field for kind in slotted for field in vars(kind).values() if isinstance(field, MemberDescriptorType)]


def copy_of(module: Module, *, shares_parameters: bool = False) -> Module:
    """Like `deepcopy`, but closures and methods such as `self.losses.append` lead to the copy too.

    Data sets and machinery, such as a lock or the Trainer, are shared.
    """
    network = module if isinstance(module, nn.Module) else None
    state, left_out = reachable([module] if network is None else list(network.modules()), into_data=False)
    methods = [value for value in left_out if isinstance(value, BuiltinMethodType) and may_be_state(value.__self__)]
    memo: dict[int, Any] = {id(value): value for value in left_out}
    memo |= {id(value): value.detach().clone() for value in state if _is_made_by_a_step(value)}
    if network is not None and shares_parameters:
        memo |= {id(parameter): parameter for parameter in network.parameters()}
    # Functions get new, empty cells, which are filled once all else is there.
    functions = [value for value in state if isinstance(value, FunctionType) and value.__closure__]
    cells = {id(cell): cell for function in functions for cell in function.__closure__ or () if cell != CellType()}
    memo |= {key: CellType() for key in cells}
    memo |= {id(function): _with_cells(function, memo) for function in functions}
    for method in methods:
        memo[id(method)] = getattr(_copied_if_possible(method.__self__, memo), method.__name__)
    twin = copy.deepcopy(module, memo)
    for key, cell in cells.items():
        memo[key].cell_contents = _copied_if_possible(cell.cell_contents, memo)
    return twin


def _with_cells(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    cells = tuple(memo.get(id(cell), cell) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _copied_if_possible(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # A library's closure may hold anything.
        return value


def _is_made_by_a_step(value: Any) -> bool:
    """`deepcopy` refuses a tensor of a graph, such as a kept loss, and mistreats some subclasses."""
    if not isinstance(value, torch.Tensor) or isinstance(value, nn.Parameter) or nn.parameter.is_lazy(value):
        return False
    return not value.is_leaf or type(value) is not torch.Tensor
