"""Private Evolution on multi-label images, by way of ordinary classes.

The classes that evolve are the findings, and one more for images that have none. They follow from the class names
alone, so which findings occur together is never treated as public. A private image votes in each class that it has,
and a synthetic image has the one finding of the class that it evolved in.
"""

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.images import ImageSet

NO_FINDING = "no finding"


def evolving_classes(images: ImageSet) -> list[str]:
    return [*images.classes, *[NO_FINDING] * images.multilabel]


def memberships(images: ImageSet) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """An image's index and an evolving class, once for each class that the image is in."""
    if not images.multilabel:
        return np.arange(len(images)), images.labels
    has = images.labels > 0
    indices, classes = np.column_stack([has, ~has.any(axis=1)]).nonzero()
    return np.ascontiguousarray(indices), np.ascontiguousarray(classes)


def with_label_vectors(images: ImageSet) -> ImageSet:
    """Images in the evolving classes, as a multi-label set."""
    findings = images.classes[:-1]
    return ImageSet(images._pixels, images.labels[:, None] == np.arange(len(findings)), findings)
