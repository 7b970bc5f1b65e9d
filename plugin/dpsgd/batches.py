"""Batches that hold one unit each, and stacks of them. A unit is one record, or all that was drawn of one patient."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate


class Each(NamedTuple):
    """One value for each unit, of a field that is not a plain tensor."""

    values: list[Any]


class Stack(NamedTuple):
    """`units` batches of one form, with `size` records each. Every tensor in `fields` has a new first axis."""

    fields: Any
    units: int
    size: int

    def unit(self, index: int) -> Any:
        """The batch of one unit. Its tensors are copies, so that user code cannot reach the others through them."""
        return map_fields(lambda v: v.values[index] if isinstance(v, Each) else v[index].clone(), self.fields)

    def between(self, start: int, stop: int) -> "Stack":
        cut = map_fields(lambda v: Each(v.values[start:stop]) if isinstance(v, Each) else v[start:stop], self.fields)
        return Stack(cut, min(stop, self.units) - start, self.size)

    def copied(self) -> "Stack":
        return self._replace(fields=map_fields(lambda v: v if isinstance(v, Each) else v.clone(), self.fields))

    def padded(self, units: int) -> "Stack":
        """With copies of its first unit at the end, since made-up values might not be valid for the step."""

        def pad(field: Any) -> Any:
            if isinstance(field, Each):
                return Each(field.values + field.values[:1] * (units - self.units))
            return torch.cat([field, field[:1].expand(units - self.units, *field.shape[1:])])

        return self if units == self.units else Stack(map_fields(pad, self.fields), units, self.size)

    @property
    def form(self) -> Hashable:
        """What its units have in common."""
        return self.size, _form(self.unit(0))


def collated(units: Iterable[list[Any]], collate: Callable[[list[Any]], Any]) -> list[Stack]:
    """Collate each unit by itself, so that no collate function can mix two of them."""
    by_form: defaultdict[Hashable, list[Any]] = defaultdict(list)
    if "monai" in sys.modules:  # vmap cannot follow its MetaTensor.
        units = (map_fields(_without_metadata, records) for records in units)
    if collate is not default_collate:
        for records in units:
            batch = collate(records)
            by_form[len(records), _form(batch)].append(batch)
        return [stacked(batches, form[0]) for form, batches in by_form.items()]  # type: ignore[index]
    # torch's own function only stacks, so one call for all units of one form gives the same, and is much faster.
    for records in units:
        by_form[tuple(map(_form, records))].append(records)
    return [_split(collate([r for unit in some for r in unit]), len(some), len(some[0])) for some in by_form.values()]


def _without_metadata(value: Any) -> Any:
    return value.as_tensor() if type(value).__name__ == "MetaTensor" else value


def stacked(batches: list[Any], size: int) -> Stack:
    def stack(*values: Any) -> Any:
        return torch.stack(values) if type(values[0]) is torch.Tensor else Each(list(values))

    return Stack(map_fields(stack, *batches), len(batches), size)


def _split(batch: Any, units: int, size: int) -> Stack:
    def split(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.unflatten(0, (units, size))
        return Each([value[start : start + size] for start in range(0, units * size, size)])

    return Stack(map_fields(split, batch), units, size)


def joined(stacks: Sequence[Stack], reduce: Callable[[torch.Tensor], Any] | None = None) -> list[Any]:
    """All units as one ordinary batch, or as one batch for each stack if they do not fit together.

    Where each unit has a single number, the batch has `reduce` of them, by default their mean over the records.
    """

    def join(*columns: Any) -> Any:
        if isinstance(columns[0], Each):
            first, *others = values = [value for column in columns for value in column.values]
            if is_text(first):
                return type(first)(text for value in values for text in value)
            if isinstance(first, np.ndarray | torch.Tensor) and first.ndim:
                return np.concatenate(values) if isinstance(first, np.ndarray) else torch.cat(values)
            differ = isinstance(first, int | float) and any(other != first for other in others)
            return sum(values) / len(values) if differ else first
        if columns[0].ndim > 1:
            return torch.cat([column.flatten(0, 1) for column in columns])
        if reduce is not None:
            return reduce(torch.cat(columns))
        weights = torch.cat(
            [torch.full_like(c, s.size, dtype=torch.int64) for c, s in zip(columns, stacks, strict=True)]
        )
        numbers = torch.cat(columns)  # A mean over a record's known labels is NaN if it has none.
        return (numbers * weights).nansum() / (weights * ~numbers.isnan()).sum()

    try:
        return [map_fields(join, *(stack.fields for stack in stacks))]
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        if len(stacks) == 1:
            return [stacks[0].unit(index) for index in range(stacks[0].units)]
        return [batch for stack in stacks for batch in joined([stack], reduce)]


def is_text(value: Any) -> bool:
    """Whether this is what collating makes of a text field, such as a file name."""
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str | bytes) for item in value)


def map_fields(function: Callable[..., Any], *batches: Any) -> Any:
    """A batch with the structure of the first, whose fields are `function` of the matching fields of all."""
    first = batches[0]
    if (parts := _parts(first)) is None:
        return None if first is None else function(*batches)
    columns = [parts, *map(_parts, batches[1:])]
    new = {key: map_fields(function, *(column[key] for column in columns)) for key in parts}  # type: ignore[index]
    if isinstance(first, tuple | list):
        return type(first)(*new.values()) if hasattr(first, "_fields") else type(first)(list(new.values()))
    if isinstance(first, Mapping) and not isinstance(first, MutableMapping):
        return new
    twin = copy.copy(first)
    for key, value in new.items():
        twin.__setitem__(key, value) if isinstance(first, Mapping) else object.__setattr__(twin, key, value)
    return twin


def fields_of(batch: Any) -> list[Any]:
    found: list[Any] = []
    map_fields(found.append, batch)
    return found


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, torch.Tensor | int | float | Each | torch.nn.Module) or is_text(value):
        return None
    if isinstance(value, tuple | list | Mapping):
        return value if isinstance(value, Mapping) else dict(enumerate(value))
    held = getattr(value, "__dict__", {})
    return held if any(isinstance(part, torch.Tensor | Each) for part in held.values()) else None


def _form(value: Any) -> Any:
    if type(value) is tuple:  # The usual record, which is worth a shorter way.
        return tuple, *map(_form, value)
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.shape, value.dtype
    parts = _parts(value)
    return type(value) if parts is None else (type(value), *[(key, _form(part)) for key, part in parts.items()])
