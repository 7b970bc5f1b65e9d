"""Noticing that a hook has switched something on or off, such as mixup, so that the step is probed again."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import nn
from torchmetrics import Metric

from lightning_wgt._reach import may_be_state

_MOST_POSITIONS, _MOST_COMBINATIONS, _MOST_PARTS = 8, 32, 200
_IN_EVERY_LAYER = frozenset(vars(nn.Module())) - {"training"}


class Switches:
    """Each attribute is in a position, and each combination of positions is probed once in an epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._epoch: int | None = None
        self._last: dict[Hashable, Hashable] = {}
        self._probed: set[frozenset[Hashable]] = set()
        self._taken_within_epochs: defaultdict[Hashable, set[Hashable]] = defaultdict(set)

    def moved(self) -> bool:
        """Whether the step must be probed before it runs."""
        now = {key: _position(value) for key, value in self._attributes() if self._is_a_switch(key)}
        if self._epoch != self._trainer.current_epoch:
            self._epoch, self._last, self._probed = self._trainer.current_epoch, now, set()
        for key, position in now.items() - self._last.items():
            self._taken_within_epochs[key].add(position)
        self._last, combination = now, frozenset(now.items())
        if combination in self._probed:
            return False
        # Flags that are drawn at random, one for each layer, would never run out of combinations.
        if len(self._probed) >= _MOST_COMBINATIONS and not combination.difference(*self._probed):
            return False
        self._probed.add(combination)
        return True

    def _is_a_switch(self, key: Hashable) -> bool:
        """A status line or a growing history is none, and must not cost a probe at every step."""
        return len(self._taken_within_epochs.get(key, ())) <= _MOST_POSITIONS

    def _attributes(self) -> Iterator[tuple[Hashable, Any]]:
        trainer = self._trainer
        owners: dict[Hashable, Any] = dict(enumerate([trainer.datamodule, *filter(may_be_state, trainer.callbacks)]))
        for path, layer in trainer.lightning_module.named_modules():
            if not isinstance(layer, Metric):
                owners[path] = layer
                yield path, f"{type(layer)} with {len(layer._forward_hooks) + len(layer._forward_pre_hooks)} hooks"
        for place, owner in owners.items():
            for name in getattr(owner, "__dict__", {}).keys() - _IN_EVERY_LAYER:
                yield (place, name), vars(owner)[name]


def _position(value: Any) -> Hashable:
    if isinstance(value, list | tuple | set):  # A list of transforms counts, and one of losses does not.
        return frozenset(
            _plain_position(part) for part in islice(value, _MOST_PARTS) if isinstance(part, str) or callable(part)
        )
    if not may_be_state(value):
        return (_plain_position(value),)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return _plain_position(value), *map(_plain_position, islice(parts.values(), _MOST_PARTS))


def _plain_position(value: Any) -> Hashable:
    """Text as it is, a number by whether it is zero, a function by its code, and anything else by its type."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float | np.number | np.bool_):
        return bool(value)
    return getattr(value, "__code__", None) if isinstance(value, FunctionType | MethodType) else id(type(value))
