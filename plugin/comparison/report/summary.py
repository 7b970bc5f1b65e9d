"""The page for a privacy officer. It is given no image, and names no file outside the output folder."""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, NamedTuple

from lightning_wgt.comparison import out_folder, results
from lightning_wgt.comparison.report import findings
from lightning_wgt.comparison.report.attacker import PEOPLE, WRONGLY_NAMED, Choice, choices_among
from lightning_wgt.comparison.report.templates import filled
from lightning_wgt.comparison.runs import Run
from lightning_wgt.data.release_files import IMAGES
from lightning_wgt.files import checksum_of
from lightning_wgt.pages.rendering import rendered
from lightning_wgt.privacy.spending import rounded_up
from lightning_wgt.privacy.statements import inferred_in_words, protects_the_size
from lightning_wgt.publishing.export import ONNX, PROGRAM
from lightning_wgt.publishing.model_folder import WEIGHTS
from lightning_wgt.synthesis.release.release import Release, facts_of

_MOST_CLASSES = 16


class Output(NamedTuple):
    name: str
    kind: str
    epsilon: float
    clearance: findings.Clearance
    checksums: dict[str, str]
    item: int = 1
    """A release and the model that learnt from it have one number, as they share one ε."""


def render(outcome: dict[str, Any], runs: list[Run]) -> str:
    settings, cohort = runs[0].settings, outcome["cohort"]
    outputs = _outputs(outcome, runs)
    allowed = {one.item for one in outputs if one.clearance.word != findings.NO}
    choices = choices_among([run for item, run in enumerate(_private(runs), 1) if item in allowed])
    # The total also holds what may not be published.
    if (total := outcome["total_epsilon"]) is not None and choices and len(_private(runs)) > 1:
        choices.append(Choice("Everything that this comparison has made", total, settings.delta))
    releases = [Release.load(run.release_folder) for run in runs if run.release_folder]
    models = {name for result in outcome["runs"] for name in result.get("pretrained") or ()}
    models |= {name for release in releases for name in facts_of(release).get("public_models", ())}
    return filled(
        "summary.html.jinja",
        outcome,
        **_of_the_guarantee(outputs, choices, settings.delta, cohort, settings.study or settings.out.resolve().name),
        unit=outcome["data"]["unit"],
        results_checksum=checksum_of(settings.out / out_folder.RESULTS),
        has_own_code=runs[0].has_own_code,
        is_pooled=any(run.arm.pooled for run in runs),
        has_opacus=any(run.arm.name == "opacus" for run in runs),
        public_pools=sorted({name for release in releases for name in facts_of(release).get("public_pools", ())}),
        arms={run.arm.name: run.arm for run in runs},
        has_sites=any(run.budget and run.arm.noise_at_each_site and run.ranks > 1 for run in runs),
        sizes_were_public=any(
            run.arm.dpsgd and not protects_the_size(result["statement"])
            for run, result in zip(runs, outcome["runs"], strict=True)
        ),
        public_models=sorted(models),
        generator=settings.evolution.generator.partition(":")[0].lower() if releases else None,
        inferred=inferred_in_words(outcome["data"]["inferred"]),
        shift=findings.about_a_shift(outcome),
        classes=_weakest_classes(outcome),
    )


def render_for_a_release(
    facts: dict[str, Any], output: Output, cohort: dict[str, float] | None, study: str | None, **about_copies: Any
) -> str:
    """`facts` are those of its `release.json`."""
    choices = [Choice("The release", output.epsilon, facts["delta"])] * (output.clearance.word != findings.NO)
    return rendered(
        __package__ or "",
        "release_summary.html.jinja",
        **_of_the_guarantee([output], choices, facts["delta"], cohort, study or output.name),
        **dict.fromkeys(("has_sites", "is_pooled", "has_opacus", "has_own_code", "sizes_were_public"), ()),
        **{name: facts.get(name, ()) for name in ("unit", "public_models", "public_pools")},
        generator=facts["method"]["generator"].lower(),
        inferred=inferred_in_words(facts["inferred"]),
        **about_copies,
    )


def _of_the_guarantee(
    outputs: list[Output], choices: list[Choice], delta: float, cohort: dict[str, float] | None, study: str
) -> dict[str, Any]:
    # A reader can work out each bound from the ε on the page, so the rounded one is used.
    account = cohort and Choice(
        "Everything in the cohort's account", float(rounded_up(cohort["spent"])), cohort["delta"]
    )
    return {
        "date": (date := datetime.now(UTC).date().isoformat()),
        "version": version("lightning-wgt"),
        "study": study,
        # No character of a name can end a style sheet's string if all are written as their codes.
        "page_header": "".join(f"\\{ord(char):06x}" for char in f"Privacy summary: {study[:80]}, {date}"),
        "delta": delta,
        "outputs": outputs,
        "allowed": [one for one in outputs if one.clearance.word != findings.NO],
        "choices": choices,
        "cohort": cohort,
        "account": account,
        "people": PEOPLE,
        "wrongly_named": WRONGLY_NAMED,
    }


def _private(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.budget]


def _outputs(outcome: dict[str, Any], runs: list[Run]) -> list[Output]:
    clearances, found = findings.clearances(outcome), []
    for item, run in enumerate(_private(runs), 1):
        model = f"A model that is {run.arm.in_plain_words}"
        for kind, folder, title, files in (
            (findings.RELEASE, run.release_folder, "Synthetic images", [IMAGES]),
            (findings.MODEL, run.model_folder, model, [WEIGHTS, PROGRAM, ONNX]),
        ):
            if run.budget and folder and folder.exists():
                checksums = {name: checksum_of(folder / name) for name in files if (folder / name).exists()}
                clearance = clearances[run.arm.name, run.budget.epsilon, kind]
                found.append(Output(folder.name, title, run.budget.epsilon, clearance, checksums, item))
    return found


def _weakest_classes(outcome: dict[str, Any]) -> list[list[str]]:
    """The table of classes. Where they would not fit the page, it keeps those on which some arm does worst."""
    score = results.task_in(outcome).class_score
    table, arms = results.table_of_classes(outcome, score), results.rows(outcome)

    def lowest(line: list[str]) -> float:
        return min((value for row in arms if (value := row.mean(score, line[0])) is not None), default=1.0)

    return table if len(table) <= _MOST_CLASSES + 1 else [table[0], *sorted(table[1:], key=lowest)[:_MOST_CLASSES]]
