"""Charts as PNG files, in one style."""

import io
import warnings

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_wgt.pages.rendering import shortened

COLOURS = ("#555555", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fa3")
FAINT = "#bbbbbb"
_LONGEST_NAME = 26


def new_chart(xlabel: str, ylabel: str) -> Axes:
    axes = Figure(figsize=(4.4, 3.8), dpi=160, layout="constrained").subplots()
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_legend(name: str) -> str:
    """Matplotlib would hide a name that starts with _, and read one with two $ as a formula."""
    return "\u200b" + shortened(name, _LONGEST_NAME).replace("$", r"\$")


def drawn(axes: Axes) -> bytes:
    axes.legend(fontsize=8, frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    with warnings.catch_warnings(action="ignore"):  # The font may lack a name's letters.
        axes.figure.savefig(buffer := io.BytesIO(), format="png")  # type: ignore[union-attr]
    return buffer.getvalue()
