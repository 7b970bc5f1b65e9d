"""The forecast for images that have been read. It goes by their true numbers, so it is for their owner's eyes."""

import numpy as np
from numpy.typing import ArrayLike

from lightning_wgt.data.images import ImageSet, in_class
from lightning_wgt.forecast.curves import MOST_CLASSES, Study
from lightning_wgt.privacy.events import Budget
from lightning_wgt.tasks import CLASSIFICATION


def study_of(images: ImageSet, patients: ArrayLike | None, budget: Budget) -> Study | None:
    """None unless each image has one class, since nothing else was measured."""
    if images.task != CLASSIFICATION or not len(images):
        return None
    _, units, sizes = np.unique(np.arange(len(images)) if patients is None else np.asarray(patients), False, True, True)
    # A patient's gradient is clipped once, so each of their images counts for a part of one.
    counts = [own for n in range(len(images.classes)) if (own := float((in_class(images, n) / sizes[units]).sum()))]
    if not 2 <= len(counts) <= MOST_CLASSES:
        return None
    return Study(len(sizes), len(counts), budget, min(counts) / sum(counts))
