"""The page of an evaluation, and its table for the terminal."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_wgt.evaluation.other_scores import NumberScorer
from lightning_wgt.pages.charts import COLOURS, FAINT, as_legend, drawn, new_chart
from lightning_wgt.pages.rendering import rendered

_TITLES = {
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "auroc": "AUROC",
    "ppv": "PPV",
    "npv": "NPV",
    "accuracy": "Accuracy",
    "calibration_error": "Calibration error",
    "balanced_calibration_error": "The same for equal classes",
    "dice": "Dice",
    "surface_distance": "Surface distance",
    "hd95": "HD95",
    "mae": "Mean error",
    "rmse": "Root mean square error",
    "bias": "Bias",
    "mae_of_a_constant": "Mean error of a constant",
}
_PERCENTAGES = ("balanced_accuracy", "sensitivity", "specificity", "ppv", "npv", "accuracy")
_FRACTIONS = ("auroc", "calibration_error", "balanced_calibration_error", "dice")
_KEY_FIGURES, _MOST_POINTS, _FEW_PATIENTS = 4, 2000, 20
Scored = Mapping[str, Any]
"""The scores of all images, of a subgroup or of a class, as `results.json` holds them."""


def render(results: Scored, scorer: Any) -> str:
    shown = [score for score in _TITLES if results.get(score) is not None]
    by_class = results["by_class"]
    one_class = {results["positive"]: by_class[results["positive"]]} if results.get("positive") else by_class
    subgroups = [
        (column, table(column, own), _charts(own), [name for name in own if own[name]["patients"] < _FEW_PATIENTS])
        for column, own in results["by"].items()
    ]
    return rendered(
        __package__ or "",
        "evaluation.html.jinja",
        results=results,
        key_figures=[
            (_TITLES[score], _value(results, score), _range(results, score)) for score in shown[:_KEY_FIGURES]
        ],
        overall=listing(results),
        classes=table("Structure" if "dice" in results else "Class", by_class) if by_class else None,
        charts=[_scatter(scorer, results["classes"][0])] if isinstance(scorer, NumberScorer) else _charts(one_class),
        more_classes=len(one_class) > len(COLOURS),
        subgroups=subgroups,
        few_patients=_FEW_PATIENTS,
    )


def listing(scored: Scored) -> list[list[str]]:
    """The header, then a line for each score."""
    shown = [score for score in _TITLES if scored.get(score) is not None]
    return [["Score", "Value", "95% interval"], *([_TITLES[s], _value(scored, s), _range(scored, s)] for s in shown)]


def table(title: str, parts: Mapping[str, Scored], between: str = "\n") -> list[list[str]]:
    """The header, then a line for each class or subgroup. `between` parts a score from its interval."""
    counts = ["patients"] * all("patients" in own for own in parts.values())
    shown = [score for score in _TITLES if any(own.get(score) is not None for own in parts.values())]
    shown = [score for score in shown if score not in ("balanced_calibration_error", "accuracy")]
    lines = [
        [name, *(f"{own[count]:,}" for count in counts)]
        + [f"{_value(own, score)}{between}{_range(own, score)}".rstrip(between) for score in shown]
        for name, own in parts.items()
    ]
    return [[title, *map(str.capitalize, counts), *map(_TITLES.__getitem__, shown)], *lines]


def _value(scored: Scored, score: str) -> str:
    return "–" if scored.get(score) is None else _shown(scored[score], score) + "%" * (score in _PERCENTAGES)


def _range(scored: Scored, score: str) -> str:
    return " to ".join(_shown(end, score) for end in scored["intervals"].get(score, ()))


def _shown(value: float, score: str) -> str:
    return f"{100 * value:.1f}" if score in _PERCENTAGES else format(value, ".3f" if score in _FRACTIONS else ".4g")


def _charts(parts: Mapping[str, Scored]) -> list[tuple[str, bytes]]:
    curves = [(name, own["curves"]) for name, own in parts.items() if own.get("curves")]
    roc = new_chart("1 − specificity", "Sensitivity")
    calibration = new_chart("Predicted probability", "Share that has the class")
    for (name, own), colour in zip(curves, (*COLOURS[1:], COLOURS[0]), strict=False):
        style: Any = {"color": colour, "label": as_legend(name)}
        roc.plot(own["roc"]["fpr"], own["roc"]["tpr"], **style)
        calibration.plot(own["calibration"]["probability"], own["calibration"]["frequency"], marker=".", **style)
    for axes, name in ((roc, "chance"), (calibration, "perfect")):
        axes.plot([0, 1], [0, 1], color=FAINT, linestyle=":", label=name)
    return [("ROC curves", drawn(roc)), ("Calibration curves", drawn(calibration))] if curves else []


def _scatter(scorer: NumberScorer, name: str) -> tuple[str, bytes]:
    axes, some = new_chart(f"True {name[:40]}", "Predicted"), torch.linspace(0, len(scorer.truth) - 1, _MOST_POINTS)
    rows, ends = some.round().long().unique(), [float(scorer.truth.min()), float(scorer.truth.max())]
    axes.scatter(scorer.truth[rows], scorer.predicted[rows], s=6, color=COLOURS[2], alpha=0.6, label="an image")
    axes.plot(ends, ends, color=FAINT, linestyle=":", label="perfect")
    return "Predicted against true numbers", drawn(axes)
