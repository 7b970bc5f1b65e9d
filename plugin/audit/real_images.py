"""Where the audits find real images, with our data modules or a user's own."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import IterableDataset, Subset, default_collate

from lightning_wgt.audit.membership import Labelled, as_targets
from lightning_wgt.data.datamodule import BATCH_HOOKS
from lightning_wgt.data.images import ImageProvider, ImageSet, independent, sites_of, whole_of
from lightning_wgt.data.patches import central_patch, patch_for
from lightning_wgt.data.records import image_and_label
from lightning_wgt.errors import UsageError
from lightning_wgt.patches import patched
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.release.release import Release, facts_of, networks_of
from lightning_wgt.synthesis.spaces.networks import PublicNetwork, name_of
from lightning_wgt.tasks import Task
from lightning_wgt.trainers import changes_undone

_BATCH, _FEWEST_OUTSIDERS = 64, 10


@dataclass(frozen=True)
class _Loaded:
    """The records that a user's loader draws from, and how it joins them."""

    dataset: Any
    collate: Callable[[list[Any]], Any]


def synthetic_images(trainer: L.Trainer) -> Release | None:
    """The release that is being trained on, if any."""
    return _release_in(getattr(trainer.datamodule, "release", None) or trainer.train_dataloader)  # type: ignore[attr-defined]


def network_that_made(release: Release, trainer: L.Trainer) -> PublicNetwork | None:
    """The first network of a release that was made with any. Only the data module knows of a local file for it."""
    chosen = getattr(trainer.datamodule, "public_networks", ())  # type: ignore[attr-defined]
    for name in networks_of(release)[:1]:
        with seeded(0):
            own = next((one for one in chosen if name_of(one) == name), name)
            network = PublicNetwork(own, release.image_shape, trainer.strategy.root_device)
        if network.checksum not in " ".join(facts_of(release)["public_models"]):
            raise UsageError(f"The release was made with other weights of {name} than those that could be loaded.")
        return network
    return None


def _release_in(data: Any) -> Release | None:
    while hasattr(data, "dataset"):
        data = data.dataset
    whole = whole_of(data) if isinstance(data, ImageSet) else None
    return whole if isinstance(whole, Release) else None


def real_images(trainer: L.Trainer, split: str) -> Any:
    """The real `"train"` or `"test"` images at this site, for `sample`, or None."""
    module = trainer.datamodule  # type: ignore[attr-defined]
    if hasattr(module, "private_images_for_audit"):
        try:
            return _of_the_same_sites(module.private_images_for_audit(split), module.private_images_for_audit("train"))
        except UsageError:  # No test images, or a rank that has the release but not its source.
            return None
    if split == "train":
        return _real_records(trainer.train_dataloader)
    held_out = _real_records(_test_loader(module) if is_overridden("test_dataloader", module) else None)
    return _real_records(trainer.val_dataloaders) if held_out is None else held_out


def drawn_like_the_members(trainer: L.Trainer) -> ImageSet | None:
    """Real images that only chance kept out of this site's training, if our own data module has enough of them."""
    module = trainer.datamodule  # type: ignore[attr-defined]
    images = module.outsider_images() if isinstance(module, ImageProvider) else None
    return images if images is not None and len(independent(images)) >= _FEWEST_OUTSIDERS else None


def has_own_test_images(trainer: L.Trainer) -> bool:
    module = trainer.datamodule  # type: ignore[attr-defined]
    return isinstance(module, ImageProvider) and module.has_own_test_split()


def are_one_set(first: Any, second: Any) -> bool:
    """Samplers of an unknown kind may split one data set, and then nothing is known to be held out."""
    return _unwrapped(first) is _unwrapped(second)


def _test_loader(module: L.LightningDataModule) -> Any:
    with seeded(0):
        with suppress(AttributeError, TypeError):
            if getattr(loader := module.test_dataloader(), "dataset", ...) is not None:
                return loader
        module.setup("test")  # Only if need be: a second setup may split the data anew.
        return module.test_dataloader()


def _real_records(loader: Any) -> Any:
    dataset = getattr(loader, "dataset", None)
    if dataset is None or _release_in(dataset) is not None:
        return None
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # Lightning wraps it to shard it.
    with suppress(AttributeError, TypeError, ValueError):  # Only a flat list of indices names a subset.
        if (indices := np.asarray(sampler.indices)).ndim == 1 and indices.dtype.kind in "iu":  # type: ignore[union-attr]
            dataset = Subset(dataset, indices.tolist())
    if isinstance(dataset, Subset) and isinstance(dataset.dataset, ImageSet):
        dataset = dataset.dataset.subset(dataset.indices)
    return as_loaded_by(loader, dataset)


