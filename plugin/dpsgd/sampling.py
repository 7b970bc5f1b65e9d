"""Poisson sampling in place of an ordinary `DataLoader`'s shuffling, which the accountant does not cover."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.loaders import only_prefetches
from lightning_wgt.data.records import blank
from lightning_wgt.dpsgd.batches import Stack, collated, joined, map_fields
from lightning_wgt.dpsgd.plan import Sampling
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.secret_seeds import generators_in, secretly_seeded, seeded_apart
from lightning_wgt.randomness import seeded

_KEPT_OPTIONS = (
    "num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers",
)  # fmt: skip
_MOST_RECORDS_OF_A_PATIENT = 16
_Draw = tuple[list[list[int]], bool, int]
"""The indices of each unit, whether they are in the sample, and the key for the data set's random transforms."""


class Piece(NamedTuple):
    """One batch of a Poisson sample."""

    stacks: list[Stack]
    sample: int
    """Tells one Poisson sample from the next."""
    is_empty: bool
    """Lightning needs a batch, so an empty piece holds a unit that is not in the sample and must not be trained on."""


@dataclass
class _PoissonDraws(data.Sampler[_Draw]):
    members: list[NDArray[np.int64]]
    rate: float
    steps: int
    pieces: int
    noise: NoiseSource
    shuffled: Callable[[NDArray[np.int64]], NDArray[np.int64]]

    def __len__(self) -> int:
        return self.steps * self.pieces

    def __iter__(self) -> Iterator[_Draw]:
        for _ in range(self.steps):
            for piece in self.noise.poisson_sample(len(self.members), self.rate, self.pieces):
                units = self.shuffled(piece) if len(piece) else self.noise.choice(np.arange(len(self.members)), 1)
                yield _draw([self.members[unit] for unit in units], self.noise, in_sample=bool(len(piece)))


def _draw(units: list[NDArray[np.int64]], noise: NoiseSource, *, in_sample: bool) -> _Draw:
    return [noise.choice(indices, _MOST_RECORDS_OF_A_PATIENT).tolist() for indices in units], in_sample, noise.key()


@dataclass
class _Reader(data.Dataset[tuple[list[Stack], bool]]):
    """Reads and collates a draw, in a loader's worker or in the main process."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    generators: list[Any]

    def __getitem__(self, draw: _Draw) -> tuple[list[Stack], bool]:
        units, in_sample, key = draw
        indices = [index for unit in units for index in unit]
        with secretly_seeded(key, self.generators):
            # Another data set's way of reading many records at once might mix them, by padding for example.
            is_ours = type(self.dataset) is ImageSet
            read = iter(self.dataset.__getitems__(indices)) if is_ours else map(self.dataset.__getitem__, indices)
            draws_nothing = (
                is_ours or type(self.dataset) is data.TensorDataset
            ) and self.collate is data.default_collate
            records = ([next(read) for _ in unit] for unit in (units if draws_nothing else seeded_apart(units, key)))
            return collated(records, self.collate), in_sample


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    """A user's code expects to find its own data set in the worker's description."""
    description: Any = data.get_worker_info()
    object.__setattr__(description, "dataset", description.dataset.dataset)
    if own_start is not None:
        own_start(worker)


def _unchanged(value: Any) -> Any:
    return value


class PoissonLoader(data.DataLoader[Any]):
    """`steps` Poisson samples an epoch, each in `pieces` batches for Lightning to accumulate.

    `members` has the indices of each unit. `current` holds the units of the batch that was last handed out. `units` is
    the size in the plan, which peers may be told, and `expected` the number in a batch by that plan.

    A GPU's rounding can depend on a unit's place in the batch. In the order of the data set, one more unit would move
    all that follow it. If the loader `shuffles`, it is as if that unit had moved a single one, to the end.
    """

    def __init__(
        self,
        loader: Any,
        members: list[NDArray[np.int64]],
        sampling: Sampling,
        steps: int,
        pieces: int,
        noise: NoiseSource,
        shuffles: bool = False,
    ) -> None:
        super().__init__(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
        self.units, self.current, self.is_handed_out = sampling.records, Piece([], 0, True), False
        self._original, self._members, self._noise, self._pieces = loader, members, noise, pieces
        self._reader = _Reader(loader.dataset, loader.collate_fn, [])
        self.expected = max(round(sampling.rate * sampling.records / pieces), 1)
        self._shuffled = noise.for_purpose(4).shuffled if shuffles else _unchanged
        self._draws = self._loader_of(_PoissonDraws(members, sampling.rate, steps, pieces, noise, self._shuffled))

    def every_unit(self, rate: float = 1.0) -> Iterator[list[Stack]]:
        """Each unit once, a batch at a time. With a `rate`, each is taken by a coin of its own."""
        self._find_generators()
        size = self._original.batch_sampler.batch_size
        chosen = self._noise.poisson_sample(len(self._members), rate)[0] if rate < 1 else np.arange(len(self._members))
        chosen = self._shuffled(chosen)
        batches = [[self._members[n] for n in chosen[start : start + size]] for start in range(0, len(chosen), size)]
        draws = [_draw(batch, self._noise, in_sample=True) for batch in batches]
        return (stacks for stacks, _ in progress(self._loader_of(draws), "Measuring the data"))

    def form(self) -> Any:
        """A batch of one unit, with nothing of that unit in it."""
        ((stacks, _),) = self._loader_of([_draw([self._members[0][:1]], self._noise, in_sample=True)])
        return blank(joined(stacks)[0], 0)

    def _loader_of(self, draws: Any) -> data.DataLoader[Any]:
        # Workers that are threads would share the global generators, which each draw seeds for itself.
        kept = () if only_prefetches(self._original) else _KEPT_OPTIONS
        return data.DataLoader(
            self._reader,
            batch_size=None,
            sampler=draws,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, self._original.worker_init_fn),
            **{name: getattr(self._original, name) for name in kept},
        )

    def _find_generators(self) -> None:
        self._reader.generators = generators_in(SimpleNamespace(dataset=self.dataset, collate=self.collate_fn))

    def __len__(self) -> int:
        return len(self._draws)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._find_generators()
        for position, (stacks, in_sample) in enumerate(self._draws):
            self.current = Piece(stacks, self.current.sample + (position % self._pieces == 0), not in_sample)
            self.is_handed_out = True
            yield joined(stacks)[0]


def made_up_batch(loader: Any, unit: NDArray[np.int64], copies: int, noise: NoiseSource) -> Any:
    """In the form that `loader` gives to so many copies of a unit, with random fractions, and 1 for whole numbers."""
    (batch,) = PoissonLoader(loader, [unit] * copies, Sampling(copies, 1.0, 1), 1, 1, noise)

    def made_up(field: Any) -> Any:
        if not torch.is_tensor(field):
            return field
        return torch.rand_like(field) if field.is_floating_point() else torch.ones_like(field)

    with seeded(0):
        return map_fields(made_up, batch)
