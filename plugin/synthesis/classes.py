"""The classes that evolve, for each task that Private Evolution supports.

Of multi-label images they are the findings, and one more for images that have none. They follow from the class names
alone, so which findings occur together is never treated as public. A private image votes in each class that it has,
and a synthetic image has the one finding of the class that it evolved in.
"""

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.images import ImageSet, in_class, stored_pixels
from lightning_wgt.tasks import CLASSIFICATION, MULTILABEL, Task

SUPPORTED = (CLASSIFICATION, MULTILABEL)
NO_FINDING = "no finding"


def evolving_classes(images: ImageSet) -> list[str]:
    images.task.require_among(SUPPORTED, "Private Evolution")
    return images.classes if images.task.one_class_each else [*images.classes, NO_FINDING]


def memberships(images: ImageSet) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """An image's index and an evolving class, once for each class that the image is in."""
    if images.task.one_class_each:
        return np.arange(len(images)), images.labels
    has = np.column_stack([in_class(images, label) for label in range(len(images.classes))])
    indices, classes = np.column_stack([has, ~has.any(axis=1)]).nonzero()
    return np.ascontiguousarray(indices), np.ascontiguousarray(classes)


def labelled_for(task: Task, evolved: ImageSet) -> ImageSet:
    """Images in the evolving classes, with the labels of their `task`."""
    classes = evolved.classes if task.one_class_each else evolved.classes[:-1]
    labels = task.encoded([[label] * (label < len(classes)) for label in evolved.labels.tolist()], len(classes))
    return ImageSet(stored_pixels(evolved), labels, classes, task=task)
