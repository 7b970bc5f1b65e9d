"""Disposable copies of a user's module."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

Module = TypeVar("Module", bound=nn.Module)


def copy_of(module: Module) -> Module:
    """`deepcopy` refuses a tensor that is part of a graph, such as a loss that the module has kept."""
    kept = (leaf for layer in module.modules() for leaf in tree_leaves(vars(layer)))
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in kept if isinstance(t, torch.Tensor) and not t.is_leaf}
    return copy.deepcopy(module, memo)
