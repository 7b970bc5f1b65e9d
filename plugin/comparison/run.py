"""A whole comparison: plan the runs, refuse what cannot work before any budget is spent, train, and report."""

import json
import math
import time
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_wgt.audit.features import WeightsUnavailableError, load_features
from lightning_wgt.audit.fid import Reference
from lightning_wgt.common import console
from lightning_wgt.common.files import write_file
from lightning_wgt.common.pretrained import backbone_for
from lightning_wgt.common.progress import progress
from lightning_wgt.common.public_network import name_of
from lightning_wgt.comparison import opacus_arm, out_folder, results
from lightning_wgt.comparison.arms import ARMS, pretrained_recipe, recipes_for
from lightning_wgt.comparison.launch import run_tasks
from lightning_wgt.comparison.published.card import Description, publish
from lightning_wgt.comparison.published.model_files import WEIGHTS
from lightning_wgt.comparison.report import page as report
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import count_units, unit_of, with_val_in_training
from lightning_wgt.comparison.training import Task
from lightning_wgt.data.images import ImageSet, inferred_settings, sites_of
from lightning_wgt.data.options import EMBEDDED_DIGITS
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.data.reading import require_apart
from lightning_wgt.data.splits import Splits
from lightning_wgt.dpsgd.statement import about_pretrained, in_words
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.private.cache import digest_of
from lightning_wgt.evolution.private.job import Job
from lightning_wgt.evolution.release.release import MANIFEST, Release, require_room_for_release
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget

_TEST_FRACTION = 0.2
_FEW_IMAGES = 20_000
_SYNTHETIC_IMAGES_TO_EMBED = 2000


def compare(settings: Settings) -> tuple[dict[str, Any], list[Task]]:
    """Fill the output folder. Returns the content of its `results.json`, and the runs."""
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
    splits = _read(settings).without_overlaps() if settings.reading.drop_overlaps else _read(settings)
    if settings.pretrained:
        tasks = [for_a_pretrained_model(task, splits.train) for task in tasks]
    elif len(splits.train) < _FEW_IMAGES and settings.data != EMBEDDED_DIGITS:
        notify(
            f"With under {_FEW_IMAGES:,} images, private models that start from nothing are often poor. Add "
            "--pretrained to start from a public network."
        )
    _check_data(splits, tasks)
    if sites_of(splits.train) is not None:
        tasks = [replace(task, partition="site") for task in tasks]
        _check_sites(splits.train, tasks)
    reference, left_out = _fid_reference(settings, method, splits.train, tasks)

    with out_folder.locked(settings, _digests(splits)):
        about_releases = {
            task.name: _release(task, method, splits.train, reference) for task in tasks if task.release_folder
        }
        unfinished = [task for task in tasks if not task.result_file.exists()]
        _embed_once(unfinished, splits)
        run_tasks(unfinished, splits)
        outcome: dict[str, Any] = results.collect(tasks, about_releases, splits) | {
            "total_epsilon": out_folder.total_epsilon(settings.out, settings.delta),
            "abandoned_attempts": len(out_folder.abandoned_attempts(settings.out)),
            "left_out": left_out,
        }
        for task, run in zip(tasks, outcome["runs"], strict=True):
            _describe_model(task, run, splits.train)
        write_file(settings.out / "results.json", json.dumps(outcome, indent=1, allow_nan=False).encode())
        write_file(settings.out / "report.html", report.render(outcome, tasks, splits.train).encode(errors="replace"))
    return outcome, tasks


def _read(settings: Settings) -> Splits:
    """The `val` images train too, unless the folder holds a comparison that was started without them."""
    as_given = Splits.read(settings.data, settings.reading, 0.0, _TEST_FRACTION)
    splits = with_val_in_training(as_given)
    added = len(splits.train) - len(as_given.train)
    if added and out_folder.earlier_settings(settings.out).get("data") == _digests(as_given):
        notify("This comparison began without the val split, and goes on without it. A new one would train on it.")
        return as_given
    if len(as_given.val):
        notify(
            f"No arm tunes by validation, so {added} of the {len(as_given.val)} val images join the training images."
            + (" The others are copies, or belong to test patients." if len(splits.val) else "")
        )
    return splits


def _digests(splits: Splits) -> list[str]:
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
                folder = "release" if (budget, repeat) == (budgets[0], 0) else task.name.replace(name, "release")
                tasks.append(replace(task, release_folder=settings.out / folder) if arm.synthetic else task)
    return tasks


def for_a_pretrained_model(task: Task, images: ImageSet) -> Task:
    mu = gaussian_mu(task.budget) if task.budget and ARMS[task.arm].dpsgd else None
    default = partial(pretrained_recipe, size=count_units(images), mu=mu, ranks=task.ranks)
    return replace(task, recipe=recipes_for([task.arm], task.settings.recipes, default)[task.arm])


