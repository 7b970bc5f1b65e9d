"""What a command is going to spend. A cohort is asked for all of it first, and a dry run only prints it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lightning_wgt.comparison import out_folder
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.preparation import Comparison
from lightning_wgt.comparison.splits import count_units
from lightning_wgt.comparison.training import Task
from lightning_wgt.data.images import ImageSet, unit_of
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.dpsgd.plan import Plan, Sampling, spending_of
from lightning_wgt.evolution.private.cache import ledger_id_in
from lightning_wgt.evolution.private.job import Job
from lightning_wgt.evolution.release.release import MANIFEST
from lightning_wgt.privacy.accounting import Tally, split_off_mu
from lightning_wgt.privacy.cohort import Cohort, cohort_for_a_run
from lightning_wgt.privacy.events import Budget, GaussianEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.spending import Spending, rounded_up, total_epsilon

_NOTHING_SPENT = "This is a dry run, and nothing was spent."


def still_to_spend(comparison: Comparison) -> dict[str, Spending]:
    """By the name of each private run that needs a new budget."""
    found, images, cohort = {}, comparison.splits.train, cohort_for_a_run(comparison.settings.cohort)
    for task in comparison.tasks:
        if task.budget and task.release_folder:
            if not (task.release_folder / MANIFEST).exists() and not _is_paid_for(task.cache_folder, cohort):
                job = Job(task.budget, comparison.method, pooled=ARMS[task.arm].pooled)
                found[task.name] = job.spending(unit_of(images), task.ranks if job.pooled else 1)
        elif task.budget and not task.result_file.exists():
            found[task.name] = _of_dpsgd(task, task.budget, images)
    return found


def _is_paid_for(cache: Path, cohort: Cohort | None) -> bool:
    """Whether the run in this cache needs no new budget. A cohort may hold its entry before its ledger has any."""
    if (identity := ledger_id_in(cache)) is None:
        return False
    if cohort is None:
        return bool(Ledger.copy_of(cache / "ledger.jsonl").entries)
    return any(identity in entry.ledgers for entry in cohort._entries())


def _of_dpsgd(task: Task, budget: Budget, images: ImageSet) -> Spending:
    """The plans that the arm's callback will make from its loaders."""
    schedule = task.schedule(images)
    sites = split_across_sites(images, task.ranks, task.partition) if task.ranks > 1 else [images]
    sizes, batch_size = list(map(count_units, sites)), schedule.batch_size // task.ranks
    batches = math.ceil(max(sizes) / batch_size)
    samplings = [Sampling.of(max(size, 1), batch_size, 1, unit_of(images)) for size in sizes]
    if task.arm == "opacus":
        samplings = [Sampling(sizes[0], 1 / batches, 1)]
    if pooled := ARMS[task.arm].pooled:
        rate = min(1.0, batch_size * task.ranks / sum(sizes))
        samplings, batches = [replace(own, rate=rate) for own in samplings], math.ceil(1 / rate - 1e-9)
    has_head = int(bool(task.settings.pretrained))
    plans = [Plan.calibrated(budget, own, schedule.epochs * batches, 1.0, has_head) for own in samplings]
    return spending_of(plans, budget, pooled=pooled)


def of_a_comparison(comparison: Comparison) -> Iterator[str]:
    settings, wanted = comparison.settings, still_to_spend(comparison)
    for task in comparison.tasks:
        yield f"{task.name}: {ARMS[task.arm].title}"
        if task.name in wanted:
            yield from _about(wanted[task.name])
        else:
            yield (
                "  Its budget is spent already." if task.budget else "  No noise, no guarantee, and nothing to publish."
            )
    if (earlier := out_folder.total_epsilon(settings.out, settings.delta)) is not None:
        yield f"Earlier runs in {settings.out} have spent ε = {earlier:g}."
    yield from _totals(wanted, unit_of(comparison.splits.train), settings.delta, cohort_for_a_run(settings.cohort))


def of_a_release(job: Job, images: ImageSet, cache: Path) -> Iterator[str]:
    spending = job.spending(unit_of(images))
    yield "Synthetic images, by Private Evolution"
    yield from _about(spending)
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
    ]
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
            f"The cohort would go from ε = {rounded_up(cohort.spent)} to {rounded_up(cohort._require_room(runs))}, of "
            f"its cap of {cohort.epsilon:g}. Left would be room for one run of about ε = {cohort._room_after(runs):g}."
        )
    yield _NOTHING_SPENT
