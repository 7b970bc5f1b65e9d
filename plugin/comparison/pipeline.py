"""A whole comparison: make the releases, train and attack each arm, and write the results and the pages."""

import json
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from lightning_wgt import console
from lightning_wgt.audit.fid import Reference, WeightsUnavailableError, load_features
from lightning_wgt.comparison import out_folder, results
from lightning_wgt.comparison.costs import forecast_of, still_to_spend
from lightning_wgt.comparison.launch import launch, release_of_sites
from lightning_wgt.comparison.preparation import digests_of, prepare
from lightning_wgt.comparison.report import findings, summary
from lightning_wgt.comparison.report import page as report
from lightning_wgt.comparison.runs import UNFINISHED, Run
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.console import progress
from lightning_wgt.data.images import ImageSet, inferred_settings, unit_of
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import write_file
from lightning_wgt.models.pretrained import backbone_for
from lightning_wgt.privacy import statements
from lightning_wgt.privacy.cohort import cohort_for_a_run, require_room
from lightning_wgt.privacy.events import Budget
from lightning_wgt.publishing.model_folder import WEIGHTS, Description, copy_model
from lightning_wgt.publishing.preprocessing import Preprocessing
from lightning_wgt.publishing.publish import described, images_in
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.private.job import Job
from lightning_wgt.synthesis.private.running import run_alone
from lightning_wgt.synthesis.release.release import MANIFEST, Release, require_room_for_release
from lightning_wgt.synthesis.spaces.networks import PublicNetwork, name_of


def compare(settings: Settings) -> tuple[dict[str, Any], list[Run]]:
    """Fill the output folder. Returns the content of its `results.json`, and the runs."""
    comparison = prepare(settings)
    settings, runs, method, splits, listed = comparison
    if (cohort := cohort_for_a_run(settings.cohort)) is not None:
        require_room(cohort, list(still_to_spend(comparison).values()))
    if any(not run.result_file.exists() for run in runs):
        for line in forecast_of(comparison):
            console.say(line)
    reference, left_out = _fid_reference(settings, method, splits.train, runs)

    with out_folder.locked(settings, digests_of(splits)):
        about_releases = {
            run.name: _release(run, method, splits.train, reference) for run in runs if run.release_folder
        }
        unfinished = [run for run in runs if not run.result_file.exists()]
        for run in unfinished:
            if run.attempt is not None:
                run.attempt.store_in(run.folder)
        _embed_once(unfinished, splits)
        launch(unfinished, splits)
        for run in runs:
            shutil.rmtree(run.folder / UNFINISHED, ignore_errors=True)
        outcome: dict[str, Any] = results.collect(runs, about_releases, splits, listed) | {
            "total_epsilon": out_folder.epsilon_spent_in(settings.out, settings.delta),
            "abandoned_attempts": len(out_folder.abandoned_attempts(settings.out)),
            "left_out": left_out,
            "cohort": cohort and {"spent": cohort.spent, "epsilon": cohort.epsilon, "delta": cohort.delta},
        }
        outcome["verdicts"] = findings.as_json(outcome)
        withheld = [(row.arm, row.epsilon) for row in findings.copying(outcome)]
        for run, result in zip(runs, outcome["runs"], strict=True):
            _describe_model(run, result, splits.train, is_withheld=(result["arm"], result["epsilon"]) in withheld)
        write_file(settings.out / out_folder.RESULTS, json.dumps(outcome, indent=1, allow_nan=False).encode())
        pages = {
            out_folder.REPORT: report.render(outcome, runs, splits.train),
            out_folder.SUMMARY: summary.render(outcome, runs),
        }
        for name, page in pages.items():
            write_file(settings.out / name, page.encode(errors="replace"))
    return outcome, runs


@torch.no_grad()
def _embed_once(runs: list[Run], splits: Splits) -> None:
    """A frozen backbone remembers its features, and the ranks get them from here, so no arm computes them again."""
    frozen = [
        run for run in runs if run.settings.starts_from_a_backbone and not run.own_data and run.recipe.tune == "head"
    ]
    if frozen and Preprocessing.of(splits.train).patch is None:
        model = frozen[0].module(splits.train).to(frozen[0].accelerator)
        releases = [Release.load(run.release_folder) for run in frozen if run.release_folder]
        for images in filter(None, (splits.train, splits.outsiders, splits.test, *releases)):
            _embed(lambda batch: model(batch.to(model.device)), images)


