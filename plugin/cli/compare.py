"""`lightning-wgt compare`."""

import json
import math
import time
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from lightning_wgt.audit.features import WeightsUnavailableError, load_features
from lightning_wgt.audit.fid import Reference
from lightning_wgt.cli import console
from lightning_wgt.cli.options import method_options, read_options, require_out_apart_from_data
from lightning_wgt.common.files import write_file
from lightning_wgt.comparison import opacus_arm, out_folder, results
from lightning_wgt.comparison.arms import ARMS, recipes_for
from lightning_wgt.comparison.launch import run_tasks
from lightning_wgt.comparison.report import page as report
from lightning_wgt.comparison.splits import count_units, unit_of, with_val_in_training
from lightning_wgt.comparison.training import Task
from lightning_wgt.data.images import ImageSet, sites_of
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import UsageError, notify, require_count
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.private.cache import digest_of
from lightning_wgt.evolution.private.job import Job
from lightning_wgt.evolution.release.release import MANIFEST, Release, require_room_for_release
from lightning_wgt.privacy.events import Budget, require_positive

_TEST_FRACTION = 0.2
_MAY_CHANGE_ON_RESUME = (
    "arms",
    "epsilon",
    "repeats",
    "resume",
    "config",
    "out",
    "data",
    "accelerator",
    "fid_features",
    "fid_weights",
    "fid_images",
)


def run(options: Namespace) -> None:
    tasks = _plan(options)
    method = Method.of(method_options(options))
    out_folder.require_usable(options.out, resume=options.resume)
    require_out_apart_from_data(options)
    splits = _read(options)
    _check_data(splits, tasks)
    if sites_of(splits.train) is not None:
        tasks = [replace(task, partition="site") for task in tasks]
        _check_sites(splits.train, tasks)
    reference, left_out = _fid_reference(options, splits.train, tasks)

    settings = {name: value for name, value in vars(options).items() if name not in _MAY_CHANGE_ON_RESUME}
    settings["data"] = _digests(splits)
    with out_folder.holding(options.out, settings, resume=options.resume):
        about_releases = {
            task.name: _release(task, method, splits.train, reference, options.fid_images)
            for task in tasks
            if task.release_folder
        }
        run_tasks([task for task in tasks if not task.result_file.exists()], splits)
        total = out_folder.total_epsilon(options.out, options.delta)
        outcome = results.collect(tasks, about_releases, splits) | {
            "total_epsilon": total,
            "abandoned_attempts": len(out_folder.abandoned_attempts(options.out)),
            "left_out": left_out,
        }
        write_file(options.out / "results.json", json.dumps(outcome, indent=1, allow_nan=False).encode())
        write_file(options.out / "report.html", report.render(outcome, tasks, splits.train).encode(errors="replace"))
    print(results.as_text(outcome))
    print(f"\nReport: {options.out / 'report.html'} (it shows private images)")
    for task in tasks:
        if task.release_folder and task.budget:
            print(f"May be published at ε = {task.budget.epsilon:g}: {task.release_folder}")
    if total is not None:
        print(f"All releases and private models in {options.out} together have ε = {total:g}.")
        print(results.about_the_total(outcome))


def _read(options: Namespace) -> Splits:
    as_given = Splits.read(options.data, read_options(options), 0.0, _TEST_FRACTION)
    splits = with_val_in_training(as_given)
    added = len(splits.train) - len(as_given.train)
    if added and out_folder.earlier_settings(options.out).get("data") == _digests(as_given):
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


def _plan(options: Namespace) -> list[Task]:
    budgets = [Budget(epsilon, options.delta) for epsilon in dict.fromkeys(options.epsilon)]
    for name in ("devices", "repeats"):
        require_count(f"--{name}", getattr(options, name))
    require_count("--fid-images", options.fid_images, minimum=2)
    require_positive("--attack-seconds", options.attack_seconds)
    enough_gpus = torch.cuda.device_count() >= options.devices
    if options.accelerator == "cuda" and not enough_gpus:
        raise UsageError(
            f"--devices {options.devices} needs as many GPUs, but there are {torch.cuda.device_count()}. Lower it."
        )
    accelerator = "cuda" if enough_gpus and options.accelerator != "cpu" else "cpu"
    tasks = []
    for name, recipe in recipes_for(options.arms, options.recipes).items():
        arm = ARMS[name]
        for budget in budgets if arm.is_private else [None]:
            for repeat in range(options.repeats):
                ranks = 1 if arm.strategy == "auto" else options.devices
                task = Task(
                    name, repeat, budget, recipe, options.model, ranks, accelerator, options.attack_seconds, options.out
                )
                folder = "release" if (budget, repeat) == (budgets[0], 0) else task.name.replace(name, "release")
                tasks.append(replace(task, release_folder=options.out / folder) if arm.synthetic else task)
    return tasks


def _check_data(splits: Splits, tasks: list[Task]) -> None:
    ranks = max(task.ranks for task in tasks)
    if len(splits.test) < 2 or len(splits.train) < 8 * ranks:
        raise UsageError(
            f"{len(splits.train)} training and {len(splits.test)} test images are too few to compare anything on "
            f"{ranks} devices. Add images, or lower --devices."
        )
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


def _fid_reference(options: Namespace, private: ImageSet, tasks: list[Task]) -> tuple[Reference | None, list[str]]:
    if options.fid_features == "none" or not any(task.release_folder for task in tasks):
        return None, []
    try:
        features = load_features(options.fid_features, options.fid_weights)
    except WeightsUnavailableError as error:
        if options.fid_features != "auto":
            raise
        message = f"FID is left out, because no pretrained model could be had. {error}".replace(
            "weights=", "--fid-weights"
        )
        notify(message)
        return None, [message]
    return Reference(features, private.some(options.fid_images)[0], torch.device(tasks[0].accelerator)), []


def _release(
    task: Task, method: Method, private: ImageSet, reference: Reference | None, fid_images: int
) -> dict[str, Any]:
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
    distance = None if reference is None else asdict(reference.distance(release.some(fid_images)[0]))
    return {"fid": distance, "seconds": json.loads(timing.read_bytes())["seconds"], "statement": release.statement}