@torch.no_grad()
def _embed_once(tasks: list[Task], splits: Splits) -> None:
    """A frozen backbone remembers its features, and the ranks get them from here, so no arm computes them again."""
    frozen = [task for task in tasks if task.settings.pretrained and task.recipe.tune == "head"]
    if frozen:
        model = frozen[0].classifier(splits.train).to(frozen[0].accelerator)
        releases = [Release.load(task.release_folder) for task in frozen if task.release_folder]
        for images in (splits.train, splits.test, *releases):
            for indices in progress(torch.arange(len(images)).split(64), "Embedding images"):
                model(images.take(indices).to(model.device))


def _describe_model(task: Task, run: dict[str, Any], images: ImageSet) -> None:
    if not (task.folder / WEIGHTS).exists():  # A user may have deleted it, and the results still stand.
        return
    statement, settings = run["statement"], task.settings
    if task.budget and not statement and settings.model not in ("cnn", "lenet"):
        notify(
            f"{task.name} is not published: the first release trained it with a known seed for dropout, so its ε is "
            "false if the model has any. Train it again in another --out."
        )
        return
    if task.budget and not statement:  # The first release stored none for DP-SGD.
        statement = in_words(task.budget, {"planned", *["sites"] * (task.ranks > 1), *inferred_settings(images)}, [])
    elif task.release_folder and run.get("pretrained"):
        statement += f" {about_pretrained(run['pretrained'])}"
    if task.release_folder:
        statement = f"This model was trained on synthetic images alone. {statement}"
    architecture = backbone_for(settings.model) if settings.pretrained else settings.model
    Description(
        images.classes, list(images.image_shape), list(settings.reading.intensity_range or ()) or None, architecture,
        bool(settings.pretrained), task.recipe.tune, run["epsilon"], run["delta"], unit_of(images), statement,
        images.multilabel,
    ).write(task.folder)  # fmt: skip
    if task.model_folder:
        publish(task.folder, task.model_folder)


def _check_data(splits: Splits, tasks: list[Task]) -> None:
    ranks = max(task.ranks for task in tasks)
    if len(splits.test) < 2 or len(splits.train) < 8 * ranks:
        raise UsageError(
            f"{len(splits.train)} training and {len(splits.test)} test images are too few to compare anything on "
            f"{ranks} devices. Add images, or lower --devices."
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
                "Add patients, or leave it out of --arms."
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
    if sum(map(count_units, sites)) > count_units(images) and any(task.arm == "dpsgd_wgt" for task in tasks):
        raise UsageError(
            "Some patients have training images at several sites, and the ε of dpsgd_wgt would not hold for them. "
            "List each patient under one site, or leave dpsgd_wgt out of --arms."
        )


def _fid_reference(
    settings: Settings, method: Method, private: ImageSet, tasks: list[Task]
) -> tuple[Reference | None, list[str]]:
    """The real images' side of FID, or else a sentence that says why FID is left out."""
    if settings.fid_features == "none" or not any(task.release_folder for task in tasks):
        return None, []
    try:
        features = load_features(settings.fid_features, settings.fid_weights, list(map(name_of, method.pretrained)))
    except WeightsUnavailableError as error:
        if settings.fid_features != "auto":
            raise
        message = f"FID is left out, because no pretrained model could be had. {error}".replace(
            "weights=", "--fid-weights"
        )
        notify(message)
        return None, [message]
    return Reference(features, private.some(settings.fid_images)[0], torch.device(tasks[0].accelerator)), []


def _release(task: Task, method: Method, private: ImageSet, reference: Reference | None) -> dict[str, Any]:
    """Make the task's release unless it exists, and return what the results say about it."""
    assert task.budget is not None
    folder, timing = task.release_folder, task.folder / out_folder.SYNTHESIS
    assert folder is not None
    if not (folder / MANIFEST).exists():
        console.say(f"Making synthetic images at ε = {task.budget.epsilon:g}")
        start = time.monotonic()
        job = Job(task.budget, method, device=torch.device(task.accelerator))
        release = job.run(private, task.folder / "evolution", before_spending=lambda: require_room_for_release(folder))
        if not timing.exists():
            write_file(timing, json.dumps({"seconds": time.monotonic() - start}).encode())
        release.save(folder)
    release = Release.load(folder)
    if Budget(release.epsilon, release.delta) != task.budget or not timing.exists():
        raise UsageError(
            f"{folder} is not this comparison's release at ε = {task.budget.epsilon:g}. Keep the first --epsilon as "
            "it was."
        )
    distance = None if reference is None else asdict(reference.distance(release.some(task.settings.fid_images)[0]))
    return {"fid": distance, "seconds": json.loads(timing.read_bytes())["seconds"], "statement": release.statement}
