"""Poisson sampling in place of an ordinary `DataLoader`'s shuffling, which the accountant does not cover."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils import data

from lightning_wgt.data.images import ImageSet, has_groups
from lightning_wgt.data.sampler import SiteSampler
from lightning_wgt.dpsgd.records import made_up_like
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.privacy.noise import NoiseSource

_KEPT_OPTIONS = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor",
    "persistent_workers",
)  # fmt: skip


def records_and_batch_size(loader: Any) -> tuple[data.Dataset[Any], int]:
    """What an ordinary loader draws from and how many at a time.

    Refuses a loader that Poisson sampling would change.
    """
    if not isinstance(loader, data.DataLoader):
        raise UsageError(f"DPSGD needs one DataLoader for training, not a {type(loader).__name__}.")
    if isinstance(loader.dataset, data.IterableDataset):
        raise UsageError("DPSGD cannot draw Poisson samples from an IterableDataset. Use a Dataset with an index.")
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        raise UsageError(
            f"DPSGD would bypass what {type(loader).__name__} does to its batches. Use a plain DataLoader."
        )
    batches = loader.batch_sampler
    if type(batches) is not data.BatchSampler:
        raise UsageError(
            f"DPSGD cannot replace a {type(batches).__name__} batch sampler by Poisson sampling. "
            "Give the DataLoader a batch_size and no batch_sampler."
        )
    sampler, dataset = batches.sampler, loader.dataset
    if type(sampler) is data.SubsetRandomSampler:
        dataset = data.Subset(dataset, [int(index) for index in sampler.indices])
    elif type(sampler) not in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, SiteSampler):
        raise UsageError(
            f"DPSGD cannot replace a {type(sampler).__name__} by Poisson sampling, which gives every record the same "
            "chance. Use shuffle=True, and balance classes with a weight on each record's loss."
        )
    origins = _origins(dataset)
    if len(np.unique(origins, axis=0)) < len(origins):
        raise UsageError(
            "The training data lists a record more than once, which would multiply its ε. List each once: balance "
            "classes with a weight on each record's loss, and augment inside the data set's __getitem__."
        )
    if isinstance(dataset, data.ConcatDataset) and len(set(map(len, dataset.datasets))) < len(dataset.datasets):  # type: ignore[arg-type]
        notify(
            "The training data joins data sets of equal length. If they are versions of the same images, such as "
            "plain and flipped, DPSGD's ε is too small. List each image once, and augment in __getitem__."
        )
    if has_groups(dataset):
        raise UsageError(
            "The images are grouped by patient, but DPSGD's guarantee covers one image and not one patient. Keep one "
            "image of each patient, or use PEDataModule, which covers whole patients."
        )
    if not len(dataset):  # type: ignore[arg-type]
        raise UsageError("The training data set is empty.")
    return dataset, batches.batch_size


def _origins(dataset: Any) -> NDArray[np.int64]:
    """For each record, which data set it comes from and where in that, as far as wrappers can be seen through."""
    if isinstance(dataset, data.ConcatDataset):
        return np.concatenate([_origins(part) for part in dataset.datasets])
    if isinstance(dataset, data.Subset):
        return _origins(dataset.dataset)[np.asarray(dataset.indices, dtype=np.int64)]
    if isinstance(getattr(dataset, "dataset", None), data.Dataset) and len(dataset.dataset) == len(dataset):
        return _origins(dataset.dataset)
    rows, base = np.arange(len(dataset)), id(dataset)
    if isinstance(dataset, ImageSet):
        rows, base = dataset._rows, id(dataset._pixels)
    elif isinstance(dataset, data.TensorDataset) and (first := dataset.tensors[0]).stride(0):
        rows, base = first.data_ptr() + rows * first.stride(0) * first.itemsize, 0
    elif any(kind.__name__ == "DatasetFolder" for kind in type(dataset).__mro__) and len(dataset.samples) == len(rows):
        rows, base = np.array([hash(Path(path).resolve()) for path, _ in dataset.samples], dtype=np.int64), 1
    return np.stack([np.full_like(rows, base), rows], axis=1)


def shards(loader: Any) -> bool:
    """Whether the ranks share this loader's data set, where otherwise each has a site's own."""
    sampler = loader.batch_sampler.sampler
    return isinstance(sampler, data.DistributedSampler) and sampler.num_replicas > 1


def check_sites(sizes: list[int], *, shared: bool) -> None:
    if shared and len(set(sizes)) > 1:
        raise UsageError(
            f"The ranks have different data ({sizes} records), but Lightning would shard it as if it were one data "
            "set. Pass Trainer(use_distributed_sampler=False) to keep each site's data whole."
        )
    if not shared and len(set(sizes)) < len(sizes):
        notify(
            f"Some ranks have equally many records ({sizes}). DPSGD's ε is for a record on one rank: if they in fact "
            "hold the same records, it is too small. Then give each rank its own, or leave use_distributed_sampler on."
        )


class Piece(NamedTuple):
    sample: int
    """Tells one Poisson sample from the next."""
    size: int


@dataclass
class _PoissonBatches(data.Sampler[list[int]]):
    records: int
    rate: float
    steps: int
    pieces: int
    noise: NoiseSource

    def __len__(self) -> int:
        return self.steps * self.pieces

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self.steps):
            for piece in self.noise.poisson_sample(self.records, self.rate, self.pieces):
                yield piece.tolist()


@dataclass
class _CountingCollate:
    collate: Callable[[list[Any]], Any]

    def __call__(self, records: list[Any]) -> tuple[Any, int]:
        return self.collate(records) if records else None, len(records)


class PoissonLoader(data.DataLoader[Any]):
    """`steps` Poisson samples an epoch, each in `pieces` batches for Lightning to accumulate.

    `current` describes the batch last handed out. An empty one holds the made-up `filler`, which must be ignored.
    """

    def __init__(
        self, loader: Any, dataset: data.Dataset[Any], rate: float, steps: int, pieces: int, noise: NoiseSource
    ) -> None:
        self.template = self.filler = made_up_like(loader.dataset[0], np.random.default_rng(0), 0)
        self.expected_size = len(dataset) * rate / pieces  # type: ignore[arg-type]
        self.collate = loader.collate_fn
        self.current = Piece(0, 0)
        self._pieces = pieces
        super().__init__(
            dataset,
            batch_sampler=_PoissonBatches(len(dataset), rate, steps, pieces, noise),  # type: ignore[arg-type]
            collate_fn=_CountingCollate(loader.collate_fn),
            **{name: getattr(loader, name) for name in _KEPT_OPTIONS},
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for position, (batch, size) in enumerate(super().__iter__()):
            self.current = Piece(self.current.sample + (position % self._pieces == 0), size)
            yield batch if size else self.collate([copy.deepcopy(self.filler)])
