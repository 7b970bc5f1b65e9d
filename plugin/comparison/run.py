"""A whole comparison: make the releases, train and attack each arm, and write the results and the pages."""

import json
import time
from dataclasses import asdict
from typing import Any

import torch

from lightning_wgt.audit.features import WeightsUnavailableError, load_features
from lightning_wgt.audit.fid import Reference
from lightning_wgt.common import console
from lightning_wgt.common.files import write_file
from lightning_wgt.common.pretrained import backbone_for
from lightning_wgt.common.progress import progress
from lightning_wgt.common.public_network import name_of
from lightning_wgt.comparison import out_folder, results
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.costs import still_to_spend
from lightning_wgt.comparison.launch import release_of_sites, run_tasks
from lightning_wgt.comparison.preparation import digests_of, prepare
from lightning_wgt.comparison.published.card import Description, publish
from lightning_wgt.comparison.published.model_files import WEIGHTS
from lightning_wgt.comparison.report import findings, summary
from lightning_wgt.comparison.report import page as report
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.training import Task
from lightning_wgt.data.images import ImageSet, inferred_settings, unit_of
from lightning_wgt.data.splits import Splits
from lightning_wgt.dpsgd.statement import about_pretrained, in_words
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.private.job import Job
from lightning_wgt.evolution.release.release import MANIFEST, Release, require_room_for_release
from lightning_wgt.privacy.cohort import cohort_for_a_run
from lightning_wgt.privacy.events import Budget


def compare(settings: Settings) -> tuple[dict[str, Any], list[Task]]:
    """Fill the output folder. Returns the content of its `results.json`, and the runs."""
    comparison = prepare(settings)
    settings, tasks, method, splits, listed = comparison
    if (cohort := cohort_for_a_run(settings.cohort)) is not None:
        cohort._require_room(list(still_to_spend(comparison).values()))
    reference, left_out = _fid_reference(settings, method, splits.train, tasks)

    with out_folder.locked(settings, digests_of(splits)):
        about_releases = {
            task.name: _release(task, method, splits.train, reference) for task in tasks if task.release_folder
        }
        unfinished = [task for task in tasks if not task.result_file.exists()]
        _embed_once(unfinished, splits)
        run_tasks(unfinished, splits)
        outcome: dict[str, Any] = results.collect(tasks, about_releases, splits, listed) | {
            "total_epsilon": out_folder.total_epsilon(settings.out, settings.delta),
            "abandoned_attempts": len(out_folder.abandoned_attempts(settings.out)),
            "left_out": left_out,
            "cohort": cohort and {"spent": cohort.spent, "epsilon": cohort.epsilon, "delta": cohort.delta},
        }
        outcome["verdicts"] = findings.as_json(outcome)
        withheld = [key for key, own in findings.clearances(outcome).items() if own.word == findings.NO]
        for task, run in zip(tasks, outcome["runs"], strict=True):
            _describe_model(task, run, splits.train, is_withheld=(run["arm"], run["epsilon"]) in withheld)
        write_file(settings.out / out_folder.RESULTS, json.dumps(outcome, indent=1, allow_nan=False).encode())
        pages = {
            out_folder.REPORT: report.render(outcome, tasks, splits.train),
            out_folder.SUMMARY: summary.render(outcome, tasks),
        }
        for name, page in pages.items():
            write_file(settings.out / name, page.encode(errors="replace"))
    return outcome, tasks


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


def _describe_model(task: Task, run: dict[str, Any], images: ImageSet, *, is_withheld: bool) -> None:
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
    if task.model_folder and not is_withheld:
        publish(task.folder, task.model_folder)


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
        cohort, pooled = cohort_for_a_run(task.settings.cohort), ARMS[task.arm].pooled
        job = Job(task.budget, method, device=torch.device(task.accelerator), cohort=cohort, pooled=pooled)
        if pooled:
            require_room_for_release(folder)
            release = release_of_sites(task, job, private)
        else:
            release = job.run(private, task.cache_folder, before_spending=lambda: require_room_for_release(folder))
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
