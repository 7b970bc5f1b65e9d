"""What a user's training loader draws from: which records, and whose they are."""

from collections.abc import Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils import data

from lightning_wgt.data.images import ImageSet, inferred_settings
from lightning_wgt.data.loaders import LISTED_TWICE, drawn_by, is_image_folder, lists_a_record_twice, only_prefetches
from lightning_wgt.data.own_patients import patients_in
from lightning_wgt.data.patients import hashed
from lightning_wgt.errors import UsageError, notify

WOULD_BE_SHARDED = (
    "but Lightning would shard it as one data set. Pass Trainer(use_distributed_sampler=False) to keep each site's "
    "data whole."
)


def patient_keys(groups: Any) -> NDArray[np.uint64]:
    if not isinstance(groups, Sized):
        raise UsageError("groups must list the patient of each record of the training data set, in their order.")
    return hashed(groups, len(groups), None)  # type: ignore[arg-type]


def units_of(loader: Any, groups: NDArray[np.uint64] | None, *, balances: bool) -> tuple[list[NDArray[np.int64]], str]:
    """The indices of each patient, or of each record if no patients are named, and which of the two it is."""
    indices = _indices(loader, balances)
    patients = _patients(loader.dataset) if groups is None else groups
    if patients is None:
        return list(indices[:, None]), "record"
    if len(patients) != len(loader.dataset):
        raise UsageError(
            f"groups names {len(patients)} patients' records, but the training data set has {len(loader.dataset)}. "
            "Give one patient for each record that is left after the hold-outs. With ImageDataModule, use a manifest "
            "with a patient column, which also keeps patients whole in the hold-outs."
        )
    indices = indices[np.argsort(patients[indices], kind="stable")]
    return np.split(indices, np.unique(patients[indices], return_index=True)[1][1:]), "patient"


def _patients(dataset: Any) -> NDArray[np.uint64] | None:
    if (found := patients_in(dataset)) is None or found.dtype == np.uint64:
        return found
    return patient_keys(found.tolist())


def inferred_in(dataset: Any) -> set[str]:
    """The settings that were read off the private files."""
    if isinstance(dataset, ImageSet):
        return set(inferred_settings(dataset))
    parts = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", ())
    return set().union(*map(inferred_in, parts), ["classes"] * is_image_folder(dataset))


def _indices(loader: Any, balances: bool) -> NDArray[np.int64]:
    """Of the records that an ordinary loader draws from. Refuses a loader that Poisson sampling would change."""
    if not isinstance(loader, data.DataLoader):
        raise UsageError(f"DPSGD needs one DataLoader for training, not a {type(loader).__name__}.")
    if isinstance(loader.dataset, data.IterableDataset):
        raise UsageError("DPSGD cannot draw Poisson samples from an IterableDataset. Use a Dataset with an index.")
    if type(loader).__iter__ is not data.DataLoader.__iter__ and not only_prefetches(loader):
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
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # Lightning wraps it to shard it.
    indices = drawn_by(sampler, len(dataset))  # type: ignore[arg-type]
    if indices is None or (type(sampler) is data.WeightedRandomSampler and not balances):
        raise UsageError(
            f"DPSGD cannot replace a {type(sampler).__name__} by Poisson sampling, which gives every record the same "
            "chance. Use shuffle=True. To balance the classes, pass DPSGD(balance=True)."
        )
    if type(sampler) is data.RandomSampler and sampler.num_samples != len(indices):
        raise UsageError(
            "DPSGD draws its own samples, so it cannot follow RandomSampler(num_samples=...). Use shuffle=True, and "
            "shorten an epoch with Trainer(limit_train_batches=...)."
        )
    if lists_a_record_twice(dataset, indices):
        raise UsageError(LISTED_TWICE)
    if isinstance(dataset, data.ConcatDataset) and len(set(map(len, dataset.datasets))) < len(dataset.datasets):  # type: ignore[arg-type]
        notify(
            "The training data joins data sets of equal length. If they are versions of the same images, such as "
            "plain and flipped, DPSGD's ε is too small. List each image once, and augment in __getitem__."
        )
    if not len(indices):
        raise UsageError("The training data set is empty.")
    return indices


def shards(loader: Any) -> bool:
    """Whether the ranks share this loader's data set, where otherwise each has a site's own."""
    sampler = loader.batch_sampler.sampler
    return isinstance(sampler, data.DistributedSampler) and sampler.num_replicas > 1


def check_sites(sizes: list[int], *, shared: bool) -> None:
    """These are the true sizes, which only the ranks of one machine or one site may tell each other."""
    if shared and len(set(sizes)) > 1:
        raise UsageError(f"The ranks have different data ({sizes} records or patients), {WOULD_BE_SHARDED}")
    if not shared and len(set(sizes)) < len(sizes):
        notify(
            f"Some ranks have equally many records ({sizes}). DPSGD's ε is for a record on one rank: if they in fact "
            "hold the same records, it is too small. Then give each rank its own, or leave use_distributed_sampler on."
        )
