"""Which images a comparison trains on. No arm tunes or stops by validation, so a `val` split trains too."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_wgt.data.hygiene import records_of, without_overlap
from lightning_wgt.data.images import ImageSet, joined, origins_of, patients_of, provenance_of
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.partition import hold_out
from lightning_wgt.data.readers.sources import TABLES, open_source
from lightning_wgt.data.splits import Splits
from lightning_wgt.data.subgroups import likely_subgroups, subgroups_in
from lightning_wgt.errors import UsageError, notify


def count_units(images: ImageSet) -> int:
    """The true number of patients, or of images. It is private, so nothing that is published may follow from it."""
    patients = patients_of(images)
    return len(images) if patients is None else len(np.unique(patients))


def with_outsiders(splits: Splits, share: float, test_share: float) -> Splits:
    """Keep images out of training that are drawn like those in it, for the membership attacks.

    A test split that was held out at `test_share` is such a sample already. It lacks only the `val` images that have
    joined the training images since, and the same hash finds those. Otherwise `share` is held back.
    """
    if not share:
        return splits
    if not splits.test_is_held_out:
        train, outsiders = hold_out(splits.train, share, "outsiders")
        return replace(splits, train=train, outsiders=outsiders)
    train, of_val = hold_out(splits.train, test_share, "test")
    return replace(splits, train=train, outsiders=joined(splits.test, of_val) if len(of_val) else splits.test)


def with_an_unseen_test_split(splits: Splits) -> Splits:
    """A model would be scored too well on the images and patients that it trains on. Training itself is unchanged."""
    if not any(splits.findings[f"{kind}_in_two_splits"].get("train and test") for kind in ("images", "patients")):
        return splits
    test = without_overlap(splits.test, splits.train)
    dropped = len(splits.test) - len(test)
    notify(f"{dropped:,} test images are not scored, because they or their patients are in the training data too.")
    return replace(splits, test=test, findings=splits.findings | {"dropped": {"test": dropped}})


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
    if (patients := patients_of(splits.val)) is not None and (tested := patients_of(splits.test)) is not None:
        wanted &= ~np.isin(patients, tested)
    if not wanted.any():
        return splits
    train = joined(splits.train, splits.val.subset(wanted))
    return replace(splits, train=train, val=splits.val.subset(~wanted), outsiders=None)


def with_subgroups(splits: Splits, source: Any, reading: ReadOptions, by: Sequence[str] | None) -> Splits:
    """This must come last. Each test image is found in the manifest by its row among the files that were read."""
    if not isinstance(source, str) or Path(source).suffix.lower() not in TABLES:
        if by:
            raise UsageError("--by names a column of a manifest, and this source is none. Give the CSV as --data.")
        return splits
    is_old = provenance_of(splits.train).old_reading
    with warnings.catch_warnings(action="ignore"):  # Reading the images has said it all.
        catalog = open_source(source, replace(reading, purpose="scoring", old_reading=is_old), None)
    # A tiny test split was joined with a hold-out, and its images then have no one place in the manifest.
    records = catalog.splits["train" if splits.test_is_held_out else "test"]()
    found = subgroups_in(catalog, records, by) if by else likely_subgroups(catalog, records)
    if splits.test_is_held_out and "test" in catalog.splits:
        if by:
            notify("The test split is too small to be scored by subgroup.")
        return splits
    rows = origins_of(splits.test)[0]
    return replace(splits, subgroups={column: names[rows] for column, names in found.items()})
