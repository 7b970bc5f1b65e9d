"""Repeated images, overlaps between splits and tiny classes: counting them, and dropping the first two.

The counts are exact, and so they are private.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_wgt.data.images import (
    ImageSet,
    class_sizes,
    fingerprints_of,
    is_random,
    label_keys,
    patients_of,
    pixel_hashes,
    sites_of,
)
from lightning_wgt.data.problems import some_of
from lightning_wgt.errors import UsageError, notify

FEWEST_IN_A_CLASS = 10
CURE = "drop_overlaps=True (--drop-overlaps)"

Findings = dict[str, dict[str, int]]
"""For each kind, the counts that are not 0."""


def records_of(images: ImageSet) -> list[tuple[Any, ...]]:
    """All that makes a record what it is: its pixels, label, patient and site.

    Fingerprints would not do, because they are taken before rounding and so can be equal for images that differ.
    """
    columns = pixel_hashes(images), label_keys(images), patients_of(images), sites_of(images)
    return list(zip(*(column.tolist() for column in columns if column is not None), strict=True))


def without_repeats(images: ImageSet) -> ImageSet:
    """Keep one of each set of equal records.

    Guarantee: one more image changes the result by at most that image, and one more patient by their own images.
    That is why equal pixels with another label, patient or site stay: removing one would bring back the other.
    """
    if is_random(images):
        raise UsageError(
            "drop_overlaps cannot tell which records of a Dataset with a random transform are equal. Give the Dataset "
            "without it, and pass the transform as train_transform=."
        )
    firsts: dict[tuple[Any, ...], int] = {}
    for index, record in enumerate(records_of(images)):
        firsts.setdefault(record, index)
    kept = images.subset(np.array(list(firsts.values()), dtype=np.int64))
    if left := len(kept) - len(np.unique(fingerprints_of(kept))):
        notify(
            f"{left:,} images repeat another one under another label, patient or site, so drop_overlaps keeps them. A "
            "privacy guarantee is weaker for a person who is there twice. Correct them in the source."
        )
    return kept


def without_overlap(held_out: ImageSet, *others: ImageSet) -> ImageSet:
    """Drop the images and the patients that are also in `others`. Nothing that has an ε may train on the result."""
    is_shared = np.zeros(len(held_out), dtype=bool)
    for other in others:
        is_shared |= np.isin(fingerprints_of(held_out), fingerprints_of(other))
        if (own := patients_of(held_out)) is not None and (theirs := patients_of(other)) is not None:
            is_shared |= np.isin(own, theirs)
    return without_repeats(held_out.subset(~is_shared))


def examine(splits: Mapping[str, ImageSet], cells: Mapping[str, int]) -> Findings:
    """`cells` counts a manifest's empty and uncertain labels."""
    found: Findings = {kind: {} for kind in _WORDS}
    for name, images in splits.items():
        pictures = len(np.unique(fingerprints_of(images)))
        pairs = np.unique(np.stack([fingerprints_of(images), label_keys(images)], axis=1), axis=0)
        found["repeated_images"][name] = len(images) - pictures
        found["images_with_two_labels"][name] = int((np.unique(pairs[:, 0], return_counts=True)[1] > 1).sum())
    for (one, first), (other, second) in itertools.combinations(splits.items(), 2):
        for kind, keys_of in (("images_in_two_splits", fingerprints_of), ("patients_in_two_splits", patients_of)):
            if (own := keys_of(first)) is not None and (theirs := keys_of(second)) is not None:
                found[kind][f"{one} and {other}"] = len(np.intersect1d(own, theirs))
    found["empty_labels"], found["uncertain_labels"] = ({"all": cells.get(k, 0)} for k in ("empty", "uncertain"))
    found = {kind: {name: count for name, count in counts.items() if count} for kind, counts in found.items()}
    if (train := splits.get("train")) is not None:
        sizes = zip(train.classes, class_sizes(train).tolist(), strict=True)
        found["small_classes"] = {name: size for name, size in sizes if size < FEWEST_IN_A_CLASS}
    return found


_WORDS = {
    "repeated_images": "{count:,} duplicates in {name}: they repeat another image exactly.",
    "images_with_two_labels": "{count:,} images in {name} are there with different labels.",
    "images_in_two_splits": "{count:,} identical images are in both {name}.",
    "patients_in_two_splits": "{count:,} patients are in both {name}.",
    "empty_labels": "{count:,} label cells are empty, and are read as no such finding.",
    "uncertain_labels": "{count:,} label cells hold -1, and are read as the option uncertain says.",
}


def has_overlaps(findings: Findings) -> bool:
    return any(findings[kind] for kind in ("repeated_images", "images_in_two_splits", "patients_in_two_splits"))


def in_words(findings: Findings) -> list[str]:
    sentences = [
        words.format(name=name, count=count) for kind, words in _WORDS.items() for name, count in findings[kind].items()
    ]
    if dropped := [f"{count:,} from {name}" for name, count in findings.get("dropped", {}).items()]:
        sentences.append(f"These repeats and overlaps were dropped before training: {', '.join(dropped)}.")
    if small := [f"{name} ({size})" for name, size in findings.get("small_classes", {}).items()]:
        sentences.append(f"Tiny classes, with under {FEWEST_IN_A_CLASS} training images: {some_of(small, 10)}.")
    return sentences
