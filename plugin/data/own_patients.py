"""The patients that a user's own `Dataset` names: under a key of each record, in a list it holds, or in its paths."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset

from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet, has_patients, patients_of, wrapped_by
from lightning_wgt.data.loaders import for_each_record, is_image_folder
from lightning_wgt.data.records import first_of
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.secret_seeds import generators_in, secretly_seeded

_FIELDS = ("patient", "patient_id", "patients", "patient_ids")
_SPOT_CHECKS = 16


def patients_in(dataset: Any, option: Any = None) -> NDArray[Any] | None:
    """One for each record. `option` is the user's `patients=`. Patients that are named are never passed over."""
    if option is False or isinstance(dataset, IterableDataset):
        return None
    names = [option] if option else _FIELDS
    if (found := for_each_record(dataset, partial(_of_a_part, names, option))) is not None:
        return found
    if option or _names_some(dataset, names):
        raise UsageError(
            f"There are patients, but nothing tells whose each record of this {type(dataset).__name__} is. List them "
            "in groups=, with one for each record, or give the Dataset a list called patient_ids."
        )
    return None


def _names_some(dataset: Any, names: Sequence[str]) -> bool:
    """A user's wrapper may hold a data set under any name, and may give its records in any order."""
    if isinstance(dataset, ImageSet) or type(dataset).__module__.startswith("lightning_wgt."):
        return has_patients(dataset)  # The user's `patients=` has been followed in reading these.
    held = [own for own in getattr(dataset, "__dict__", {}).values() if isinstance(own, Dataset)]
    parts = {id(own): own for own in (*wrapped_by(dataset), *held) if own is not dataset and hasattr(own, "__len__")}
    if _list_in(dataset, names) is not None or any(_names_some(own, names) for own in parts.values()):
        return True
    return not parts and _has_a_field(dataset, names)


def _of_a_part(names: Sequence[str], pattern: str | None, dataset: Any) -> Any:
    if isinstance(dataset, ImageSet):
        return patients_of(dataset)
    if (listed := _list_in(dataset, names)) is None and _has_a_field(dataset, names):
        with secretly_seeded(0, generators_in(dataset)):
            listed = [_field_of(dataset[index], names) for index in progress(range(len(dataset)), "Reading patients")]
    if listed is None and pattern and is_image_folder(dataset):
        found = (re.search(pattern, str(path).removeprefix(str(dataset.root))) for path, _ in dataset.samples)
        listed = [own and own[1 if own.re.groups else 0] for own in found]
    return None if listed is None else np.array([own.item() if hasattr(own, "item") else own for own in listed], object)


def _list_in(dataset: Any, names: Sequence[str]) -> Any:
    lists = (getattr(dataset, name, None) for name in names)
    return next((own for own in lists if hasattr(own, "__len__") and len(own) == len(dataset)), None)  # type: ignore[arg-type]


def _has_a_field(dataset: Any, names: Sequence[str]) -> bool:
    # A data set that only a loader's workers can read shows no field, and its statement then speaks of images.
    with secretly_seeded(0, generators_in(dataset)), suppress(Exception):
        if not len(dataset) or not isinstance(first_of(dataset[0]), Mapping):
            return False
        spots = range(0, len(dataset), -(-len(dataset) // _SPOT_CHECKS))
        return any(_field_of(dataset[index], names) is not None for index in spots)
    return False


def _field_of(record: Any, names: Sequence[str]) -> Any:
    record = first_of(record)
    return next((record[name] for name in names if isinstance(record, Mapping) and name in record), None)
