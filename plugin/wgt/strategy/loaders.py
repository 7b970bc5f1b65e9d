"""Data loaders of different sites: telling them from shards, and making them end together."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler

from lightning_wgt.errors import UsageError
from lightning_wgt.peers.group import Group
from lightning_wgt.randomness import seeded

_PROBED_RECORDS = 8


class Cycled:
    """A loader that starts over until it has given `length` batches."""

    def __init__(self, loader: Any, length: int) -> None:
        vars(self).update(loader=loader, length=length)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(itertools.chain.from_iterable(itertools.repeat(self.loader)), self.length)

    def __getattr__(self, name: str) -> Any:
        if "loader" not in vars(self):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)


def length_of(thing: Any) -> int | None:
    try:
        return len(thing) if isinstance(thing, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def require_one_dataset_if_sharded(loader: Any, group: Group, *, compare_records: bool) -> None:
    """Collective. Refuse to let Lightning shard data that differ between the ranks.

    The peers learn the data set's length, and with `compare_records` a sum over a few records, without noise. So that
    is only for data whose raw gradients they receive anyway.
    """
    samplers = (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    sharded = any(isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 for sampler in samplers)
    signature = _signature_of(loader) if sharded and compare_records else None
    first, *others = group.all_gather((len(loader.dataset), signature) if sharded else None)
    for rank, theirs in enumerate(others, start=1):
        if first and theirs and (first[0] != theirs[0] or _clearly_differ(first[1], theirs[1])):
            raise UsageError(
                f"Rank 0 and rank {rank} have different data ({first[0]} and {theirs[0]} records), but Lightning would "
                "shard it as if it were one data set, and each site would use only a part of its own. Pass "
                "Trainer(use_distributed_sampler=False) to keep each site's data whole, or give all ranks the same."
            )


def _clearly_differ(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and not math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-6)


def _signature_of(loader: Any) -> float | None:
    """If the loader has workers, one of them reads: a file that the data set opened here would be shared by all."""
    if not getattr(loader, "num_workers", 0):
        return _signature(loader.dataset)
    options = {name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context")}
    (signature,) = DataLoader(
        loader.dataset,
        None,
        sampler=[0],
        num_workers=1,
        collate_fn=_in_a_worker,
        generator=torch.Generator(),
        **options,
    )
    return signature


def _in_a_worker(_: Any) -> float | None:
    return _signature(torch.utils.data.get_worker_info().dataset)  # type: ignore[union-attr]


def _signature(dataset: Any) -> float | None:
    """One number that sums up a few records, or None if a second reading gives another number."""
    readings = []
    for _ in range(2):
        with seeded(0):
            indices = np.linspace(0, len(dataset) - 1, min(_PROBED_RECORDS, len(dataset))).astype(int).tolist()
            readings.append(_total([dataset[index] for index in indices]))
    return readings[0] if readings[0] == readings[1] else None


def _total(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        return float(value.detach().double().abs().sum())
    if isinstance(value, np.ndarray | np.generic | int | float | Image.Image):
        numbers = np.asarray(value)
        return float(np.abs(numbers.astype(np.float64)).sum()) if numbers.dtype.kind in "biuf" else 0.0
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return sum(position * _total(item) for position, item in enumerate(value, start=1))
    return 0.0
