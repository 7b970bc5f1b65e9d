"""The exceptions and the warning that users may want to catch or filter."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class UsageError(ValueError):
    """A mistake that the user can cure. The message names the cause and the cure."""


class BudgetExceededError(UsageError):
    """A run would pass its budget or its cohort's cap, and was stopped before it did."""


class DivergenceError(UsageError):
    """Training blew up. The message says what to change."""


class PeerError(RuntimeError):
    """Another rank died, froze or failed. The message names it."""


class Notice(UserWarning):
    """Something that was decided for the user, or that limits what a result means."""


_notices: ContextVar[list[str] | None] = ContextVar("notices", default=None)


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    """They are shown as usual, and collected whatever the warning filters say."""
    token = _notices.set(found := list[str]())
    try:
        yield found
    finally:
        _notices.reset(token)


def notify(message: str) -> None:
    if (found := _notices.get()) is not None:
        found.append(message)
    warnings.warn(message, Notice, stacklevel=2)


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_positive(name: str, value: object) -> None:
    try:
        valid = not isinstance(value, bool | str) and 0 < float(value) < math.inf  # type: ignore[arg-type]
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise UsageError(f"{name} must be a finite number above 0, not {value!r}.")


def check_fraction(name: str, fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise UsageError(f"{name} must be at least 0 and below 1, not {fraction!r}.")
