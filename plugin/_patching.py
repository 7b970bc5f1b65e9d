"""Changing a part of an object for a while, where Lightning offers no hook."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    earlier = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


@contextmanager
def gradient_hooks_suspended(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for parameter in parameters:
            if hooks := parameter._backward_hooks:
                undo.callback(hooks.update, hooks.copy())
                hooks.clear()
        yield