def _embed(network: Callable[[torch.Tensor], Any], images: ImageSet) -> None:
    size = 256 if math.prod(images.image_shape) <= 3 * 256**2 else 32
    for indices in progress(torch.arange(len(images)).split(size), "Embedding images"):
        network(images.take(indices))


def _describe_model(run: Run, result: dict[str, Any], images: ImageSet, *, is_withheld: bool) -> None:
    if not (run.folder / WEIGHTS).exists():  # A user may have deleted it, and the results still stand.
        return
    statement, settings = result["statement"], run.settings
    if run.budget and not statement and settings.model not in ("cnn", "lenet"):
        notify(
            f"{run.name} is not published: the first release trained it with a known seed for dropout, so its ε is "
            "false if the model has any. Train it again in another --out."
        )
        return
    if run.budget and not statement:  # The first release stored none for DP-SGD.
        facts = {"planned", statements.EXACT, *["sites"] * (run.ranks > 1), *inferred_settings(images)}
        statement = statements.of_a_model(run.budget, facts, [])
    elif run.release_folder:
        statement = statements.of_a_model_on_a_release(statement, result.get("pretrained") or [])
    is_ours = not settings.has_own_module and run.own_data is None
    architecture = (backbone_for(settings.model) if settings.pretrained else settings.model) if is_ours else None
    about = Description(
        images.classes, [], None, architecture, settings.starts_from_a_backbone, run.recipe.tune, result["epsilon"],
        result["delta"], unit_of(images), statement, images.multilabel, target=images.task.key,
    )  # fmt: skip
    of_files = images if run.own_data is None else images_in(run.own_data.train.dataset)
    described(about, run.preprocessing or Preprocessing.of(images), of_files).write(run.folder)
    if run.model_folder and not is_withheld:
        copy_model(run.folder, run.model_folder)


def _fid_reference(
    settings: Settings, method: Method, private: ImageSet, runs: list[Run]
) -> tuple[Reference | None, list[str]]:
    """The real images' side of FID, or else a sentence that says why FID is left out."""
    if settings.fid_features == "none" or not any(run.release_folder for run in runs):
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
    return Reference(features, private.some(settings.fid_images)[0], torch.device(runs[0].accelerator)), []


def _release(run: Run, method: Method, private: ImageSet, reference: Reference | None) -> dict[str, Any]:
    """Make the task's release unless it exists, and return what the results say about it."""
    assert run.budget is not None
    folder, timing = run.release_folder, run.folder / out_folder.SYNTHESIS
    assert folder is not None
    if not (folder / MANIFEST).exists():
        console.say(f"Making synthetic images at ε = {run.budget.epsilon:g}")
        start = time.monotonic()
        cohort, pooled = cohort_for_a_run(run.settings.cohort), run.arm.pooled
        job = Job(run.budget, method, device=torch.device(run.accelerator), cohort=cohort, pooled=pooled)
        if pooled:
            require_room_for_release(folder)
            for chosen in method.pretrained[:1]:  # The sites get the features from here, and so do the arms.
                network = PublicNetwork(chosen, private.image_shape, torch.device(run.accelerator))
                _embed(network.patches if private.task.has_masks else network, private)
            release = release_of_sites(run, job, private)
        else:
            release = run_alone(
                job, private, run.cache_folder, before_spending=lambda: require_room_for_release(folder)
            )
        if not timing.exists():
            write_file(timing, json.dumps({"seconds": time.monotonic() - start}).encode())
        release.save(folder)
    release = Release.load(folder)
    if Budget(release.epsilon, release.delta) != run.budget or not timing.exists():
        raise UsageError(
            f"{folder} is not this comparison's release at ε = {run.budget.epsilon:g}. Keep the first --epsilon as "
            "it was."
        )
    distance = None if reference is None else asdict(reference.distance(release.some(run.settings.fid_images)[0]))
    return {"fid": distance, "seconds": json.loads(timing.read_bytes())["seconds"], "statement": release.statement}
