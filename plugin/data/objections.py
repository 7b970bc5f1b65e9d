"""What forbids a guarantee on a set of images. Reading notes it, and whatever spends a budget refuses it.

Class names, size and channels are treated as public. They may be read off the files only if two units bear each of them
out, so that removing one unit changes nothing. Two accepted sources that differ by one unit then have the same ones.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Subset

from lightning_wgt.data.images import (
    Claim,
    ImageSet,
    fingerprints_of,
    label_keys,
    provenance_of,
    with_provenance,
    wrapped_by,
)
from lightning_wgt.data.problems import Problem
from lightning_wgt.data.readers.catalog import Catalog
from lightning_wgt.errors import UsageError
from lightning_wgt.tasks.names import class_name, names_in, spelling_key

Witnesses = dict[Claim, dict[str, list[int]]]
"""For each thing that was read off the files, the records of each split that bear it out."""

_CURES = {
    "classes": "Name the classes with classes= (--classes), if they are public knowledge",
    "channels": "Set channels= (--channels) to 1 or 3",
    "size": "Set size= (--size)",
    "site": "List it under another site in the manifest",
    "layout": "Move the other folders into train",
}


def require_fit_for_privacy(dataset: Any, patients: ArrayLike | None = None) -> None:
    """Refuse images on which a budget would be wasted, or on which the stated ε would not hold.

    `dataset` may wrap its `ImageSet`s. `patients` has a key for each of its records, if the caller names them itself.
    """
    if patients is not None and isinstance(dataset, Subset) and isinstance(dataset.dataset, ImageSet):
        dataset = dataset.dataset.subset(dataset.indices)
    elif patients is not None and type(dataset).__module__.startswith("lightning_wgt."):
        dataset = getattr(dataset, "dataset", dataset)
    if patients is not None and isinstance(dataset, ImageSet):
        dataset = with_patients(dataset, np.unique(patients, return_inverse=True)[1].astype(np.uint64))
    found = objections_to(dataset)
    if refusals := [words for option, words in found.items() if option != "patients" or patients is None]:
        raise UsageError(" ".join(refusals))


def objections_to(dataset: Any) -> dict[str, str]:
    """Each under the name of the option that lifts it."""
    if isinstance(dataset, ImageSet):
        return dict(provenance_of(dataset).objections)
    return {option: words for part in wrapped_by(dataset) for option, words in objections_to(part).items()}


def with_objections(images: ImageSet, objections: Mapping[str, str]) -> ImageSet:
    own = provenance_of(images)
    return with_provenance(images, replace(own, objections={**objections, **own.objections}))


def with_patients(images: ImageSet, patients: NDArray[np.uint64]) -> ImageSet:
    """Only these images have known patients, so the source's other images can no longer bear anything out."""
    keys, own = record_keys(images), provenance_of(images)
    lone = [claim for claim, known in own.witnesses.items() if not _are_several(patients[np.isin(keys, known)])]
    kept = {option: words for option, words in own.objections.items() if option != "patients"}
    return with_provenance(images, replace(own, objections=kept | in_words(lone, "patient")), patients)


def record_keys(images: ImageSet) -> NDArray[np.uint64]:
    """They recognise a record in any subset."""
    return fingerprints_of(images) ^ label_keys(images)


def witnesses_of_classes(catalog: Catalog) -> Witnesses:
    """A name is published in one spelling, so only the records with that spelling bear it out, if there are any."""
    exact, alike = (defaultdict[str, dict[str, list[int]]](lambda: defaultdict(list)) for _ in range(2))
    for split, labels in catalog.spelt.items():
        for index, label in enumerate(labels):
            for name in names_in(label):
                exact[name][split].append(index)
                alike[spelling_key(name)][split].append(index)
    found = {name: exact[name] or exact[class_name(name)] or alike[spelling_key(name)] for name in catalog.classes}
    return {("classes", f"The class name {name!r}"): own for name, own in found.items() if own}


def hanging_on_one_unit(witnesses: Witnesses, split: str, unit: Callable[[str, int], Hashable]) -> Iterator[Claim]:
    """`split` is asked first, because the units of the others may have to be looked up in their files."""
    for claim, records in witnesses.items():
        names = sorted(records, key=split.__ne__)
        units = (unit(name, index) for name in names for index in records[name])
        if not _are_several(own for own in units if not isinstance(own, Problem)):
            yield claim


def in_words(lone: Iterable[Claim], unit: str) -> dict[str, str]:
    by_option: dict[str, list[str]] = defaultdict(list)
    for option, what in lone:
        by_option[option].append(what)
    return {
        option: f"{first}{f' (like {len(more):,} more)' * bool(more)} rests on a single {unit} of the private files, "
        f"and would give that {unit} away. {_CURES[option]}, or remove that {unit}."
        for option, (first, *more) in by_option.items()
    }


def _are_several(units: Iterable[Hashable]) -> bool:
    first = next(rest := iter(units), None)
    return any(unit != first for unit in rest)
