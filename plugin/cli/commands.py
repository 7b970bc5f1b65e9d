"""What each command but `fit` and `site` calls and prints.

Each checks its flags first and imports the code that does the work after that, because torch takes seconds to import.
"""

import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from lightning_wgt import console
from lightning_wgt.cli import class_paths
from lightning_wgt.comparison.settings import EvolutionOptions, Settings
from lightning_wgt.data.options import EMBEDDED_DIGITS, ReadOptions, share, shares_by_class
from lightning_wgt.errors import UsageError, require_positive
from lightning_wgt.privacy.events import Budget


def settings_of(flags: Namespace) -> Settings:
    """Of a comparison. The user's code is imported only once all other flags are known to be right."""
    given = vars(flags) | {"reading": _reading(flags), "evolution": EvolutionOptions.among(vars(flags))}
    Settings.among(given | {"trainer": {}})
    if flags.datamodule is not None and flags.data != EMBEDDED_DIGITS:
        raise UsageError("Both --data and --datamodule name the images. Keep one of them.")
    return Settings.among(class_paths.resolved(given))


def dry_run(settings: Settings) -> list[str]:
    from lightning_wgt.comparison import costs, preparation

    _say(lines := list(costs.of_a_comparison(preparation.prepare(settings))))
    return lines


def compare(flags: Namespace) -> None:
    settings = settings_of(flags)
    if settings.dry_run:
        dry_run(settings)
        return
    from lightning_wgt.comparison import pipeline, results
    from lightning_wgt.comparison.report import answer, findings

    outcome, runs = pipeline.compare(settings)
    print(results.as_text(outcome))
    print()
    _say(findings.in_short(outcome))
    print(f"\nReport: {settings.out / 'report.html'} (it shows private images)")
    print(f"For a privacy officer: {settings.out / 'summary.html'}")
    clearances = findings.clearances(outcome)
    for run in runs:
        for kind, folder in ((findings.RELEASE, run.release_folder), (findings.MODEL, run.model_folder)):
            if run.budget and folder and folder.exists():
                epsilon = run.budget.epsilon
                print(_about_publishing(folder, epsilon, *clearances[run.arm.name, epsilon, kind]))
    if outcome["total_epsilon"] is not None:
        print(f"All releases and private models in {settings.out} together have ε = {outcome['total_epsilon']:g}.")
        print(results.about_the_total(outcome), *answer.about_the_choice(outcome))
    _say_total(settings.cohort)


def synthesize(flags: Namespace) -> None:
    budget, reading = Budget(flags.epsilon, flags.delta), _reading(flags)
    method = EvolutionOptions.among(vars(flags)).method(flags.pretrained)
    from lightning_wgt.comparison import costs
    from lightning_wgt.comparison.out_folder import require_no_comparison
    from lightning_wgt.data.objections import require_fit_for_privacy
    from lightning_wgt.devices import usable_device
    from lightning_wgt.privacy.cohort import cohort_for_a_run
    from lightning_wgt.synthesis.private.job import Job
    from lightning_wgt.synthesis.synthesize import ReleaseFolder

    job = Job(budget, method, device=usable_device(flags.device), cohort=cohort_for_a_run(flags.cohort))
    folder = ReleaseFolder(flags.out, flags.data, reading, job, require_no_comparison)
    if flags.dry_run:
        if not folder.cache.exists():
            require_fit_for_privacy(folder.images)
        _say(costs.of_a_release(job, folder.images, folder.cache))
        return
    from lightning_wgt.comparison.release_review import SUMMARY, Review

    for line in costs.forecast_of_a_release(folder.images, budget):
        console.say(line)
    release = folder.write(review := Review(flags.out, flags.data, reading, job, folder.images, flags.study))
    print(f"Wrote {len(release)} synthetic images to {flags.out}.")
    _say([release.statement, f"Copies: {review.verdict}.", f"For a privacy officer: {review.folder / SUMMARY}"])
    print(_about_publishing(flags.out, budget.epsilon, *review.clearance))
    _say_total(flags.cohort)


def export(flags: Namespace) -> None:
    from lightning_wgt.synthesis.release.release import Release

    (release := Release.load(flags.release)).export(flags.out, val_fraction=flags.val_fraction)
    print(f"Wrote {len(release)} PNG files to {flags.out}. Its DATACARD.md shows how to load them.")


def budget(flags: Namespace) -> None:
    from lightning_wgt.cli.account import listing
    from lightning_wgt.privacy.cohort import Cohort

    if flags.epsilon is None and flags.delta is not None:
        raise UsageError("--delta belongs to a new account, which --epsilon opens.")
    if flags.epsilon is not None:
        Cohort.create(flags.cohort, flags.epsilon, *[flags.delta] * (flags.delta is not None))
    _say(listing(Cohort(flags.cohort)))


def predict(flags: Namespace) -> None:
    reading = _reading(flags)
    from lightning_wgt.publishing import predict

    options = {name: getattr(flags, name) for name in ("device", "per", "combine", "positive")}
    count = predict.predict(flags.model, flags.data, flags.out, reading, **options)
    print(f"Wrote the predictions for {count} {flags.per.removesuffix('s')}s to {flags.out}.")


