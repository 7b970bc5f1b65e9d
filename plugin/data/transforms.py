"""What the transform of a user's data set tells of its preprocessing. That is code, so it is public."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_wgt.data.images import wrapped_by
from lightning_wgt.data.records import Scale


def transform_of(dataset: Any) -> Any:
    """The one that the data set holds for its images, or else that of the first data set which it wraps."""
    for name, value in sorted(getattr(dataset, "__dict__", {}).items()):
        is_of_a_library = type(value).__module__.startswith(("torchvision.transforms", "timm.data", "albumentations"))
        is_for_labels = "target" in name or "label" in name or type(value).__name__ == "StandardTransform"
        if callable(value) and (is_of_a_library or "transform" in name) and not is_for_labels:
            return value
    return next(filter(None, map(transform_of, wrapped_by(dataset))), None)


def steps_of(transform: Any) -> Iterator[Any]:
    if type(transform).__name__ == "Compose":
        for step in transform.transforms:
            yield from steps_of(step)
    elif transform is not None:
        yield transform


def normalisation_in(transform: Any) -> Scale:
    """What its `Normalize` steps make of 0 and 1."""
    ends = np.array([[0.0], [1.0]])
    for step in steps_of(transform):
        if type(step).__name__.endswith("Normalize") and getattr(step, "std", None) is not None:
            ends = (ends - np.asarray(step.mean, float).flatten()) / np.asarray(step.std, float).flatten()
    return Scale(tuple(ends[0].tolist()), tuple(ends[1].tolist()))
