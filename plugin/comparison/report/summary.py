"""The page for a privacy officer. It is given no image, and names no file outside the output folder."""

import math
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, NamedTuple

from lightning_wgt.comparison import out_folder, results
from lightning_wgt.comparison.report import findings
from lightning_wgt.comparison.report.templates import filled, rendered
from lightning_wgt.comparison.runs import Run
from lightning_wgt.data.release_files import IMAGES
from lightning_wgt.files import checksum_of
from lightning_wgt.privacy.spending import rounded_up
from lightning_wgt.privacy.statements import inferred_in_words, protects_the_size
from lightning_wgt.publishing.export import ONNX, PROGRAM
from lightning_wgt.publishing.model_folder import WEIGHTS
from lightning_wgt.synthesis.release.release import Release, facts_of

_FALSE_ACCUSATIONS = (0.001, 0.01, 0.1)
_MOST_CLASSES = 16


class Output(NamedTuple):
    name: str
    kind: str
    epsilon: float
    clearance: findings.Clearance
    checksums: dict[str, str]


def most_true_accusations(epsilon: float, delta: float, false_accusations: float) -> float:
    """The largest true-positive rate of any test of membership at this false-positive rate (Kairouz et al. 2015)."""
    factor = math.exp(min(epsilon, 700))
    return min(factor * false_accusations + delta, 1 - (1 - delta - false_accusations) / factor, 1.0)


def render(outcome: dict[str, Any], runs: list[Run]) -> str:
    settings, cohort = runs[0].settings, outcome["cohort"]
    outputs = _outputs(outcome, runs)
    budgets = {f"One item at ε = {own:g}": (own, settings.delta) for own in sorted({one.epsilon for one in outputs})}
    if outcome["total_epsilon"] is not None:
        budgets[f"This whole comparison, ε = {outcome['total_epsilon']:g}"] = outcome["total_epsilon"], settings.delta
    releases = [Release.load(run.release_folder) for run in runs if run.release_folder]
    models = {name for result in outcome["runs"] for name in result.get("pretrained") or ()}
    models |= {name for release in releases for name in facts_of(release).get("public_models", ())}
    return filled(
        "summary.html.jinja",
        outcome,
        **_of_the_guarantee(outputs, budgets, settings.delta, cohort),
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
    facts: dict[str, Any], output: Output, cohort: dict[str, float] | None, **about_copies: Any
) -> str:
    """`facts` are those of its `release.json`."""
    budgets = {f"This release, ε = {output.epsilon:g}": (output.epsilon, facts["delta"])}
    return rendered(
        "release_summary.html.jinja",
        **_of_the_guarantee([output], budgets, facts["delta"], cohort),
        **dict.fromkeys(("warnings", "has_sites", "is_pooled", "has_opacus", "has_own_code", "sizes_were_public"), ()),
        **{name: facts.get(name, ()) for name in ("unit", "public_models", "public_pools")},
        generator=facts["method"]["generator"].lower(),
        inferred=inferred_in_words(facts["inferred"]),
        **about_copies,
    )


def _of_the_guarantee(
    outputs: list[Output], budgets: dict[str, tuple[float, float]], delta: float, cohort: dict[str, float] | None
) -> dict[str, Any]:
    if cohort:
        shown = rounded_up(cohort["spent"])  # A reader can then work out the bounds from the ε on the page.
        budgets = budgets | {f"The cohort's total, ε = {shown}": (float(shown), cohort["delta"])}
    page = {"date": datetime.now(UTC).date().isoformat(), "version": version("lightning-wgt"), "delta": delta}
    return page | {"outputs": outputs, "cohort": cohort, "bounds": _bounds(budgets) if budgets else None}


def _outputs(outcome: dict[str, Any], runs: list[Run]) -> list[Output]:
    clearances, found = findings.clearances(outcome), []
    for run in runs:
        model = f"A model that is {run.arm.in_plain_words}"
        kinds = (run.release_folder, "Synthetic images", [IMAGES]), (run.model_folder, model, [WEIGHTS, PROGRAM, ONNX])
        for folder, kind, files in kinds:
            if run.budget and folder and folder.exists():
                checksums = {name: checksum_of(folder / name) for name in files if (folder / name).exists()}
                clearance = clearances[run.arm.name, run.budget.epsilon]
                found.append(Output(folder.name, kind, run.budget.epsilon, clearance, checksums))
    return found


def _bounds(budgets: dict[str, tuple[float, float]]) -> list[list[str]]:
    """The header, then a line for each budget, in numbers of 1,000 people."""
    header = ["If wrongly accused are", *(f"{1000 * rate:g} of 1,000" for rate in _FALSE_ACCUSATIONS)]
    return [header] + [
        [name, *(f"{math.ceil(1000 * most_true_accusations(*budget, rate)):,}" for rate in _FALSE_ACCUSATIONS)]
        for name, budget in budgets.items()
    ]


def _weakest_classes(outcome: dict[str, Any]) -> list[list[str]]:
    """The table of classes. Where they would not fit the page, it keeps those on which some arm does worst."""
    score = results.task_in(outcome).class_score
    table, arms = results.table_of_classes(outcome, score), results.rows(outcome)

    def lowest(line: list[str]) -> float:
        return min((value for row in arms if (value := row.mean(score, line[0])) is not None), default=1.0)

    return table if len(table) <= _MOST_CLASSES + 1 else [table[0], *sorted(table[1:], key=lowest)[:_MOST_CLASSES]]
