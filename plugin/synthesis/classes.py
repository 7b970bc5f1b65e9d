"""The classes that evolve, for each task. Images with masks or numbers are all in one.

Of multi-label images they are the findings, and one more for images that have none. They follow from the class names
alone, so which findings occur together is never treated as public. A private image votes in each class that it has.
A synthetic image has the finding of the class that it evolved in, and `findings.py` gives it others.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.data.images import Annotations, ImageSet, families_of, in_class, probabilities_of, stored_pixels
from lightning_wgt.tasks import Task

NO_FINDING = "no finding"


def evolving_classes(images: ImageSet) -> list[str]:
    if not images.task.gives_classes:
        return ["all"]
    return images.classes if images.task.one_class_each else [*images.classes, NO_FINDING]


def memberships(images: ImageSet) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """An image's index and an evolving class, once for each class that the image is in."""
    if images.task.one_class_each:
        return np.arange(len(images)), images.labels if images.task.gives_classes else np.zeros(len(images), np.int64)
    has = np.column_stack([in_class(images, label) for label in range(len(images.classes))])
    indices, classes = np.column_stack([has, ~has.any(axis=1)]).nonzero()
    return np.ascontiguousarray(indices), np.ascontiguousarray(classes)


def labelled_for(task: Task, evolved: ImageSet) -> ImageSet:
    """Images in the evolving classes, with the labels of their `task` that their probabilities give."""
    classes = evolved.classes if task.one_class_each else evolved.classes[:-1]
    probabilities = np.ascontiguousarray(probabilities_of(evolved)[:, : len(classes)])
    labels = task.decided(torch.from_numpy(probabilities)).numpy()
    annotations = Annotations(families_of(evolved), probabilities)
    return ImageSet(stored_pixels(evolved), labels, classes, task=task, annotations=annotations)
