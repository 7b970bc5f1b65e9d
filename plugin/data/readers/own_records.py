"""The records behind one loader of a user's data module. They stay with the user's data set, and are read on demand.

A data set may draw random numbers, as one with a random flip does. The pixels that are used then come from a secret
seed for each record, and those under one fixed seed serve to recognise a record in a later run.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from lightning_wgt.console import progress
from lightning_wgt.data.images import Mask, MaskSource, fingerprint, identifying, watching_for_random_sets
from lightning_wgt.data.loaders import indices_of, only_prefetches
from lightning_wgt.data.own_patients import patients_in
from lightning_wgt.data.pixels import Stored
from lightning_wgt.data.readers.catalog import Records
from lightning_wgt.data.records import (
    RecordForm,
    blank,
    first_of,
    image_and_label,
    is_a_mask,
    mask_of,
    shared_form,
    values_of,
)
from lightning_wgt.errors import UsageError
from lightning_wgt.privacy.secret_seeds import generators_in, secretly_seeded
from lightning_wgt.randomness import state_of
from lightning_wgt.tasks.names import Label

_FIXED_KEY, _SPOT_CHECKS = 0, 8
_KEPT_OPTIONS = (
    "collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


class Look(NamedTuple):
    """What one reading shows of a record."""

    shape: tuple[int, ...]
    lowest: list[float]
    highest: list[float]
    label: list[Any]
    """Of a mask, the numbers that it holds."""
    mask_key: int
    """A hash of the mask, or 0 without one."""


class OwnLoader:
    """One of the user's loaders. `patients` is the option of that name."""

    def __init__(self, loader: Any, split: str, patients: Any = None) -> None:
        self.name, self._patients = f"the {split} data", patients
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if (indices := indices_of(loader)) is None:
            raise UsageError(
                f"The records of {self.name} cannot be listed. It needs one DataLoader with a batch_size, on a Dataset "
                "with an index and some records, and with no sampler but torch's random, subset or weighted one."
            )
        self.dataset, self.indices = loader.dataset, indices
        self.weights = sampler.weights.numpy() if isinstance(sampler, data.WeightedRandomSampler) else None
        self.batch_size, self.drop_last = loader.batch_sampler.batch_size, loader.batch_sampler.drop_last
        self.options = {name: getattr(loader, name) for name in _KEPT_OPTIONS[: 1 if only_prefetches(loader) else None]}
        self._example: Any = None
        self.is_random = False
        """Known once there are `looks`."""

    def __getstate__(self) -> dict[str, Any]:
        """Another process has generators of its own."""
        return {name: value for name, value in vars(self).items() if name != "_generators"}

    @cached_property
    def _generators(self) -> list[Any]:
        return generators_in(self.dataset)

    def record(self, index: int, key: int | None = None) -> Any:
        """Under `key`, or else under the fixed seed. What it draws depends on no other record."""
        seed = _FIXED_KEY if key is None else key + index
        identity: AbstractContextManager[Any] = identifying() if key is None else nullcontext()
        with secretly_seeded(seed, self._generators), identity:
            return first_of(self.dataset[index])

    @cached_property
    def looks(self) -> list[Look]:
        """Of each record that the loader draws, under the fixed seed."""
        for indices in (self.indices[:1], self.indices):  # Setting the seeds for each record is slow, and often idle.
            with secretly_seeded(_FIXED_KEY, self._generators), watching_for_random_sets() as wrapped:
                before = state_of(self._generators)
                found = self._looks(indices, self.dataset.__getitem__)
                self.is_random = bool(wrapped) or state_of(self._generators) != before
            if self.is_random:
                return self._looks(self.indices, self.record)
        return found

    @property
    def is_repeatable(self) -> bool:
        """A data set may draw from a generator that cannot be found. That shows only if records are read twice."""
        spots = self.indices[:: max(len(self.indices) // _SPOT_CHECKS, 1)].tolist()
        return all(torch.equal(*(values_of(image_and_label(self.record(n))[0]) for _ in range(2))) for n in spots)

    @cached_property
    def patients(self) -> NDArray[Any] | None:
        """Of each record that is drawn."""
        return None if (found := patients_in(self.dataset, self._patients)) is None else found[self.indices]

    def _looks(self, indices: NDArray[np.int64], read: Callable[[int], Any]) -> list[Look]:
        found: list[Look] = []
        for index in progress(indices.tolist(), "Reading records"):
            image, label = image_and_label(record := first_of(read(index)))
            try:
                values = values_of(image)
            except UsageError as error:
                raise UsageError(f"Cannot use record {index} of {self.name}: {error}.") from error
            self._example = shared_form(self._example, blank(record)) if found else blank(record)
            lowest, highest = (ends.tolist() for ends in values.flatten(1).aminmax(dim=1))
            mask = mask_of(label, values.ndim) if is_a_mask(label, image) else None
            numbers = np.ravel(label).tolist() if mask is None else mask.unique().tolist()
            found.append(
                Look(tuple(values.shape), lowest, highest, numbers, mask is not None and fingerprint(mask.numpy()))
            )
        return found

    @property
    def example(self) -> Any:
        """A `blank` record with only those fields and lengths that all records have."""
        assert self.looks
        return self._example


@dataclass
class OwnRecords(Records):
    """In 8 bits, which is all that a release or a picture needs. A module is given the user's own records."""

    loaded: OwnLoader
    labels: Sequence[Label]
    form: RecordForm
    shape: tuple[int, ...] | None
    key: int | None = None

    def load(self, index: int) -> Stored:
        loaded, place = self.loaded, int(self.loaded.indices[index])
        record = loaded.record(place, self.key) if loaded.is_random else first_of(loaded.dataset[place])
        return Stored((self.form.unit_image(record, self.shape) * 255).round().byte().numpy())

    def describe(self, index: int) -> str:
        return f"record {self.loaded.indices[index]} of {self.loaded.name}"

    def under(self, key: int) -> "OwnRecords":
        """With the pixels of a secret key, if they are random, and these as their twins."""
        found = replace(self, key=key)
        found.twins, found.repeatable = self if self.loaded.is_random else None, self.loaded.is_repeatable
        return found


class OwnMasks(MaskSource):
    """`sides` are those at which the images are read."""

    def __init__(self, records: OwnRecords, sides: Sequence[int]) -> None:
        self._loaded, self._key, self._sides = records.loaded, records.key, tuple(sides)

    def masks(self) -> list[Mask]:
        return [Mask(self, index, look.mask_key) for index, look in enumerate(self._loaded.looks)]

    def as_saved(self, index: int) -> torch.Tensor:
        record = self._loaded.record(int(self._loaded.indices[index]), self._key)
        return mask_of(image_and_label(record)[1], len(self._sides) + 1).byte()

    def at(self, index: int) -> torch.Tensor:
        return torch.nn.functional.interpolate(self.as_saved(index)[None, None], self._sides, mode="nearest-exact")[
            0, 0
        ]
