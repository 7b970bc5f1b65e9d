"""What a command is going to spend. A cohort is asked for all of it first, and a dry run only prints it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lightning_wgt.comparison import out_folder
from lightning_wgt.comparison.preparation import Comparison
from lightning_wgt.comparison.runs import Run
from lightning_wgt.data.images import ImageSet, patients_of, unit_of
from lightning_wgt.dpsgd.calibration import shares_for
from lightning_wgt.dpsgd.plan import Plan, spending_of
from lightning_wgt.forecast.advice import in_short
from lightning_wgt.forecast.of_images import study_of
from lightning_wgt.privacy.accounting import Tally, split_off_mu
from lightning_wgt.privacy.cohort import Cohort, cohort_for_a_run, entries_of, require_room, room_left
from lightning_wgt.privacy.events import Budget, GaussianEvent, sets_plan
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.spending import Spending, rounded_up, total_epsilon
from lightning_wgt.synthesis.private.job import Job
from lightning_wgt.synthesis.release.release import MANIFEST
from lightning_wgt.tasks import REGRESSION

_NOTHING_SPENT = "This is a dry run, and nothing was spent."


def still_to_spend(comparison: Comparison) -> dict[str, Spending]:
    """By the name of each private run that needs a new budget."""
    found, images, cohort = {}, comparison.splits.train, cohort_for_a_run(comparison.settings.cohort)
    for run in comparison.runs:
        if run.budget and run.release_folder:
            if not (run.release_folder / MANIFEST).exists() and not _is_paid_for(run.cache_folder, cohort):
                job = Job(run.budget, comparison.method, pooled=run.arm.pooled)
                found[run.name] = job.spending(unit_of(images), run.ranks if job.pooled else 1)
        elif run.budget and not run.result_file.exists() and not _is_paid_for(run.ledger_folder, cohort):
            found[run.name] = _of_dpsgd(run, run.budget, images)
    return found


def _is_paid_for(folder: Path, cohort: Cohort | None) -> bool:
    """Whether the run whose ledgers are in `folder` needs no new budget. A cohort's entry precedes a ledger's first."""
    ledgers = list(map(Ledger.copy_of, folder.glob("*.jsonl")))
    if cohort is None:
        return any(ledger.entries for ledger in ledgers)
    return any(ledger.identity in entry.ledgers for entry in entries_of(cohort) for ledger in ledgers)


def _of_dpsgd(run: Run, budget: Budget, images: ImageSet) -> Spending:
    epochs, head = run.planned_epochs(images), int(run.settings.starts_from_a_backbone and not images.task.has_masks)
    targets = images.task == REGRESSION and not run.settings.has_own_module and run.settings.target_range is None
    steps, balances = run.steps(images, epochs[0].steps), run.recipe.balance and not head and run.arm.check is None
    units = run.size(images) / math.sqrt(1 if run.arm.pooled else run.ranks)
    shares = shares_for(budget, units, len(images.classes), sets_sensitivity=bool(run.settings.sensitivity))
    beside = head, balances, targets, shares * run.calibrates(images)
    plans = [Plan.calibrated(budget, own.sampling, steps, run.recipe.max_grad_norm, *beside) for own in epochs]
    return spending_of([plan.events(budget) for plan in plans], unit_of(images), budget, pooled=run.arm.pooled)


def forecast_of(comparison: Comparison) -> Iterator[str]:
    """For the private arm that is likely to do best."""
    settings, images = comparison.settings, comparison.splits.train
    studies = list(filter(None, (study_of(images, patients_of(images), own) for own in settings.budgets())))
    if not studies or len(images.image_shape) > 3 or not any(run.budget for run in comparison.runs):
        return
    under_dpsgd = [(run.ranks, not run.arm.pooled) for run in comparison.runs if run.arm.dpsgd]
    sites, is_apart = min(under_dpsgd, default=(1, False))
    is_covered = settings.starts_from_a_backbone and under_dpsgd
    yield "Forecast for DP-SGD with --pretrained" + (":" if is_covered else ", which usually loses less than this run:")
    for study in studies:
        lines = in_short(replace(study, sites=min(sites, study.patients), pooled=not is_apart), unit_of(images))
        yield from (f"  {line}" for line in lines)


def of_a_comparison(comparison: Comparison) -> Iterator[str]:
    settings, wanted = comparison.settings, still_to_spend(comparison)
    for run in comparison.runs:
        yield f"{run.name}: {run.arm.title}"
        if run.name in wanted:
            yield from _about(wanted[run.name])
        else:
            yield (
                "  Its budget is spent already." if run.budget else "  No noise, no guarantee, and nothing to publish."
            )
    if any(run.attempt for run in comparison.runs if run.name in wanted):
        yield "DP-SGD will plan for its noisy count, so its steps, rate and noise will differ a little from these."
    yield from forecast_of(comparison)
    if (earlier := out_folder.epsilon_spent_in(settings.out, settings.delta)) is not None:
        yield f"Earlier runs in {settings.out} have spent ε = {earlier:g}."
    yield from _totals(wanted, unit_of(comparison.splits.train), settings.delta, cohort_for_a_run(settings.cohort))


def forecast_of_a_release(images: ImageSet, budget: Budget) -> Iterator[str]:
    if study := study_of(images, patients_of(images), budget):
        yield "Forecast for DP-SGD with --pretrained, which usually loses less than a model that learns from a release:"
        yield from (f"  {line}" for line in in_short(study, unit_of(images)))


def of_a_release(job: Job, images: ImageSet, cache: Path) -> Iterator[str]:
    spending = job.spending(unit_of(images))
    yield "Synthetic images, by Private Evolution"
    yield from _about(spending)
    yield from forecast_of_a_release(images, job.budget)
    if goes_on := _is_paid_for(cache, job.cohort):
        yield "  An interrupted run has reserved this budget already, and would go on with it."
    yield from _totals({} if goes_on else {"release": spending}, unit_of(images), job.budget.delta, job.cohort)


def _about(spending: Spending) -> Iterator[str]:
    for site, events in enumerate(spending.sites):
        where = f" at site {site}" if len(spending.sites) > 1 else ""
        yield f"  ε = {spending.budget.epsilon:g}{where}: {_noise_in(events)}."


def _noise_in(events: Tally) -> str:
    mu, others = split_off_mu(events)
    parts = [
        f"noise multiplier {event.noise_multiplier:.4g} on {count} "
        + (
            f"steps at a sample rate of {event.sampling_rate:.4g}"
            if isinstance(event, GaussianEvent)
            else "Laplace sums"
        )
        for event, count in others.items()
        if not sets_plan(event)
    ]
    parts += [f"a count with the noise multiplier {e.noise_multiplier:.4g}" for e in others if sets_plan(e)]
    whole = [f"sums over all the data that together have the noise multiplier {1 / mu:.4g}"] if mu else []
    return ", and ".join(parts + whole)


def _totals(wanted: Mapping[str, Spending], unit: str, delta: float, cohort: Cohort | None) -> Iterator[str]:
    runs = list(wanted.values())
    total = rounded_up(total_epsilon(runs, delta))
    yield f"A noise multiplier is the size of the noise, in units of the most that one {unit} can add."
    yield f"The total would be ε = {total} at δ = {delta:g}, for adding or removing one {unit}."
    if cohort is None:
        yield "No cohort is named, so nothing adds this to other uses of the same images. See --cohort."
    else:
        yield (
            f"The cohort would go from ε = {rounded_up(cohort.spent)} to {rounded_up(require_room(cohort, runs))}, of "
            f"its cap of {cohort.epsilon:g}. Left would be room for one run of about ε = {room_left(cohort, runs):g}."
        )
    yield _NOTHING_SPENT
