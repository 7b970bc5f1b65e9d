"""The self-contained HTML report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lightning_wgt.audit.inversion import ATTACKS, TITLES
from lightning_wgt.audit.transcript import ADVERSARIES
from lightning_wgt.comparison import results
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.report import findings
from lightning_wgt.comparison.report.templates import filled
from lightning_wgt.comparison.results import Row
from lightning_wgt.comparison.runs import Run
from lightning_wgt.data import hygiene
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.pictures import as_png, contact_sheet, examples_by_class
from lightning_wgt.pages.charts import COLOURS, FAINT, drawn, new_chart
from lightning_wgt.privacy.statements import inferred_in_words
from lightning_wgt.synthesis.release.release import Release
from lightning_wgt.tasks.base import Measure

_EXAMPLES = 10
_COLOURS = dict(zip(ARMS, COLOURS, strict=True))


def render(outcome: dict[str, Any], runs: list[Run], private: ImageSet) -> str:
    rows = results.rows(outcome)
    firsts = list(zip(rows, [run for run in runs if run.repeat == 0], strict=True))
    inversions = [
        own for row in rows for key in ("inversion", "inversion_as_trained") for own in row.values("leakage", key)
    ]
    kinds = dict.fromkeys(attack for row in rows for attack in row.membership_attacks())
    return filled(
        "report.html.jinja",
        outcome,
        findings=findings.in_words(outcome),
        table=results.table(outcome),
        sites=results.table_of_sites(outcome),
        by_class={
            score: results.table_of_classes(outcome, score)
            for score in ("recall", "specificity", "class_auroc", "class_dice")
        },
        hygiene=hygiene.in_words(outcome["data"]["hygiene"]),
        confusions=[
            (row, results.confusion_matrix(row, private.classes))
            for row in rows
            if "confusion" in row.runs[0] and len(private.classes) <= results.MOST_CLASSES_SHOWN
        ],
        about_the_total=results.about_the_total(outcome),
        arms={row.arm: row.about for row in rows},
        clearances=findings.clearances(outcome),
        subgroups=results.table_of_subgroups(outcome),
        attacks=TITLES.items(),
        adversaries=ADVERSARIES,
        adversaries_met={view["adversary"] for first in inversions for view in (first, *first["other_adversaries"])},
        inferred=inferred_in_words(outcome["data"]["inferred"]),
        by_epsilon=accuracy_against_epsilon(rows) if any(row.epsilon for row in rows) else None,
        by_leakage=accuracy_against_leakage(rows) if results.inverts(outcome) else None,
        rocs={attack: membership_roc(rows, attack) for attack in kinds},
        real=_sheet(private),
        releases=[(row, _sheet(Release.load(run.release_folder))) for row, run in firsts if run.release_folder],
        attacked=[(row, {file.stem: file.read_bytes() for file in run.folder.glob("*.png")}) for row, run in firsts],
    )


def _sheet(images: ImageSet) -> bytes:
    return as_png(contact_sheet(examples_by_class(images, _EXAMPLES)))


def _chart(xlabel: str, measure: Measure) -> Axes:
    return new_chart(xlabel, f"Test {measure.title}" + ", %" * (measure.factor > 1))


def _with_bars(some: list[Row], measure: Measure) -> tuple[Any, Any]:
    """The scores, and the distances to the ends of their intervals."""
    found = [own for row in some if (own := row.estimate(measure.key))]
    values, ends = (measure.factor * np.array(column) for column in zip(*found, strict=True))
    return values, np.abs(ends - values[:, None]).T


def accuracy_against_epsilon(rows: list[Row]) -> bytes:
    axes = _chart("ε (smaller is more private)", measure := results.measure_of(rows))
    for arm, colour in _COLOURS.items():
        own = sorted((row for row in rows if row.arm == arm), key=lambda row: row.epsilon or 0)
        if own and own[0].epsilon is None:
            axes.axhline(_with_bars(own, measure)[0][0], color=colour, linestyle="--", label=f"{arm} (no guarantee)")
        elif own:
            style: Any = {"color": colour, "marker": "o", "capsize": 3, "label": arm}
            axes.errorbar([row.epsilon or 0 for row in own], *_with_bars(own, measure), **style)
    if rows[0].floor is not None:
        axes.axhline(rows[0].floor, color=FAINT, linestyle=":", label="a constant")
    epsilons = sorted({row.epsilon for row in rows if row.epsilon})
    axes.set_xscale("log")
    axes.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    axes.minorticks_off()
    return drawn(_up_to_100(axes) if measure.factor > 1 else axes)


def accuracy_against_leakage(rows: list[Row]) -> bytes:
    axes = _chart("Best inversion above its control, dB", measure := results.measure_of(rows))
    axes.axvline(0, color=FAINT, linewidth=1)
    for row in rows:
        attacks = [s for site in row.by_site() for name in ATTACKS for s in site.values("leakage", "inversion", name)]
        if attacks:
            excess = max(scores["psnr"] - scores["held_out_psnr"] for scores in attacks)
            style: Any = {"color": _COLOURS[row.arm], "fmt": "o", "capsize": 3, "label": row.label}
            axes.errorbar([excess], *_with_bars([row], measure), **style)
    return drawn(_up_to_100(axes))


def _up_to_100(axes: Axes) -> Axes:
    axes.set_ylim(top=min(axes.get_ylim()[1], 100.2))
    return axes


def membership_roc(rows: list[Row], attack: str) -> bytes:
    axes = new_chart("Share of false alarms", "Share caught")
    for row in rows:
        for found in row.membership_attacks().get(attack, [])[:1]:
            axes.plot(found["roc"]["fpr"], found["roc"]["tpr"], color=_COLOURS[row.arm], label=row.label)
    lowest = min((fpr[0] for row in rows for fpr in row.values("leakage", "membership", "roc", "fpr")), default=1e-3)
    axes.plot([lowest, 1], [lowest, 1], color=FAINT, linestyle=":", label="chance")
    axes.set(xscale="log", yscale="log", xlim=(lowest, 1), ylim=(lowest, 1))
    return drawn(axes)
