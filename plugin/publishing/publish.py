"""`publish`: the folder of a model that was trained in the user's own Trainer."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_wgt.data.datamodule import ImageDataModule, loaders_of
from lightning_wgt.data.images import (
    ImageSet,
    intensity_range_of,
    is_multilabel,
    made_up_like,
    masks_of,
    provenance_of,
    wrapped_by,
)
from lightning_wgt.data.loaders import indices_of
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.own_data import OwnData
from lightning_wgt.data.patches import patch_of
from lightning_wgt.data.records import Scale, image_and_label
from lightning_wgt.data.transforms import transform_of
from lightning_wgt.dpsgd.callback import DPSGD
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import make_folder, replacing, write_file
from lightning_wgt.logits import Logits, task_of_a_module
from lightning_wgt.publishing.export import ONNX, Scaled, exported
from lightning_wgt.publishing.guarantees import Guarantee, guarantee_of
from lightning_wgt.publishing.model_folder import WEIGHTS, Description
from lightning_wgt.publishing.preprocessing import Preprocessing, preprocessing_of
from lightning_wgt.randomness import seeded
from lightning_wgt.tasks import Task
from lightning_wgt.weights import as_the_fit_left_it, weights_of


def publish(
    trainer: L.Trainer,
    folder: str | os.PathLike[str],
    *,
    data: Any = None,
    classes: Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    intensity_range: Sequence[float] | None = None,
) -> None:
    """Write the Trainer's module as a folder that may leave the building, after a fit with `DPSGD` or on a release.

    The folder holds the weights, the exported model and a card, and `lightning-wgt predict` reads it without your
    code. A model that has no guarantee is refused. On several ranks the first writes, and the others return at once.

    Args:
        trainer: One whose fit has ended.
        folder: A new or an empty one.
        data: The data module or the loader of the fit. Only `ddp_spawn` and `ddp_notebook` need it.
        classes: The names of the module's outputs. By default those that the data has.
        size: The side, or (height, width), of the model's input, if your images differ in size.
        intensity_range: The values of your own data set's records that mean black and white, if they cannot be told.

    These models are refused:

    - One that was fitted with neither `DPSGD` nor a release, or with an `insecure_seed`.
    - One that was trained before the private fit. If that was on public data, load its weights into a new module.
      Weights that you load count as public, because nothing can check that. A pretrained BatchNorm that ran without
      `eval()` counts as trained.
    - One that has changed since, as it does if you load the best checkpoint or set a temperature. On a plain
      `DataLoader` of a release, only training and BatchNorm can be noticed. Under `ddp_spawn`, only changes to the
      `state_dict` can.

    Black and white are taken from `intensity_range`, or from the records' type, a `Normalize` in their transform or
    their lying within [0, 1]. Otherwise they are the records' own extremes, unless a single image or patient would
    decide those.
    """
    if not isinstance(trainer, L.Trainer):
        raise UsageError(f"publish takes the Trainer that has fitted the model, not a {type(trainer).__name__}.")
    options, folder = ReadOptions.among(locals()), Path(folder).absolute()
    if not trainer.is_global_zero:
        return
    if isinstance(data, L.LightningDataModule) and trainer.datamodule is None:  # type: ignore[attr-defined]
        trainer.datamodule = data  # type: ignore[attr-defined]
    guarantee = guarantee_of(trainer, trainer.datamodule)  # type: ignore[attr-defined]
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder, and nothing was changed. Publish to a new one.")
    own, read = _data_of(trainer, data, guarantee, options)
    is_plain = read is not None and (len(read.image_shape) > 3 or patch_of(read))
    preprocessing = Preprocessing.of(read) if read is not None and is_plain else preprocessing_of(own)
    if is_plain and transform_of(own.train.dataset) is not None:
        preprocessing = preprocessing._replace(scale=None)
    _require_nothing_private(own, preprocessing, guarantee)
    module, batch = trainer.lightning_module, own.batch_of([own.black_record(tuple(preprocessing.patch or ()))])
    network_of = partial(network_for_files, trainer, batch, preprocessing, own.task)
    with torch.no_grad():
        outputs = network_of(len(own.classes) if own.task.has_masks else None)(
            torch.zeros(1, *preprocessing.input_shape)
        ).shape[1]
    names = own.classes if own.has_class_names else list(map(str, range(outputs)))
    if len(names) > outputs:
        raise UsageError(
            f"There are {len(names)} classes, but the module has {outputs} outputs. Name those in classes=."
        )
    network = network_of(len(names))
    _require_the_same(network, network_of(len(names), as_the_fit_left_it(module)), preprocessing.input_shape)
    files = {WEIGHTS: weights_of(module)} | exported(network, preprocessing.input_shape, with_onnx=True)
    about = Description(
        names, [], None, None, False, "head", guarantee.budget.epsilon, guarantee.budget.delta, guarantee.unit,
        guarantee.statement, not own.task.one_class_each, target=own.task.key,
    )  # fmt: skip
    make_folder(folder.parent)
    with replacing(folder) as scratch:
        scratch.mkdir()
        for name, content in files.items():
            write_file(scratch / name, content, public=True)
        described(about, preprocessing, _images_behind(trainer, own)).write(scratch, public=True)
    if preprocessing.scale is None or ONNX not in files:
        notify(f"`lightning-wgt predict` cannot use {folder}. Its card says what others need to know.")


def network_for_files(
    trainer: Any, batch: Any, preprocessing: Preprocessing, task: Task, classes: int | None = None, module: Any = None
) -> torch.nn.Module:
    """From the images that `predict` makes of files to the logits of the Trainer's module. `batch` shows its form."""
    logits = Logits(module or trainer.lightning_module, batch, hooks=trainer, classes=classes, task=task).cpu().float()
    like = image_and_label(batch)[0]
    return Scaled(logits, preprocessing.scale or Scale(), like.float() if like.is_floating_point() else like)


