"""What the commands print: notices as plain lines, and nothing that a user cannot act on."""

import io
import logging
import os
import sys
import warnings
from typing import Any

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
