"""Which images a comparison trains on. No arm tunes or stops by validation, so a `val` split trains too."""

from dataclasses import replace

import numpy as np

from lightning_wgt.data.hygiene import records_of
from lightning_wgt.data.images import ImageSet, groups_of, joined
from lightning_wgt.data.splits import Splits


def unit_of(images: ImageSet) -> str:
    """What one ε covers."""
    return "image" if groups_of(images) is None else "patient"


def count_units(images: ImageSet) -> int:
    """The one size that DP-SGD treats as public. With patients, the number of images is private."""
    patients = groups_of(images)
    return len(images) if patients is None else len(np.unique(patients))


def with_val_in_training(splits: Splits) -> Splits:
    """Add the `val` images to the training images, but no copy of a record and no image of a test patient.

    Only a record's own copies, or its own patient, decide whether it is added. So one more image in the source
    changes the result by at most one image, and one more patient by that patient alone.
    """
    if not len(splits.val):
        return splits
    listed = {*records_of(splits.train), *records_of(splits.test)}
    wanted = np.zeros(len(splits.val), dtype=bool)
    for index, record in enumerate(records_of(splits.val)):
        wanted[index] = record not in listed
        listed.add(record)
    if (patients := groups_of(splits.val)) is not None and (tested := groups_of(splits.test)) is not None:
        wanted &= ~np.isin(patients, tested)
    if not wanted.any():
        return splits
    return replace(splits, train=joined(splits.train, splits.val.subset(wanted)), val=splits.val.subset(~wanted))
