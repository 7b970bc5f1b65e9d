"""One account for all the releases and models that are made from the same patients."""

import hashlib
import json
import math
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from lightning_wgt.errors import BudgetExceededError, UsageError
from lightning_wgt.files import lock_at, make_folder, read_count, write_count, write_file
from lightning_wgt.privacy.accounting import Tally
from lightning_wgt.privacy.events import Budget, sets_plan
from lightning_wgt.privacy.spending import Spending, room_after, rounded_up, total_epsilon

FORMAT = 2
FILE = "cohort.json"
_PROGRESS = ".events"
"""Beside the account, a file with this suffix says for each ledger how many events it has recorded."""


@dataclass(frozen=True)
class Entry:
    spending: Spending
    run: str
    ledgers: list[str | None]
    """The id of each site's ledger, once that site has begun to spend."""
    folder: str | None
    """Where the first of those ledgers is kept."""
    time: str
    total: float
    """The ε of this entry and all before it."""


class Cohort:
    """A privacy budget that every run on one group of patients draws on. It is kept in a folder.

    Guarantee: the noisy results of all runs with this cohort are together differentially private at (`spent`,
    `delta`), and `spent` never passes `epsilon`. A run's whole budget is on disk before its first noisy result exists,
    its ledger then refuses anything else, and no entry is ever taken back.

    Assumptions: the whole folder is not put back to an older state. Unless all runs are releases with Gaussian noise,
    for which composition is exact in any case, a run's ε and length are not chosen from what earlier runs gave.

    A run that fails before its first noisy result costs nothing, and neither does resuming one. A run that is killed
    later counts in full. A run on several ranks or sites is one entry. Of two copies of an unfinished run, only the one
    that goes on first keeps the entry. A release from a cache is entered if it was made without this cohort. Runs with
    `insecure_seed`, and Laplace noise without `rounds`, are refused.

    Sites that fail after telling each other their noisy sizes, and before the first step, pay only for that count.

    Only its owner can read a new cohort. To share one, give a group write access to its folder and files.

    Args:
        folder: That of an account which `create` has opened.

    Attributes:
        epsilon: The cap.
        delta: The δ at which the cap and `spent` are stated.
        folder: Where it is kept.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"cohort must be a Cohort or the folder of one, not {folder!r}.")
        self.folder = Path(folder).expanduser().absolute()
        self._id, self._cap, _ = _read(self.folder)
        self.epsilon, self.delta = self._cap.epsilon, self._cap.delta

    @classmethod
    def create(cls, folder: str | os.PathLike[str], epsilon: float, delta: float = 1e-5) -> "Cohort":
        """Open an account with the cap `epsilon` at `delta`, or return the one with that cap which `folder` holds."""
        cap, place = Budget(epsilon, delta), Path(folder).expanduser()
        with _locked(place):
            if not (place / FILE).exists():
                _write(place, secrets.token_hex(8), cap, [])
        cohort = cls(place)
        if cohort._cap != cap:
            raise UsageError(
                f"The cohort in {place} has the cap epsilon={cohort.epsilon:g}, delta={cohort.delta:g}, which cannot "
                "change. Nothing was changed. Open it without giving a cap."
            )
        return cohort

    @property
    def spent(self) -> float:
        """The ε of all runs so far, in any process. A run that has begun counts in full."""
        return max((entry.total for entry in entries_of(self)), default=0.0)

    @property
    def remaining(self) -> float:
        """The largest ε that one more run may have. It is exact for a release, and approximate for DP-SGD."""
        return room_left(self, [])

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Cohort({str(self.folder)!r})"


def id_of(cohort: Cohort) -> str:
    """It stays when the folder moves."""
    return cohort._id


def entries_of(cohort: Cohort) -> list[Entry]:
    identity, cap, entries = _read(cohort.folder)
    if (identity, cap) != (cohort._id, cohort._cap):
        raise UsageError(f"The cohort in {cohort.folder} was replaced by another while it was open. Restore it.")
    return entries


def room_left(cohort: Cohort, runs: Sequence[Spending]) -> float:
    return room_after([*(entry.spending for entry in entries_of(cohort)), *runs], cohort._cap)


def require_room(
    cohort: Cohort, runs: Sequence[Spending], *, any_unit: bool = False, replacing: int | None = None
) -> float:
    """The total that `runs` would leave, or a refusal.

    `any_unit` is for runs whose images are not yet read. `replacing` is the place of an entry that they include.
    """
    earlier = [entry.spending for place, entry in enumerate(entries_of(cohort)) if place != replacing]
    if not any_unit and len({run.unit for run in (*earlier, *runs)}) > 1:
        raise UsageError(
            f"The cohort in {cohort.folder} counts ε for each {[*earlier, *runs][0].unit}, and this run for each "
            f"{runs[-1].unit}. Neither bounds the other, so they have no total. Nothing was spent. Name the "
            "patients in every run of a cohort, or in none."
        )
    total = total_epsilon([*earlier, *runs], cohort.delta)
    if runs and not total <= cohort.epsilon:
        raise BudgetExceededError(
            f"This would take the cohort in {cohort.folder} from ε = {rounded_up(cohort.spent)} to "
            f"{rounded_up(total)}, past its cap of {cohort.epsilon:g} at δ = {cohort.delta:g}. Nothing was spent. "
            f"There is room for one run of about ε = {cohort.remaining:g}."
        )
    return total


class Reservation(NamedTuple):
    """One site's claim on a cohort. The sites of a run, and a run that resumes, share one entry."""

    cohort: Cohort
    spending: Spending
    run: str
    site: int = 0

    def allows(self, events: Tally) -> bool:
        return self.spending.allows(self.site, events)

    def require_room(self, ledger: str, events: int) -> None:
        """`events` is how many the ledger with this id holds."""
        self._require_latest(ledger, events)
        if self._place_in(entries := entries_of(self.cohort), ledger) is None:
            require_room(self.cohort, [self.spending], replacing=self._place_of_counts(entries, ledger))

    def make(self, ledger: str, folder: Path | None) -> None:
        """Write the entry for the ledger with this id, or refuse. It is on disk when this returns."""
        cohort = self.cohort
        with _locked(cohort.folder):
            entries = entries_of(cohort)
            if (place := self._place_in(entries, ledger)) is not None and entries[place].ledgers[self.site]:
                return
            if place is None:
                counted = self._place_of_counts(entries, ledger)
                total = require_room(cohort, [self.spending], replacing=counted)
                unclaimed = list[str | None](None for _ in self.spending.sites)
                ledgers = unclaimed if counted is None else entries.pop(counted).ledgers
                now, where = datetime.now(UTC).isoformat(timespec="seconds"), str(folder.absolute()) if folder else None
                entries.append(Entry(self.spending, self.run, ledgers, where, now, total))
            entries[-1 if place is None else place].ledgers[self.site] = ledger
            _write(cohort.folder, cohort._id, cohort._cap, entries)

    @contextmanager
    def recording(self, ledger: str, events: int) -> Iterator[None]:
        """For the write of a ledger's next event. Of two copies of a ledger, only the first to do that may go on."""
        folder = self.cohort.folder
        with _locked(folder):
            self._require_latest(ledger, events)
            yield
            write_count(folder / f"{ledger}{_PROGRESS}", events + 1, public=_is_shared(folder))

    def _require_latest(self, ledger: str, events: int) -> None:
        if events < (most := read_count(self.cohort.folder / f"{ledger}{_PROGRESS}")):
            raise UsageError(
                f"This run's ledger has {events} events, but the cohort in {self.cohort.folder} knows of {most}. So it "
                "is a copy or a backup, and going on would spend the budget twice. Nothing was spent. Go on with the "
                "run that came further, or start a new one in another folder, whose ε adds to it."
            )

    def _place_in(self, entries: list[Entry], ledger: str) -> int | None:
        return self._find(entries, ledger, lambda stated: stated.allows(self.site, self.spending.sites[self.site]))

    def _place_of_counts(self, entries: list[Entry], ledger: str) -> int | None:
        """Sites tell each other their noisy sizes before they can plan. That entry then grows into the plan's."""
        return self._find(entries, ledger, lambda stated: all(sets_plan(e) for own in stated.sites for e in own))

    def _find(self, entries: list[Entry], ledger: str, serves: Callable[[Spending], bool]) -> int | None:
        """A peer chooses the run's name. So an entry serves only one ledger of each site, whatever it is called."""
        for place, entry in enumerate(entries):
            stated, wanted = entry.spending, self.spending
            is_same_run = (entry.run, stated.unit, len(stated.sites)) == (self.run, wanted.unit, len(wanted.sites))
            if is_same_run and entry.ledgers[self.site] in (None, ledger) and serves(stated):
                return place
        return None


