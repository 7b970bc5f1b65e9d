"""What a user's loader draws from, as far as torch's samplers and wrappers can be seen through."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils import data

from lightning_wgt.data.images import ImageSet, origins_of
from lightning_wgt.data.partition import SiteSampler

LISTED_TWICE = (
    "The training data lists a record more than once, which would multiply its ε. List each once: balance classes "
    "with DPSGD(balance=True), and augment inside the data set's __getitem__."
)
_OF_ALL_RECORDS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, SiteSampler)


def drawn_by(sampler: Any, count: int) -> NDArray[np.int64] | None:
    """The indices that it can give, of a data set of `count` records. None for a sampler of an unknown kind."""
    if type(sampler) is data.SubsetRandomSampler:
        return np.arange(count)[[int(index) for index in sampler.indices]]
    if type(sampler) is data.WeightedRandomSampler:
        return np.flatnonzero(sampler.weights.numpy() > 0)
    return np.arange(count) if type(sampler) in _OF_ALL_RECORDS else None


def indices_of(loader: Any) -> NDArray[np.int64] | None:
    """Of the records that a plain loader draws, if there are any."""
    is_plain = isinstance(loader, data.DataLoader) and type(loader.batch_sampler) is data.BatchSampler
    if not is_plain or isinstance(loader.dataset, data.IterableDataset):
        return None
    found = drawn_by(loader.batch_sampler.sampler, len(loader.dataset))
    return found if found is not None and len(found) else None


def for_each_record(dataset: Any, of_a_part: Callable[[Any], Any]) -> NDArray[Any] | None:
    """`of_a_part` lists something for the records of a data set that wraps no other, or gives None."""
    if type(dataset) is data.ConcatDataset:
        parts = [for_each_record(part, of_a_part) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)  # type: ignore[arg-type]
    if type(dataset) is data.Subset:
        whole = for_each_record(dataset.dataset, of_a_part)
        return None if whole is None else whole[np.asarray(dataset.indices, dtype=np.int64)]
    if type(dataset).__module__.startswith("lightning_wgt.") and hasattr(dataset, "dataset"):
        return for_each_record(dataset.dataset, of_a_part)
    return None if (found := of_a_part(dataset)) is None else np.asarray(found)


def lists_a_record_twice(dataset: Any, indices: NDArray[np.int64]) -> bool:
    return len(np.unique(_origins(dataset)[indices], axis=0)) < len(indices)


def only_prefetches(loader: Any) -> bool:
    """MONAI's `ThreadDataLoader` gives a plain loader's batches, unless it is told to repeat each."""
    return type(loader).__module__ == "monai.data.thread_buffer" and loader.repeats == 1


def is_image_folder(dataset: Any) -> bool:
    return any(kind.__name__ == "DatasetFolder" for kind in type(dataset).__mro__)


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
        rows, base = origins_of(dataset)
    elif isinstance(dataset, data.TensorDataset) and (first := dataset.tensors[0]).stride(0):
        rows, base = first.data_ptr() + rows * first.stride(0) * first.itemsize, 0
    elif is_image_folder(dataset) and len(dataset.samples) == len(rows):
        rows, base = np.array([hash(Path(path).resolve()) for path, _ in dataset.samples], dtype=np.int64), 1
    return np.stack([np.full_like(rows, base), rows], axis=1)
