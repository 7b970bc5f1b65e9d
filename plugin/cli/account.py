"""A cohort's account, as `lightning-wgt budget` prints it."""

from collections.abc import Iterator

from lightning_wgt.privacy.cohort import Cohort, entries_of
from lightning_wgt.privacy.spending import rounded_up


def total(cohort: Cohort) -> str:
    spent = rounded_up(cohort.spent)
    return f"The cohort has spent ε = {spent} of its cap of {cohort.epsilon:g}, at δ = {cohort.delta:g}."


def listing(cohort: Cohort) -> Iterator[str]:
    if entries := entries_of(cohort):
        yield f"{'When (UTC)':19}  {'What':16}  {'ε':>6}  {'Total':>6}  Ledger"
        for entry in entries:
            when, own = entry.time[:19].replace("T", " "), entry.spending
            figures = f"{own.budget.epsilon:6g}  {rounded_up(entry.total):>6}"
            yield f"{when}  {own.purpose:16}  {figures}  {entry.folder or 'in the release'}"
        yield f"Each ε is for adding or removing one {entries[0].spending.unit}."
    yield total(cohort)
    yield f"There is room for one run of about ε = {cohort.remaining:g}."
