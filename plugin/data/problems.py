"""What is wrong with single files or rows, in a form that can be grouped by cause."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_wgt.errors import UsageError

EXAMPLES_SHOWN = 3


class Problem(NamedTuple):
    subject: str
    """The file or the line, with any value of it that matters."""
    cause: str
    """Why, and the cure. Only numbers and what stands in brackets differ between problems of one kind."""

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}."


def refuse(problems: Sequence[Problem]) -> None:
    if problems:
        more = f" `lightning-wgt inspect` lists all {len(problems):,} such faults." if len(problems) > 1 else ""
        raise UsageError(f"{problems[0]}{more}")


def by_cause(problems: Iterable[Problem]) -> list[str]:
    """A line for each cause, the most frequent first, with its count and a few examples."""
    kinds = defaultdict(list)
    for problem in problems:
        kinds[re.sub(r"\(.*\)|\d+", "", problem.cause, flags=re.DOTALL)].append(problem)
    return [
        f"{len(own):,} × {own[0].cause}: {some_of([problem.subject for problem in own])}"
        for own in sorted(kinds.values(), key=len, reverse=True)
    ]


def some_of(names: Sequence[str], most: int = EXAMPLES_SHOWN) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
