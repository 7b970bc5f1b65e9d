"""Progress bars for work outside Lightning's own loops."""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    """Show a bar on each machine's first process once the work has lasted a second."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return items
    pause = 0.2 if sys.stderr.isatty() else 5.0
    return tqdm(items, desc=title, total=total, leave=False, delay=1.0, mininterval=pause, dynamic_ncols=True)
