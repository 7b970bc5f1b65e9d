"""The report's charts, as PNG files."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_wgt.audit.inversion import ATTACKS
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.results import Row

_COLOURS = dict(
    zip(ARMS, ("#555555", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fa3"), strict=True)
)


def _axes(xlabel: str, ylabel: str) -> Axes:
    axes = Figure(figsize=(4.4, 3.8), dpi=160, layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _png(axes: Axes) -> bytes:
    axes.legend(fontsize=8, frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png")  # type: ignore[union-attr]
    return buffer.getvalue()


def accuracy_against_epsilon(rows: list[Row]) -> bytes:
    axes = _axes("ε (smaller is more private)", f"Test {rows[0].score_name}, %")
    for arm, colour in _COLOURS.items():
        own = sorted((row for row in rows if row.arm == arm), key=lambda row: row.epsilon or 0)
        if own and own[0].epsilon is None:
            axes.axhline(100 * own[0].score, color=colour, linestyle="--", label=f"{arm} (no guarantee)")
        elif own:
            points = (
                [row.epsilon or 0 for row in own],
                [100 * row.score for row in own],
                [100 * row.margin for row in own],
            )
            axes.errorbar(*points, color=colour, marker="o", capsize=3, label=arm)
    epsilons = sorted({row.epsilon for row in rows if row.epsilon})
    axes.set_xscale("log")
    axes.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    axes.minorticks_off()
    return _png(_up_to_100(axes))


def accuracy_against_leakage(rows: list[Row]) -> bytes:
    axes = _axes("Best inversion above its control, dB", f"Test {rows[0].score_name}, %")
    axes.axvline(0, color="#bbbbbb", linewidth=1)
    for row in rows:
        attacks = [s for site in row.by_site() for name in ATTACKS for s in site.values("leakage", "inversion", name)]
        if attacks:
            excess = max(scores["psnr"] - scores["held_out_psnr"] for scores in attacks)
            axes.errorbar(
                excess,
                100 * row.score,
                100 * row.margin,
                color=_COLOURS[row.arm],
                fmt="o",
                capsize=3,
                label=row.label,
            )
    return _png(_up_to_100(axes))


def _up_to_100(axes: Axes) -> Axes:
    axes.set_ylim(top=min(axes.get_ylim()[1], 100.2))
    return axes


def membership_roc(rows: list[Row], attack: str) -> bytes:
    axes = _axes("Share of false alarms", "Share caught")
    for row in rows:
        for found in row.membership_attacks().get(attack, [])[:1]:
            axes.plot(found["roc"]["fpr"], found["roc"]["tpr"], color=_COLOURS[row.arm], label=row.label)
    lowest = min((fpr[0] for row in rows for fpr in row.values("leakage", "membership", "roc", "fpr")), default=1e-3)
    axes.plot([lowest, 1], [lowest, 1], color="#bbbbbb", linestyle=":", label="chance")
    axes.set(xscale="log", yscale="log", xlim=(lowest, 1), ylim=(lowest, 1))
    return _png(axes)
