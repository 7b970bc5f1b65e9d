"""Reading a `Dataset` that draws random numbers, as one with a random flip does.

Under a known seed, one more record would shift the draws of every record after it, and change far more than its own
term in a sum. So the pixels that are used come from a read under a secret seed.

Those pixels differ from one read to the next, but hold-outs, sites and caches must recognise a record. So such a
`Dataset` is read a second time, with the generators put back to one fixed state before each record. That gives each
record pixels that depend on nothing but itself. They identify it, and are used for nothing else.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.console import progress
from lightning_wgt.data.images import fingerprint, identifying, is_repeatable, watching_for_random_sets
from lightning_wgt.privacy.secret_seeds import generators_in, reseed, secretly_seeded
from lightning_wgt.randomness import random_state, set_random_state, state_of
from lightning_wgt.tasks.names import Label

UNREPEATABLE = (
    "The Dataset is random in a way that gives its records no lasting identity, so two reads of it look like "
    "different data. Take the randomness out of it, and augment with train_transform= instead."
)

# Stored caches identify records by their pixels under this seed, so it must never change.
_FIXED_KEY = 0
_SPOT_CHECKS = 16

Record = tuple[NDArray[Any], tuple[Label, int]]
"""An image's stored values, and its label with the width of its vector, or with 0 if it is none."""


class Read(NamedTuple):
    records: list[Record]
    twins: list[Record] | None = None
    """The same records under the fixed seed, if they were drawn at random."""
    repeatable: bool = True
    """Whether the records can be recognised in another read."""


def read_secretly(
    dataset: Any, read_all: Callable[[], list[Record]], read_one: Callable[[int], Record] | None, key: int
) -> Read:
    """`read_one` is None for an `IterableDataset`. The random generators are left as they were."""
    own = generators_in(dataset)
    with secretly_seeded(key, own), watching_for_random_sets() as wrapped:
        before = state_of(own)
        records = read_all()
        is_random = bool(wrapped) or state_of(own) != before
    if read_one is None and wrapped:  # Its pixels were drawn earlier, so a second read would only seem to agree.
        return Read(records, None, repeatable=False)
    if read_one is None:
        return _stream_again(records, read_all, own) if is_random else Read(records)
    with _under_the_fixed_seed(read_one, own) as read_twin:
        indices = range(len(records))
        twins = [read_twin(index) for index in progress(indices, "Identifying images")] if is_random else records
        # The Dataset may use a generator that is not seeded here. That shows only if some records are read twice.
        spots = np.unique(np.linspace(0, len(records) - 1, _SPOT_CHECKS).astype(int)).tolist() if records else []
        repeatable = all(_identity(read_twin(index)) == _identity(twins[index]) for index in spots)
    if not is_random:
        return Read(records, None, repeatable)
    labels = [label for _, label in records]
    # A Dataset that makes its images up gives one image for each class under the fixed seed, which identifies nothing.
    if len(set(map(_identity, twins))) <= len(set(labels)) < len(records):
        return Read(records, None, repeatable=False)
    has_fixed_labels = labels == [label for _, label in twins]
    return Read(records, twins, repeatable and has_fixed_labels and all(map(is_repeatable, wrapped)))


@contextmanager
def _under_the_fixed_seed(read_one: Callable[[int], Record], own: Sequence[Any]) -> Iterator[Callable[[int], Record]]:
    with secretly_seeded(_FIXED_KEY, own), identifying():
        start = random_state()

        def read_twin(index: int) -> Record:
            if own:
                reseed(_FIXED_KEY, own)
            else:
                set_random_state(start)  # This has the same effect, and is several times faster.
            return read_one(index)

        yield read_twin


def _stream_again(records: list[Record], read_all: Callable[[], list[Record]], own: Sequence[Any]) -> Read:
    """A stream's records cannot be paired with those of a second read, because their order may be random.

    If only the order is, the fixed seed's order is used, so that all ranks have the same one.
    """
    with secretly_seeded(_FIXED_KEY, own):
        again = read_all()
    if sorted(map(_identity, again)) == sorted(map(_identity, records)):
        return Read(again)
    return Read(records, None, repeatable=False)


def _identity(record: Record) -> tuple[int, tuple[Label, int]]:
    return fingerprint(record[0]), record[1]
