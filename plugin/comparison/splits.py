"""Which images a comparison trains on. No arm tunes or stops by validation, so a `val` split trains too."""

from dataclasses import replace

import numpy as np

from lightning_wgt.data.images import ImageSet, fingerprints_of, groups_of, joined, sites_of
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
    listed = {*_records(splits.train), *_records(splits.test)}
    wanted = np.zeros(len(splits.val), dtype=bool)
    for index, record in enumerate(_records(splits.val)):
        wanted[index] = record not in listed
        listed.add(record)
    if (patients := groups_of(splits.val)) is not None and (tested := groups_of(splits.test)) is not None:
        wanted &= ~np.isin(patients, tested)
    if not wanted.any():
        return splits
    return replace(splits, train=joined(splits.train, splits.val.subset(wanted)), val=splits.val.subset(~wanted))


def _records(images: ImageSet) -> list[tuple[object, ...]]:
    columns = fingerprints_of(images), images.labels, groups_of(images), sites_of(images)
    return list(zip(*(column.tolist() for column in columns if column is not None), strict=True))
