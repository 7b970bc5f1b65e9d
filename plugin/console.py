"""What is printed: notices as plain lines, progress bars, and nothing that a user cannot act on."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm.auto import tqdm

from lightning_wgt.errors import Notice

_NOT_ACTIONABLE = (
    ".*does not have many workers.*",
    ".*is smaller than the logging interval.*",
    ".*`isinstance.treespec, LeafSpec.` is deprecated.*",
    ".*LightningCLI's args parameter is intended.*",
    ".*Metric `.*` will save all extracted features.*",
    ".*Glyph .* missing from font.*",
    ".*No seed found.*",
    ".*GPU available but not used.*",
)
Item = TypeVar("Item")


def tidy() -> None:
    """Print each notice once as a plain line, and hide other libraries' warnings that a user cannot act on."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every console can show ε.
        sys.stdout.reconfigure(errors="replace")
    shown: set[str] = set()
    show_warning = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any, **more: Any) -> None:
        if not issubclass(category, Notice):
            show_warning(message, category, *details, **more)
        elif str(message) not in shown and os.environ.get("LOCAL_RANK", "0") == "0":
            shown.add(str(message))
            say(f"note: {message}")

    warnings.showwarning = show
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # They are about LightningCLI's own calls.
    for pattern in _NOT_ACTIONABLE:
        warnings.filterwarnings("ignore", pattern)


def quiet_lightning() -> None:
    """Hide Lightning's messages about Trainers that this package sets up, which the user cannot change."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def progress(items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    """Show a bar on each machine's first process once the work has lasted a second."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return items
    pause = 0.2 if sys.stderr.isatty() else 5.0
    return tqdm(items, desc=title, total=total, leave=False, delay=1.0, mininterval=pause, dynamic_ncols=True)


def aligned(lines: list[list[str]]) -> list[str]:
    """A table's lines. A name may hold a terminal's control codes."""
    lines = [[cell if cell.isprintable() else repr(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines]
