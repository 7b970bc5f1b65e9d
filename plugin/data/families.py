"""A family is the images of a release that are variations of one ancestor.

They are so alike that a model which trained on one has all but seen the others, so no split may part them.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.data.images import ImageSet, families_of, in_class


def held_out_families(release: ImageSet, fraction: float, *, every_class: bool = False) -> NDArray[np.bool_]:
    """Marks whole families, from the first on, until they hold `fraction` of the images.

    A family is passed over if training would lose a class with it. With `every_class`, each class first gets one.
    """
    _, firsts, families, sizes = np.unique(
        families_of(release), return_index=True, return_inverse=True, return_counts=True
    )
    # Whether each family has images of each class.
    has = np.zeros((len(sizes), len(release.classes)), bool)
    for label in range(len(release.classes)):
        has[families[in_class(release, label)], label] = True
    is_held, left, order = np.zeros(len(sizes), bool), has.sum(axis=0), firsts.argsort()
    missing, in_training = min(math.ceil(fraction * len(release)), len(release) - 1), len(sizes)

    def take(family: int) -> bool:
        nonlocal missing, in_training
        if is_held[family] or (left[has[family]] < 2).any() or in_training == 1:
            return False
        is_held[family], missing, in_training = True, missing - sizes[family], in_training - 1
        left[has[family]] -= 1
        return True

    for label in range(len(release.classes)) if every_class and fraction else ():
        if not has[is_held, label].any():
            any(map(take, order[has[order, label]]))
    for family in order:
        if missing <= 0:
            break
        take(family)
    return is_held[families]
