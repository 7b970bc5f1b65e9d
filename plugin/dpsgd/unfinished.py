"""Finding a run of several sites that died. What it sent has reached the peers, so it must not be paid for again."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from lightning_wgt.dpsgd.plan import Plan, Size
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import lock_at, write_file
from lightning_wgt.peers.group import Group
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.statements import GIVEN

_SUFFIX = ".unfinished"
_NEW_RUN = "choose another DPSGD(ledger_dir=...) for a new run, whose ε adds to it."


class Marker:
    """A file beside the ledger with the run's state. It is locked while the run lives, and gone when it has ended."""

    def __init__(self, ledger: Path, session: ExitStack) -> None:
        self.ledger = ledger
        session.enter_context(_lock_of(ledger.with_suffix(_SUFFIX)))

    def write(self, state: dict[str, Any]) -> None:
        write_file(self.ledger.with_suffix(_SUFFIX), json.dumps(state).encode())


def remove_marker(ledger: Path) -> None:
    ledger.with_suffix(_SUFFIX).unlink(missing_ok=True)


class _Died(NamedTuple):
    state: dict[str, Any]
    place: int
    has_entries: bool
    has_results: bool
    """Whether it has paid for more than its count."""

    @property
    def size(self) -> Size:
        state = self.state
        return Size(*state["size"]) if "size" in state else Plan.from_json(state["plans"][self.place]).sampling.size


class DiedRuns:
    """This site's runs in `folder` that neither ended nor still live. Making this object is collective."""

    def __init__(self, folder: Path, group: Group, budget: Budget, *, secure: bool) -> None:
        self._folder, self._group, self._budget, self._sites = folder, group, budget, group.fingerprints
        devices = group.devices
        with group.failing_together(private=True):
            found = [] if devices.rank else _died_in(folder, group.rank, *self._sites[group.rank : group.rank + 1])
        self._all = [_Died(*run) for run in devices.broadcast(list(map(tuple, found)))]
        self._alike = [
            run
            for run in self._all
            if [run.state[name] for name in ("epsilon", "delta", "secure")] == [budget.epsilon, budget.delta, secure]
            and run.state.get("sites", []) == self._sites
        ]

    def size_for(self, true_number: int, wanted: Size | None) -> tuple[Size | None, bool]:
        """The `wanted` size, or else one that was drawn for this data before, and whether a ledger has paid for it."""
        for run in self._alike:
            fits = run.size.source != GIVEN and run.size.could_be_of(true_number, self._budget)
            if run.size == wanted or (wanted is None and fits):
                return run.size, run.has_entries
        return wanted, False

    def only_counted(self, size: Size) -> str | None:
        """Collective. The name of a run that came no further than its counts, and so is free to make any plan.

        No site's ledger of that run may have paid for another count than that site's `size`.
        """
        free = [run.state["run"] for run in self._alike if not run.has_results and run.size == size]
        used = [run.state["run"] for run in self._all if run.has_entries and run.state["run"] not in free]
        frees, useds = zip(*self._group.all_gather((free, used)), strict=True)
        return next((name for own in frees for name in own if not any(name in theirs for theirs in useds)), None)

    def to_go_on_with(self, has_our_plan: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
        """Collective. The state of the run that all sites were in, for a fit that has no checkpoint."""
        state = next((run.state for run in self._alike if has_our_plan(run.state)), {})
        names, saved = zip(*self._group.all_gather((state.get("run"), state.get("checkpointed"))), strict=True)
        if state and set(names) == {state["run"]}:
            if any(saved):
                raise UsageError(
                    f"The run {state['run']} died after it had saved a checkpoint, and new weights would waste the "
                    f"rest of its budget. Resume it with ckpt_path=, or {_NEW_RUN}"
                )
            notify(
                f"DPSGD goes on with the ledger of the run {state['run']}, which died without a checkpoint. Its steps "
                "reached the other sites, so they count."
            )
            return state
        # Without a roster this site may have had another rank.
        if other := next(
            (run for run in (self._all if self._sites else _died_in(self._folder)) if run.has_results), None
        ):
            died = f"The run {other.state['run']} in {self._folder} died, and its steps reached the other sites."
            if self._sites:  # Otherwise a peer could break off one run after another, and get a new budget each time.
                raise UsageError(
                    f"{died} This run cannot go on with its ledger. Resume that run at all sites as it was, or "
                    f"{_NEW_RUN}"
                )
            notify(f"{died} This run cannot go on with its ledger, so their ε add up.")
        return None


def _died_in(folder: Path, rank: int | None = None, site: str | None = None) -> list[_Died]:
    """The latest first. With the fingerprint of a `site`, they are that site's, whatever its rank was."""
    found = []
    for path in folder.glob(f"*.rank{'*' if rank is None or site else rank}{_SUFFIX}"):
        with suppress(Timeout, FileNotFoundError), _lock_of(path).acquire(timeout=0):
            state, place = json.loads(path.read_bytes()), int(path.stem.rpartition(".rank")[2])
            if site is None or state.get("sites", [])[place : place + 1] == [site]:
                ledger = Ledger.copy_of(path.with_suffix(".jsonl"))
                found.append((path.stat().st_mtime, _Died(state, place, bool(ledger.entries), ledger.has_results)))
    return [run for _, run in sorted(found, key=lambda pair: -pair[0])]


def _lock_of(marker: Path) -> FileLock:
    return lock_at(Path(f"{marker}.lock"))
