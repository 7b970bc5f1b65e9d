"""A copy of a user's module that shares no weights with it, for attacks to work on."""

import copy
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_wgt.common.object_graph import reachable

Module = TypeVar("Module", bound=nn.Module)


def copy_of(module: Module) -> Module:
    """`deepcopy` refuses a tensor of a graph, such as a kept loss, and leaves closures pointing at the original."""
    held = reachable(list(module.modules()))
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in held if isinstance(t, torch.Tensor) and not t.is_leaf}
    own = set(map(id, (*module.modules(), *module.parameters(), *module.buffers())))
    cells = [cell for cell in held if isinstance(cell, CellType) and id(_target(cell)) in own]
    memo |= {id(cell): CellType() for cell in cells}
    for function in held:
        if isinstance(function, FunctionType) and any(id(cell) in memo for cell in function.__closure__ or ()):
            memo[id(function)] = _with_cells(
                function, [memo.get(id(cell), cell) for cell in function.__closure__ or ()]
            )
    twin = copy.deepcopy(module, memo)
    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    return twin


def _target(cell: CellType) -> Any:
    contents = None if cell == CellType() else cell.cell_contents
    return contents.__self__ if isinstance(contents, MethodType) else contents


def _with_cells(function: FunctionType, cells: list[CellType]) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
