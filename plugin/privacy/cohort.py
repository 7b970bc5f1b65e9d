"""One account for all the releases and models that are made from the same patients."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from lightning_wgt.common.files import make_folder, write_file
from lightning_wgt.errors import BudgetExceededError, UsageError
from lightning_wgt.privacy.accounting import Tally
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.spending import Spending, room_after, rounded_up, total_epsilon

FORMAT = 1
FILE = "cohort.json"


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

    Guarantee: everything that runs with this cohort release is together differentially private at (`spent`,
    `delta`), and `spent` never passes `epsilon`. A run's whole budget is on disk before its first noisy result exists,
    its ledger then refuses anything else, and no entry is ever taken back.

    Assumptions: the folder is not edited or put back to an older state, and no copy of an unfinished run goes on
    beside the original. Unless all runs are releases with Gaussian noise, for which composition is exact in any case,
    a run's ε and length are not chosen from what earlier runs gave.

    Attributes:
        epsilon: The cap.
        delta: The δ at which the cap and `spent` are stated.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"cohort must be a Cohort or the folder of one, not {folder!r}.")
        self.folder = Path(folder).expanduser().absolute()
        self._id, self._cap, _ = _read(self.folder)
        self.epsilon, self.delta = self._cap.epsilon, self._cap.delta

    @classmethod
    def create(cls, folder: str | os.PathLike[str], epsilon: float, delta: float = 1e-5) -> "Cohort":
        """Open an account with the cap `epsilon`. If `folder` has one with the same cap, that one is returned."""
        cap, place = Budget(epsilon, delta), Path(folder).expanduser()
        make_folder(place)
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
        return max((entry.total for entry in self._entries()), default=0.0)

    @property
    def remaining(self) -> float:
        """About the largest ε that one more run may have."""
        return self._room_after([])

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Cohort({str(self.folder)!r})"

    def _entries(self) -> list[Entry]:
        identity, cap, entries = _read(self.folder)
        if (identity, cap) != (self._id, self._cap):
            raise UsageError(f"The cohort in {self.folder} was replaced by another while it was open. Restore it.")
        return entries

    def _room_after(self, runs: Sequence[Spending]) -> float:
        return room_after([*(entry.spending for entry in self._entries()), *runs], self._cap)

    def _require_room(self, runs: Sequence[Spending], *, any_unit: bool = False) -> float:
        """The total that `runs` would leave, or a refusal. `any_unit` is for runs whose images are not yet read."""
        earlier = [entry.spending for entry in self._entries()]
        if not any_unit and len({run.unit for run in (*earlier, *runs)}) > 1:
            raise UsageError(
                f"The cohort in {self.folder} counts ε for each {[*earlier, *runs][0].unit}, and this run for each "
                f"{runs[-1].unit}. Neither bounds the other, so they have no total. Nothing was spent. Name the "
                "patients in every run of a cohort, or in none."
            )
        total = total_epsilon([*earlier, *runs], self.delta)
        if runs and not total <= self.epsilon:
            raise BudgetExceededError(
                f"This would take the cohort in {self.folder} from ε = {rounded_up(self.spent)} to "
                f"{rounded_up(total)}, past its cap of {self.epsilon:g} at δ = {self.delta:g}. Nothing was spent. "
                f"There is room for one run of about ε = {self.remaining:g}."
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

    def require_room(self, ledger: str) -> None:
        if self._place_in(self.cohort._entries(), ledger) is None:
            self.cohort._require_room([self.spending])

    def make(self, ledger: str, folder: Path | None) -> None:
        """Write the entry for the ledger with this id, or refuse. It is on disk when this returns."""
        cohort = self.cohort
        with _locked(cohort.folder):
            entries = cohort._entries()
            if (place := self._place_in(entries, ledger)) is None:
                total, now = cohort._require_room([self.spending]), datetime.now(UTC).isoformat(timespec="seconds")
                place, unclaimed = len(entries), list[str | None](None for _ in self.spending.sites)
                where = None if folder is None else str(folder.absolute())
                entries.append(Entry(self.spending, self.run, unclaimed, where, now, total))
            if entries[place].ledgers[self.site] is None:
                entries[place].ledgers[self.site] = ledger
                _write(cohort.folder, cohort._id, cohort._cap, entries)

    def _place_in(self, entries: list[Entry], ledger: str) -> int | None:
        """A peer chooses the run's name. So an entry serves only one ledger of each site, whatever it is called."""
        for place, entry in enumerate(entries):
            stated, wanted = entry.spending, self.spending
            is_same_run = (entry.run, stated.unit, len(stated.sites)) == (self.run, wanted.unit, len(wanted.sites))
            is_free = is_same_run and entry.ledgers[self.site] in (None, ledger)
            if is_free and stated.allows(self.site, wanted.sites[self.site]):
                return place
        return None


def run_among(run: str, sites: Sequence[str]) -> str:
    """A run's name under a roster. A peer chooses `run`, and could else reuse an entry made under another rank."""
    return f"{run} among {hashlib.sha256(repr(list(sites)).encode()).hexdigest()[:16]}" if sites else run


def cohort_for_a_run(cohort: str | os.PathLike[str] | None, insecure_seed: int | None = None) -> Cohort | None:
    if cohort is not None and insecure_seed is not None:
        raise UsageError("A run with insecure_seed has no ε that a cohort could count. Leave out one of the two.")
    return cohort if cohort is None or isinstance(cohort, Cohort) else Cohort(cohort)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    make_folder(folder)
    with FileLock(folder / f"{FILE}.lock"):
        yield


def _write(folder: Path, identity: str, cap: Budget, entries: list[Entry]) -> None:
    """The file is replaced whole, so a kill or a full disk leaves the account as it was."""
    listed = [vars(entry) | {"spending": entry.spending.to_json()} for entry in entries]
    content = {"format": FORMAT, "id": identity, **vars(cap), "entries": listed}
    write_file(folder / FILE, json.dumps(content, indent=1, allow_nan=False).encode())


def _read(folder: Path) -> tuple[str, Budget, list[Entry]]:
    if not (folder / FILE).exists():
        raise UsageError(
            f"{folder} holds no cohort, as it has no {FILE}. Check the path. A new account is opened by "
            "Cohort.create(folder, epsilon), or by `lightning-wgt budget --cohort FOLDER --epsilon E`."
        )
    try:
        content = json.loads((folder / FILE).read_bytes())
        if content["format"] <= FORMAT:
            return content["id"], Budget(content["epsilon"], content["delta"]), list(map(_entry, content["entries"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"The cohort {folder / FILE} is damaged or cannot be read, so what was spent is unknown. Restore it."
        ) from error
    raise UsageError(f"The cohort {folder} has format {content['format']}. Upgrade lightning-wgt to use it.")


def _entry(fields: dict[str, Any]) -> Entry:
    return replace(Entry(**fields), spending=Spending.from_json(fields["spending"]), total=float(fields["total"]))