def described(about: Description, preprocessing: Preprocessing, images: ImageSet | None) -> Description:
    """`images` are those that this package read from files for the user's data set, if any."""
    return replace(
        about,
        image_shape=list(preprocessing.shape),
        framing=preprocessing.framing,
        patch=preprocessing.patch,
        mask_values=next((list(mask.source.written) for mask in masks_of(images)), []) if images is not None else [],
        is_preprocessing_known=preprocessing.scale is not None,
        intensity_range=list(intensity_range_of(images) or ()) or None,
        old_reading=images is not None and provenance_of(images).old_reading,
    )


def images_in(dataset: Any) -> ImageSet | None:
    if isinstance(dataset, ImageSet):
        return dataset
    return next((found for part in wrapped_by(dataset) if (found := images_in(part)) is not None), None)


def _images_behind(trainer: Any, own: OwnData) -> ImageSet | None:
    data = trainer.datamodule
    if isinstance(data, ImageDataModule) and data.own_data is None:
        return data.real_splits().train
    return images_in(own.train.dataset)


def _data_of(trainer: Any, loader: Any, guarantee: Guarantee, options: ReadOptions) -> tuple[OwnData, ImageSet | None]:
    """And the images, if this package has read them."""
    data = None if isinstance(loader, DataLoader) else trainer.datamodule
    if any(map(is_multilabel, (trainer.lightning_module, data))):
        options = replace(options, multilabel=True)
    if isinstance(data, ImageDataModule):
        if data.own_data is not None and not (options.classes or options.size or options.intensity_range):
            return data.own_data, None
        if data.own_data is None:
            # These images are known to lie in [0, 1], so made-up ones show all that the transforms do.
            images = made_up_like(data.training_images(), 8)
            options = replace(options, classes=options.classes or tuple(images.classes), task=images.task.key)
            return OwnData({"train": DataLoader(data.as_evaluated(images))}, options), data.training_images()
        data = data.source if isinstance(data.source, L.LightningDataModule) else None
    loops = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop, "test": trainer.test_loop}
    loaders, data = loaders_of(data, trainer) if data is not None else ({}, None)
    for split, loop in loops.items() if data is None else ():
        source = loop._data_source
        found = source.dataloader() if source.instance is not None and source.is_defined() else None
        if isinstance(found := loader if split == "train" and loader is not None else found, DataLoader):
            loaders[split] = found
    if not loaders:
        raise UsageError("The Trainer does not have the data of its fit. Give it as publish(..., data=...).")
    keys = next((own.patient_keys for own in trainer.callbacks if isinstance(own, DPSGD)), None)
    groups = keys.tolist() if keys is not None and "train" in loaders else None
    # Only their transform and collation are needed, so the other splits may lack labels.
    loaders = {split: own for split, own in loaders.items() if split == "train" or indices_of(own) is not None}
    read = partial(OwnData, loaders, groups=groups, module=data, reads_every_split=False)
    own = read(options)
    with seeded(0):
        batch = own.train.options["collate_fn"]([own.train.record(int(index)) for index in own.train.indices[:1]])
    if (task := task_of_a_module(trainer.lightning_module, batch)) is not None:
        return read(replace(options, task=task.key)), None
    has_vectors = len(own.train.looks[0].label) > 1 and guarantee.release is None
    return read(replace(options, multilabel=True)) if has_vectors else own, None


@torch.no_grad()
def _require_the_same(network: torch.nn.Module, earlier: torch.nn.Module, shape: Sequence[int]) -> None:
    """The exported model also holds what the module keeps outside its `state_dict`."""
    with seeded(0):
        images = torch.rand(2, *shape)
    if not torch.equal(*(seeded(0)(own)(images.clone()) for own in (network, earlier))):
        raise UsageError(
            "The module no longer computes what it did when the private fit ended. A temperature or a threshold that "
            "was set afterwards is outside ε. Call publish straight after trainer.fit."
        )


def _require_nothing_private(own: OwnData, preprocessing: Preprocessing, guarantee: Guarantee) -> None:
    """Class names and a range of values may be read off the records only if no single unit decides them."""
    lacks_patients = guarantee.unit == "patient" and not own.has_patients
    if own.extremes.objection or (lacks_patients and preprocessing.is_inferred):
        raise UsageError(
            "The range of the images' values would be read off the private records, and might give one of them away. "
            "Say which values are black and white, with publish(..., intensity_range=(black, white))."
        )
    if own.shape_objection:
        raise UsageError(own.shape_objection)
    if own.has_class_names and (lone := own.classes_of_one_unit()):
        raise UsageError(
            f"The class name {lone[0]!r} rests on a single {guarantee.unit}, and would give it away. If the names are "
            "public knowledge, give them as publish(..., classes=[...])."
        )
