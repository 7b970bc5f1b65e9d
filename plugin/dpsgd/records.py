"""Made-up records with the structure of the real ones, for probing a module and for filling an empty batch."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from PIL import Image

IsLabel = Callable[[Sequence[int]], bool]


def made_up_like(
    record: Any,
    generator: np.random.Generator,
    label: int,
    grow_from: int = 0,
    *,
    is_label: IsLabel = lambda shape: False,
) -> Any:
    """A record with the types and shapes of `record`, and none of its values.

    Real numbers and bytes are random. Other integers may be class indices, so a single one is `label`, and several
    are 0 or 1. So are real numbers whose shape `is_label`.
    With `grow_from`, whatever has at least that many axes is wider than in `record`.
    """

    def like(part: Any) -> Any:
        return made_up_like(part, generator, label, grow_from, is_label=is_label)

    def values_of(kind: str, shape: Sequence[int]) -> np.ndarray:
        kind = "i" if kind != "i" and is_label(shape) else kind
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


def readings_of(record: Any) -> list[IsLabel]:
    """Which real numbers may be labels: none, single ones, or those and the vectors of one length.

    The largest field is the input, and stays real.
    """
    shapes: list[Sequence[int]] = []

    def note(shape: Sequence[int]) -> bool:
        shapes.append(shape)
        return False

    def of_length(length: int) -> IsLabel:
        return lambda shape: len(shape) <= 1 and math.prod(shape) in (1, length)

    made_up_like(record, np.random.default_rng(0), 0, is_label=note)
    lengths = {math.prod(shape) for shape in sorted(shapes, key=math.prod)[:-1] if len(shape) <= 1}
    return [lambda shape: False, *map(of_length, sorted(lengths))]


def _values(kind: str, shape: tuple[int, ...], generator: np.random.Generator, label: int) -> np.ndarray:
    if kind == "f":
        # Records must differ in brightness too, or their batch statistics would hardly differ.
        return np.asarray(generator.random(shape) * generator.uniform(0.3, 1.0))
    if kind == "u" and len(shape) > 1:
        return generator.integers(0, 256, shape)
    values = np.asarray(generator.integers(0, 2, shape))
    # Label 0 always brings a zero, so a field that must be positive fails at once and is not taken for labels.
    values.flat[:1] = label if values.size == 1 else min(label, 1)
    return values