def as_loaded_by(loader: Any, dataset: Any) -> Any:
    collate = getattr(loader, "collate_fn", default_collate)
    return dataset if collate is default_collate else _Loaded(dataset, collate)


def _unwrapped(records: Any) -> Any:
    return records.dataset if isinstance(records, _Loaded) else records


def _of_the_same_sites(images: ImageSet, trained_on: ImageSet) -> ImageSet:
    """Keep the held-out images of the sites that were trained on. An attack could tell others by their scanner."""
    own, wanted = sites_of(images), sites_of(trained_on)
    same = None if own is None or wanted is None else np.isin(own, wanted)
    return images.subset(same) if same is not None and same.sum() > 1 else images


def has_batch_hooks(trainer: L.Trainer) -> bool:
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    return any(is_overridden(hook, owner) for hook in BATCH_HOOKS for owner in owners)


def pixels(records: Any, count: int) -> torch.Tensor:
    """Up to `count` images as the data set gives them, before a collate function normalises or mixes them."""
    with suppress(TypeError, RuntimeError, UsageError):  # Pictures, and images of several sizes, need that function.
        return sample(_unwrapped(records), count)[0]
    return sample(records, count)[0]


def batches_of(images: ImageSet, trainer: L.Trainer) -> Callable[[], Iterator[torch.Tensor]]:
    """All of them as the module is given them, and anew at each call."""
    parts = torch.arange(len(images)).split(4 * _BATCH)
    return lambda: (sample(images.subset(part), len(part), trainer)[0] for part in parts)


def sample(records: Any, count: int, trainer: L.Trainer | None = None, task: Task | None = None) -> Labelled:
    """Up to `count` images and labels, the same each time. With a `trainer`, as its module is given them.

    Of an image that is segmented in patches, it is the central patch.
    """
    hooked = trainer if trainer is not None and has_batch_hooks(trainer) else None
    data = getattr(trainer, "datamodule", None)
    if isinstance(records, ImageSet) and isinstance(data, ImageProvider):
        evaluated = data.as_evaluated(records)
        records = evaluated if evaluated is records else _Loaded(evaluated, data.batch_of)
    has_masks = task is not None and task.has_masks
    if isinstance(records, ImageSet) and hooked is None and not has_masks:
        return records.some(count)
    dataset, collate = _unwrapped(records), records.collate if isinstance(records, _Loaded) else default_collate
    images, labels = [], []
    patch = _sides_in_training(trainer) if has_masks else None
    with seeded(0), torch.no_grad(), _batch_hooks(hooked) if hooked else nullcontext(lambda batch: batch) as prepare:
        if isinstance(dataset, IterableDataset):
            chosen = itertools.islice(dataset, count)
        else:
            order = np.random.default_rng(0).permutation(len(dataset))
            chosen = itertools.islice((dataset[int(index)] for index in order), count)
        while part := list(itertools.islice(chosen, 1 if has_masks else _BATCH)):
            found, given = (torch.as_tensor(own).cpu() for own in image_and_label(prepare(collate(part))))
            found, given = (own.as_subclass(torch.Tensor) for own in (found, as_targets(given, found, task)))
            if has_masks and (patch := patch or patch_for(found.shape[2:]) or found.shape[2:]):
                found, given = central_patch(found, patch), central_patch(given, patch)
            images.append(found)
            labels.append(given)
    return torch.cat(images), torch.cat(labels)


def _sides_in_training(trainer: Any) -> Sequence[int] | None:
    """A user's training records may be patches, beside held-out volumes that are whole and differ in size."""
    loader = getattr(trainer, "train_dataloader", None)
    if not hasattr(getattr(loader, "dataset", None), "__len__"):
        return None
    with seeded(0):
        return image_and_label(loader.collate_fn([loader.dataset[0]]))[0].shape[2:]  # type: ignore[union-attr]


@contextmanager
def _batch_hooks(trainer: L.Trainer) -> Iterator[Callable[[Any], Any]]:
    """Run the batch hooks as in validation, without augmentation. What they learn or log meanwhile is undone."""
    module = trainer.lightning_module
    with (
        changes_undone(trainer),
        patched(trainer.state, "TrainerState.stage", RunningStage.VALIDATING),
        patched(trainer, "Trainer._loggers", [DummyLogger() for _ in trainer.loggers]),
        patched(module, "LightningModule.log", lambda *_, **__: None),
    ):
        module.eval()
        yield lambda batch: module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch))