def evaluate(flags: Namespace) -> None:
    reading, prevalence = _reading(flags), shares_by_class(flags.prevalence)
    from lightning_wgt.evaluation import evaluate, page

    options = {name: getattr(flags, name) for name in ("model", "predictions", "by", "split", "positive", "device")}
    results = evaluate.evaluate(flags.data, flags.out, reading, prevalence=prevalence, **options)
    for lines in (page.listing(results), *(page.table(name, parts, ", ") for name, parts in results["by"].items())):
        print(*console.aligned(lines), "", sep="\n")
    _say([*[f"The positive class is {results.get('positive')}."] * bool(results.get("positive")), *results["notes"]])
    print(f"Report: {flags.out / evaluate.REPORT} (no ε covers its figures)")


def plan(flags: Namespace) -> None:
    from lightning_wgt.forecast import advice, curves

    budget, rarest = Budget(flags.epsilon, flags.delta), None if flags.rarest is None else share(flags.rarest)
    study = curves.Study(flags.patients, flags.classes, budget, rarest, flags.sites)
    for name in ("max_loss", "images", "size"):
        require_positive(f"--{name.replace('_', '-')}", 1 if getattr(flags, name) is None else getattr(flags, name))
    found = advice.forecast(study, flags.max_loss / 100)
    if flags.like is not None:
        from lightning_wgt.comparison import stand_in

        console.quiet_lightning()
        found["rehearsal"] = stand_in.rehearse(flags.like, ReadOptions(flags.size and (flags.size,)), study)
    from lightning_wgt.forecast import timing

    found["minutes"] = timing.minutes(flags.images or study.patients, flags.size or 224)
    print(json.dumps(found, indent=1)) if flags.json else _say(advice.in_words(found))


def cache(flags: Namespace) -> None:
    from lightning_wgt.data import cache_folders

    root = cache_folders.root_of(flags.pixel_cache)
    if flags.pixel_cache is not None and not root.is_dir():
        raise UsageError(f"--pixel-cache must be the cache's folder, and {root} is none. Check the path.")
    try:
        left = cache_folders.remove(root, lambda copy: flags.clear or copy.is_stale())
    except OSError as error:
        raise UsageError(f"Cannot change the pixel cache {root}: {error.strerror}. Run this as its owner.") from error
    _say(map(str, left))
    if not left:
        print(f"The pixel cache {root} holds no images.")
    elif flags.clear:
        raise UsageError(f"These copies in {root} are in use. Clear them when their runs have ended.")
    else:
        print(f"These copies in {root} are as private as the images. --clear deletes them.")


def inspect(flags: Namespace) -> None:
    reading, budgets = _reading(flags), [Budget(epsilon, flags.delta) for epsilon in flags.epsilon]
    from lightning_wgt.data.inspection import Inspection, printable
    from lightning_wgt.forecast.advice import in_short
    from lightning_wgt.forecast.curves import is_near_chance
    from lightning_wgt.forecast.of_images import study_of

    inspection = Inspection(flags.data, reading)
    for title, lines in inspection.run(flags.out):
        if lines:
            print(title, *(f"  {printable(line)}" for line in lines), sep="\n")
    cures, warning = inspection.cures(), ""
    images, patients = inspection.training
    if studies := [own for budget in budgets if images and (own := study_of(images, patients or None, budget))]:
        print("Forecast for DP-SGD with --pretrained")
        _say(f"  {line}" for own in studies for line in in_short(own, "patient" if patients else "image"))
        if hopeless := [own.budget.epsilon for own in studies if is_near_chance(own)]:
            warning = f" But at ε = {max(hopeless):g} a private model may well be near chance."
    verdict = f"Before training, {' and '.join(cures)}." if cures else "Ready for training."
    print(verdict + warning, "No budget was spent.")


def audit(flags: Namespace) -> int:
    budget, confidence = Budget(flags.epsilon, flags.delta), flags.confidence
    if not 0.5 <= confidence < 1:
        raise UsageError(f"--confidence must be at least 0.5 and below 1, not {confidence:g}.")
    from lightning_wgt.audit.canaries import CANARIES, MECHANISMS, bound_for, require_testable

    require_testable(budget, confidence)
    console.quiet_lightning()
    print(f"Lower bounds on ε at δ = {budget.delta:g}, from {CANARIES} canaries, with {confidence:.0%} confidence")
    exceeded = False
    for mechanism in MECHANISMS:
        bound = bound_for(mechanism, budget, confidence)
        exceeded |= (above := bound > budget.epsilon)
        print(f"  {mechanism:17} {bound:5.2f}  {'ABOVE' if above else 'within'} the claim of {budget.epsilon:g}")
    print("A bound above the claim shows a fault. One below it does not prove the claim.")
    return int(exceeded)


def _about_publishing(folder: Path, epsilon: float, word: str, reason: str) -> str:
    return f"Publish {folder}? {word}: {reason}." if reason else f"May be published at ε = {epsilon:g}: {folder}"


def _say(lines: Iterable[str]) -> None:
    for line in lines:  # A class or a folder may have a terminal's control codes in its name.
        print(line if line.isprintable() else repr(line))


def _say_total(folder: Path | None) -> None:
    from lightning_wgt.cli.account import total
    from lightning_wgt.privacy.cohort import Cohort

    if folder is not None:
        print(total(Cohort(folder)))


def _reading(flags: Namespace) -> ReadOptions:
    return ReadOptions.among(vars(flags) | {"labelled": not getattr(flags, "unlabelled", False)})
