"""Noticing that a hook has switched something on or off, such as mixup, so that the step is probed again."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from lightning_wgt._reach import may_be_state

_MOST_POSITIONS = 8
_MOST_PARTS = 200


class Switches:
    """The positions in which each attribute has been probed in this epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._epoch: int | None = None
        self._probed: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        # A status line or a growing history is no switch, and must not cost a probe at every step.
        self._restless: set[Hashable] = set()

    def moved(self) -> bool:
        """Whether this is a new epoch, or an attribute is in a new position. The caller must then probe."""
        moved = self._epoch != self._trainer.current_epoch
        if moved:
            self._epoch = self._trainer.current_epoch
            self._probed.clear()
        for key, value in self._attributes():
            if key not in self._restless and (position := _position(value)) not in self._probed[key]:
                moved = True
                self._probed[key].add(position)
                if len(self._probed[key]) > _MOST_POSITIONS:
                    self._restless.add(key)
        return moved

    def _attributes(self) -> Iterator[tuple[Hashable, Any]]:
        trainer = self._trainer
        callbacks = filter(may_be_state, trainer.callbacks)
        for place, owner in enumerate((trainer.lightning_module, trainer.datamodule, *callbacks)):
            yield from (((place, name), value) for name, value in getattr(owner, "__dict__", {}).items())
        for path, layer in trainer.lightning_module.named_modules():
            yield path, f"{len(layer._forward_hooks) + len(layer._forward_pre_hooks)} hooks"
            if path:
                yield from (((path, name), value) for name, value in vars(layer).items() if not name.startswith("_"))


def _position(value: Any) -> Hashable:
    if isinstance(value, dict):
        parts = value
    elif hasattr(value, "__dict__") and may_be_state(value) and not isinstance(value, nn.Module):
        parts = vars(value)
    else:
        return _plain_position(value)
    return tuple(map(_plain_position, islice(parts.values(), _MOST_PARTS)))


def _plain_position(value: Any) -> Hashable:
    """Text as it is, a number by whether it is zero, and anything else by whether it is there."""
    if isinstance(value, str):
        return value
    return bool(value) if isinstance(value, int | float | np.number | np.bool_) else value is not None
