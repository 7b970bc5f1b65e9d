"""Made-up records with the structure of the real ones, for probing a module and for filling an empty batch."""

import copy
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves


def made_up_like(
    record: Any, generator: np.random.Generator, label: int, grow_from: int = 0, *, float_labels: bool = False
) -> Any:
    """A record with the types and shapes of `record`, and none of its values.

    Real numbers and bytes are random. Other integers may be class indices, so a single one is `label`, and several
    are 0 or 1. With `float_labels`, so are real numbers with at most one axis.
    With `grow_from`, whatever has at least that many axes is wider than in `record`.
    """

    def like(part: Any) -> Any:
        return made_up_like(part, generator, label, grow_from, float_labels=float_labels)

    def values_of(kind: str, shape: Sequence[int]) -> np.ndarray:
        kind = "i" if kind == "f" and float_labels and len(shape) <= 1 else kind
        return _values(kind, shape_of(shape), generator, label)

    def shape_of(shape: Sequence[int]) -> tuple[int, ...]:
        if not 0 < grow_from <= len(shape) or max(shape) == 1:
            return tuple(shape)
        axis = max(range(len(shape)), key=lambda axis: (shape[axis], axis))
        return (*shape[:axis], shape[axis] * 3 // 2, *shape[axis + 1 :])

    if isinstance(record, torch.Tensor):
        kind = "f" if record.is_floating_point() else "u" if record.dtype == torch.uint8 else "i"
        values = torch.as_tensor(values_of(kind, record.shape)).to(record.dtype)
        return values.as_subclass(type(record))
    if isinstance(record, np.ndarray | np.generic) and record.dtype.kind in "biuf":
        kind = "f" if record.dtype.kind == "f" else "u" if record.dtype == np.uint8 else "i"
        return values_of(kind, record.shape).astype(record.dtype)[()]
    if isinstance(record, bool | int | float):
        return type(record)(values_of("f" if isinstance(record, float) else "i", ()))
    if isinstance(record, Image.Image):
        return Image.fromarray(generator.integers(0, 256, shape_of(record.size[::-1]), dtype=np.uint8)).convert(
            record.mode
        )
    if isinstance(record, str):
        return "made-up"
    if isinstance(record, Mapping):
        return {key: like(value) for key, value in record.items()}
    if isinstance(record, tuple | list):
        items = [like(item) for item in record]
        return type(record)(*items) if hasattr(record, "_fields") else type(record)(items)
    fields = getattr(record, "__dataclass_fields__", None) or getattr(record, "__dict__", ())
    if fields and not isinstance(record, type | Enum):
        record = copy.copy(record)
        for name in list(fields):
            object.__setattr__(record, name, like(getattr(record, name)))
    return record


def may_hold_float_labels(record: Any) -> bool:
    def is_short_and_real(part: Any) -> bool:
        if isinstance(part, torch.Tensor):
            return part.is_floating_point() and part.ndim <= 1
        return (
            isinstance(part, np.ndarray | np.generic | float)
            and np.ndim(part) <= 1
            and np.result_type(part).kind == "f"
        )

    return any(map(is_short_and_real, tree_leaves(record)))


def _values(kind: str, shape: tuple[int, ...], generator: np.random.Generator, label: int) -> np.ndarray:
    if kind == "f":
        # Records must differ in brightness too, or their batch statistics would hardly differ.
        return np.asarray(generator.random(shape) * generator.uniform(0.3, 1.0))
    if kind == "u" and len(shape) > 1:
        return generator.integers(0, 256, shape)
    return np.full(shape, label) if np.prod(shape) == 1 else np.asarray(generator.integers(0, 2, shape))