def run_among(run: str, sites: Sequence[str]) -> str:
    """A run's name under a roster. A peer chooses `run`, and could else reuse an entry made under another rank."""
    return f"{run} among {hashlib.sha256(repr(list(sites)).encode()).hexdigest()[:16]}" if sites else run


def cohort_for_a_run(cohort: str | os.PathLike[str] | None, insecure_seed: int | None = None) -> Cohort | None:
    if cohort is not None and insecure_seed is not None:
        raise UsageError("A run with insecure_seed has no ε that a cohort could count. Leave out one of the two.")
    return cohort if cohort is None or isinstance(cohort, Cohort) else Cohort(cohort)


def _is_shared(folder: Path) -> bool:
    """Colleagues share an account by letting their group write to its folder."""
    return bool(folder.stat().st_mode & stat.S_IWGRP)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    make_folder(folder, private=True)
    with FileLock(folder / f"{FILE}.lock") if _is_shared(folder) else lock_at(folder / f"{FILE}.lock"):
        yield


def _write(folder: Path, identity: str, cap: Budget, entries: list[Entry]) -> None:
    """The file is replaced whole, so a kill or a full disk leaves the account as it was."""
    listed = [vars(entry) | {"spending": entry.spending.to_json()} for entry in entries]
    content = {"format": FORMAT, "id": identity, **vars(cap), "entries": listed}
    text = json.dumps(content | {"sha256": _checksum(content)}, indent=1, allow_nan=False)
    write_file(folder / FILE, text.encode(), public=_is_shared(folder))


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read(folder: Path) -> tuple[str, Budget, list[Entry]]:
    if not (folder / FILE).exists():
        raise UsageError(
            f"{folder} holds no cohort, as it has no {FILE}. Check the path. A new account is opened by "
            "Cohort.create(folder, epsilon), or by `lightning-wgt budget --cohort FOLDER --epsilon E`."
        )
    # These are listed first, because another run may add an entry and its file meanwhile.
    begun = {file.stem for file in folder.glob(f"*{_PROGRESS}")}
    try:
        content = json.loads((folder / FILE).read_bytes())
        if content["format"] <= FORMAT:
            cap, entries = Budget(content["epsilon"], content["delta"]), list(map(_entry, content["entries"]))
            if not _is_whole(content, cap, entries) or begun - {own for entry in entries for own in entry.ledgers}:
                raise ValueError("It is not as it was last written.")
            return content["id"], cap, entries
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"The cohort {folder / FILE} is damaged or cannot be read, so what was spent is unknown. Restore its "
            "latest version."
        ) from error
    raise UsageError(f"The cohort {folder} has format {content['format']}. Upgrade lightning-wgt to use it.")


def _is_whole(content: dict[str, Any], cap: Budget, entries: list[Entry]) -> bool:
    if content["format"] > 1 or "sha256" in content:
        return content["sha256"] == _checksum({name: value for name, value in content.items() if name != "sha256"})
    # Format 1 has no checksum, but its last total must follow from all of its entries.
    runs = [entry.spending for entry in entries]
    has_events = all(run.sites and all(min(own.values()) > 0 for own in run.sites) for run in runs)
    stated = entries[-1].total if entries else 0.0
    return has_events and stated <= cap.epsilon and math.isclose(stated, total_epsilon(runs, cap.delta), rel_tol=1e-3)


def _entry(fields: dict[str, Any]) -> Entry:
    return replace(Entry(**fields), spending=Spending.from_json(fields["spending"]), total=float(fields["total"]))
