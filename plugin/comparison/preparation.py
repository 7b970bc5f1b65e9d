"""All that comes before a comparison spends: its runs, its images, and the refusal of what cannot work."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from lightning_wgt.comparison import opacus_arm, out_folder
from lightning_wgt.comparison.arms import ARMS, pretrained_recipe, recipes_for
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import count_units, with_outsiders, with_val_in_training
from lightning_wgt.comparison.training import Task
from lightning_wgt.data.images import ImageSet, sites_of, unit_of
from lightning_wgt.data.options import EMBEDDED_DIGITS
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.data.reading import require_apart
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.private.cache import digest_of
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.cohort import cohort_for_a_run

_TEST_FRACTION, _OUTSIDERS = 0.2, 0.1
_FEW_IMAGES = 20_000
_SYNTHETIC_IMAGES_TO_EMBED = 2000


class Comparison(NamedTuple):
    settings: Settings
    tasks: list[Task]
    method: Method
    splits: Splits
    listed: ImageSet
    """The training split, with the outsiders that were taken from it."""


def prepare(settings: Settings) -> Comparison:
    """Nothing is written to the output folder."""
    cohort_for_a_run(settings.cohort)
    if settings.outsiders is None:
        settings = replace(settings, outsiders=_stored_share(settings))
    tasks = _plan(settings)
    method = settings.evolution.method(settings.networks())
    if settings.pretrained and not method.moves_by_gradients:
        method = replace(method, images=method.images or _SYNTHETIC_IMAGES_TO_EMBED)
    out_folder.require_usable(settings.out, resume=settings.resume)
    for task in tasks:
        if task.model_folder and task.model_folder.exists() and not any(task.folder.rglob(out_folder.RESULT)):
            raise UsageError(
                f"{task.model_folder} has lost its run in {task.folder}, so the total ε would miss it. Restore that "
                "folder, or choose another --out."
            )
    require_apart(settings.out, settings.data, settings.reading)
    listed, splits = _read(settings)
    if settings.pretrained:
        tasks = [for_a_pretrained_model(task, splits.train) for task in tasks]
    elif len(splits.train) < _FEW_IMAGES and settings.data != EMBEDDED_DIGITS:
        notify(
            f"With under {_FEW_IMAGES:,} images, private models that start from nothing are often poor. Add "
            "--pretrained to start from a public network."
        )
    out_folder.fixed_settings(settings, digests_of(splits))
    _check_data(splits, tasks)
    if sites_of(splits.train) is not None:
        tasks = [replace(task, partition="site") for task in tasks]
        _check_sites(splits.train, tasks)
    return Comparison(settings, tasks, method, splits, listed)


def _stored_share(settings: Settings) -> float:
    return (
        float(out_folder.earlier_settings(settings.out).get("outsiders", _OUTSIDERS)) if settings.resume else _OUTSIDERS
    )


def _read(settings: Settings) -> tuple[ImageSet, Splits]:
    """The training split, and the splits once the outsiders are taken from it."""

    def finished(splits: Splits) -> tuple[ImageSet, Splits]:
        splits = splits.without_overlaps() if settings.reading.drop_overlaps else splits
        return splits.train, with_outsiders(splits, settings.outsiders or 0.0, _TEST_FRACTION)

    as_given = Splits.read(settings.data, settings.reading, 0.0, _TEST_FRACTION, strict=bool(settings.outsiders))
    splits = with_val_in_training(as_given)
    added = len(splits.train) - len(as_given.train)
    if (
        added
        and not settings.outsiders
        and out_folder.earlier_settings(settings.out).get("data") == digests_of(as_given)
    ):
        notify("This comparison began without the val split, and goes on without it. A new one would train on it.")
        return finished(as_given)
    if len(as_given.val):
        notify(
            f"No arm tunes by validation, so {added} of the {len(as_given.val)} val images join the training images."
            + (" The others are copies, or belong to test patients." if len(splits.val) else "")
        )
    listed, splits = finished(splits)
    if held_back := len(listed) - len(splits.train):
        notify(
            f"{held_back:,} of the {len(listed):,} training images are kept out of training, so that the membership "
            "attacks have outsiders that are drawn like the members. --outsiders 0 trains on all."
        )
    return listed, splits


def digests_of(splits: Splits) -> list[str]:
    return [digest_of(splits.train), digest_of(splits.test)]


def _plan(settings: Settings) -> list[Task]:
    budgets = settings.budgets()
    enough_gpus = torch.cuda.device_count() >= settings.devices
    if settings.accelerator == "cuda" and not enough_gpus:
        raise UsageError(
            f"--devices {settings.devices} needs as many GPUs, but there are {torch.cuda.device_count()}. Lower it."
        )
    accelerator = "cuda" if enough_gpus and settings.accelerator != "cpu" else "cpu"
    tasks = []
    for name, recipe in recipes_for(settings.arms, settings.recipes).items():
        arm = ARMS[name]
        for budget in budgets if arm.is_private else [None]:
            for repeat in range(settings.repeats):
                ranks = 1 if arm.strategy == "auto" else settings.devices
                task = Task(name, repeat, budget, recipe, ranks, accelerator, settings)
                stem = "release-pooled" if arm.pooled else "release"
                folder = stem if (budget, repeat) == (budgets[0], 0) else task.name.replace(name, stem)
                tasks.append(replace(task, release_folder=settings.out / folder) if arm.synthetic else task)
    return tasks


def for_a_pretrained_model(task: Task, images: ImageSet) -> Task:
    mu = gaussian_mu(task.budget) if task.budget and ARMS[task.arm].dpsgd else None
    default = partial(pretrained_recipe, size=count_units(images), mu=mu, ranks=task.ranks)
    return replace(task, recipe=recipes_for([task.arm], task.settings.recipes, default)[task.arm])


def _check_data(splits: Splits, tasks: list[Task]) -> None:
    ranks = max(task.ranks for task in tasks)
    if len(splits.test) < 2 or len(splits.train) < 8 * ranks:
        raise UsageError(
            f"{len(splits.train)} training and {len(splits.test)} test images are too few to compare anything on "
            f"{ranks} devices. Add images, train on all with --outsiders 0, or lower --devices."
        )
    if splits.test.multilabel and not np.ptp(splits.test.labels, axis=0).any():
        raise UsageError("No finding has test images both with and without it, so none can be scored. Add images.")
    if len(np.unique(splits.train.labels)) < 2:
        raise UsageError("Only one class has training images, and a classifier needs at least two. Add another class.")
    for task in {task.arm: task for task in tasks}.values():
        task.classifier(splits.train)
    for task in tasks:
        if task.arm == "opacus" and task.repeat == 0:
            _check_opacus(task, splits.train)
        if ARMS[task.arm].dpsgd and (patients := count_units(splits.train)) < 8 * task.ranks:
            raise UsageError(
                f"{patients} training patients are too few for {task.arm}, which needs 8 on each of its devices. "
                "Add patients, train on all with --outsiders 0, or leave it out of --arms."
            )


def _check_opacus(task: Task, images: ImageSet) -> None:
    if unit_of(images) == "patient":
        raise UsageError(
            "The data names patients, but Opacus's guarantee covers single images. Leave opacus out of --arms: dpsgd "
            "covers whole patients."
        )
    network, schedule = task.classifier(images).network, task.schedule(images)
    assert network is not None
    assert task.budget is not None
    opacus_arm.gradient_mode(network, images.image_shape)
    batches = math.ceil(len(images) / schedule.batch_size)
    opacus_arm.require_reachable(task.budget, 1 / batches, schedule.epochs * batches)


def _check_sites(images: ImageSet, tasks: list[Task]) -> None:
    """Each site spends the whole budget, so a patient at two of them would lose more than the stated ε."""
    sites = split_across_sites(images, max(task.ranks for task in tasks), "site")
    by_site = [task.arm for task in tasks if task.arm == "dpsgd_wgt" or ARMS[task.arm].pooled]
    if sum(map(count_units, sites)) > count_units(images) and by_site:
        raise UsageError(
            f"Some patients have training images at several sites, and the ε of {by_site[0]} would not hold for them. "
            f"List each patient under one site, or leave {by_site[0]} out of --arms."
        )
