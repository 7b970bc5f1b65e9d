"""The append-only record of what a run has spent. It refuses an event that would take ε past the budget."""

import base64
import json
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_wgt.errors import BudgetExceededError, UsageError
from lightning_wgt.files import lock_at, make_folder, read_count, write_count, write_file
from lightning_wgt.privacy.accounting import epsilon_of
from lightning_wgt.privacy.cohort import Reservation
from lightning_wgt.privacy.events import Budget, Event, event_from_json, event_to_json, sets_plan
from lightning_wgt.privacy.pooled_noise import NoisePool, PoolTerms, Share

FORMAT = 3
"""A ledger has the lowest format that can hold it: 2 with pooled noise, and 3 with an event that sets a plan."""
Result = NDArray[np.float32] | Share


class Ledger:
    """Events, in order, against one budget. With a `path` it is a JSON Lines file: a header, then one entry a line.

    An entry is on disk before `record` returns. The file is read again under a lock before each entry, so
    processes that open the same ledger share its budget. A file that lost its last lines would look whole, so the
    number of entries is also kept in a file beside it.

    With a `pool`, the header holds its terms, and the stored results are shares, which have too little noise to be
    published. Two more kinds of line may then follow: new terms, and the partners to which a share is bound.
    """

    def __init__(
        self,
        budget: Budget,
        path: Path | None = None,
        *,
        secure: bool = True,
        identity: str = "",
        pool: NoisePool | None = None,
    ) -> None:
        self.pool = pool
        self.terms: list[PoolTerms] = [pool.terms] if pool else []
        """All under which this ledger has pooled its noise, in order."""
        self._partners: dict[str, str] = {}
        self.budget = budget
        self.path = path
        self.secure = secure
        self.identity = identity or secrets.token_hex(8)
        self._reservation: Reservation | None = None
        self._is_reserved = False
        self.entries: list[tuple[str, Event]] = []
        self._tally: Counter[Event] = Counter()
        self._known_to_fit: Counter[Event] = Counter()
        self._results: dict[str, Result] = {}
        self._bytes_read = self._counted = 0
        if path is not None:
            make_folder(path.parent, private=True)
            with self._up_to_date():
                if self.entries and not self.has_results:  # The terms follow from the counts, so they come later.
                    self.terms = [pool.terms] if pool else []
                    self._rewrite(path)
                if bool(self.terms) != bool(pool):
                    raise UsageError(
                        f"The ledger {path} cannot mix runs with and without pooled noise. Start a new run."
                    )
                if pool and pool.terms != self.terms[-1]:
                    self._note({"pooled": asdict(pool.terms)})

    @classmethod
    def copy_of(cls, path: Path) -> "Ledger":
        """What the file holds now, whatever its budget. Nothing is written, now or by the copy."""
        try:
            with path.open("rb") as file:
                header = json.loads(file.readline())
            copy = cls(Budget(header["epsilon"], header["delta"]), secure=header["secure"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"The ledger {path} cannot be read, so what was spent is unknown. Restore it.") from error
        copy._read_new_lines(path)
        return copy

    @property
    def spent(self) -> float:
        return epsilon_of(self._tally, self.budget)

    @property
    def has_results(self) -> bool:
        """Whether it has paid for more than the counts that a plan is made from."""
        return not all(map(sets_plan, self._tally))

    def charge_to(self, reservation: Reservation) -> None:
        """From now on allow only what `reservation` states, and enter that in its cohort before the first event.

        A cohort without room refuses here already. A run that fails before its first event costs the cohort nothing.
        """
        if not reservation.allows(self._tally):
            raise UsageError(
                f"The ledger {self.path} holds other events than this run plans, so no cohort can take it."
            )
        reservation.require_room(self.identity, len(self.entries))
        self._reservation, self._is_reserved = reservation, False
        if self.has_results:
            self._reserve()

    def _reserve(self) -> None:
        if self._reservation is not None and not self._is_reserved:
            self._reservation.make(self.identity, self.path and self.path.parent)
            self._is_reserved = True

    def result(self, name: str) -> Result | None:
        """The noisy result that was stored with the entry `name`, if any. A share counts only under its own terms."""
        return deepcopy(self._results.get(name))

    def bind(self, name: str, partners: str) -> None:
        """Allow the share `name` to be added to those of `partners`, and never to any others."""
        with self._up_to_date():
            if name not in self._partners:
                self._note({"name": name, "partners": partners})
        if self._partners[name] != partners:
            raise UsageError(
                f"Another site no longer has its part of {name!r}, so its ledger was lost or put back. This site's "
                "part was not sent. Restore that ledger, or start a new run, whose ε adds to this one's."
            )

    def fits(self, event: Event, count: int = 1) -> bool:
        """Whether `count` more of `event` stay in the budget. A yes is remembered, so that `record` need not ask."""
        wanted = self._tally + Counter({event: count})
        if self._reservation is not None and not self._reservation.allows(wanted):
            return False
        if wanted <= self._known_to_fit:
            return True
        if epsilon_of(wanted, self.budget) <= self.budget.epsilon:
            self._known_to_fit = wanted
            return True
        return False

    def record(self, name: str, event: Event, result: Result | None = None) -> None:
        """Spend `event`, or refuse. A noisy `result` is stored in the same write, so a resume can reuse it."""
        with self._up_to_date():
            if not self.fits(event):
                raise BudgetExceededError(
                    f"{name!r} would take the run past its budget of epsilon={self.budget.epsilon:g}, of which "
                    f"{self.spent:.4g} is spent. Nothing was released. A new run needs a budget of its own."
                )
            self._reserve()
            if self.path is None:
                self._remember(name, event, result)
                return
            with self._reservation.recording(self.identity, len(self.entries)) if self._reservation else nullcontext():
                if sets_plan(event) and not self.entries:
                    self._remember(name, event, result)
                    self._rewrite(self.path)
                else:
                    self._append(self.path, _entry_line(name, event, result))
                    self._remember(name, event, result)
            # It is written after the entry, so no crash can leave it too large.
            write_count(_count_file(self.path), len(self.entries))

    def public_text(self, identity: str = "") -> str:
        """The ledger in its file format, without the stored results, and under another `identity` if one is given."""
        return self._header_line(identity) + "".join(_entry_line(name, event, None) for name, event in self.entries)

    def _header_line(self, identity: str = "") -> str:
        version = 3 if any(map(sets_plan, self._tally)) else 2 if self.terms else 1
        header = {"format": version, "id": identity or self.identity, **vars(self.budget), "secure": self.secure}
        return json.dumps(header | ({"pooled": asdict(self.terms[0])} if self.terms else {})) + "\n"

    def _rewrite(self, path: Path) -> None:
        """Give the file another header. It must hold no result yet."""
        write_file(path, content := self.public_text().encode())
        self._bytes_read = len(content)

    def _remember(self, name: str, event: Event, result: Result | None) -> None:
        self.entries.append((name, event))
        self._tally[event] += 1
        if result is not None:
            # If two processes answered at once, both events count, and the first answer stays the stored one.
            self._results.setdefault(name, deepcopy(result))

    def _note(self, fields: dict[str, Any]) -> None:
        if self.path is not None:
            self._append(self.path, json.dumps(fields) + "\n")
        self._adopt_line(fields)

    def _adopt_line(self, fields: dict[str, Any]) -> None:
        if "pooled" in fields:
            self.terms.append(PoolTerms(**fields["pooled"]))
            self._results, self._partners = {}, {}
        elif "partners" in fields:
            self._partners[fields["name"]] = fields["partners"]
        else:
            self._remember(fields["name"], event_from_json(fields["event"]), _stored_result(fields))

    def _append(self, path: Path, line: str) -> None:
        with path.open("r+b") as file:
            # Bytes after the last newline come from a write that never returned, so their result was never used.
            file.truncate(self._bytes_read)
            file.seek(self._bytes_read)
            file.write(line.encode())
            file.flush()
            os.fsync(file.fileno())
            self._bytes_read = file.tell()

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        if self.path is None:
            yield
            return
        with lock_at(Path(f"{self.path}.lock")):
            if not self._bytes_read and not self.path.exists():
                write_file(self.path, self._header_line().encode())
            self._read_new_lines(self.path)
            yield

    def _read_new_lines(self, path: Path) -> None:
        if not path.exists() or path.stat().st_size < max(self._bytes_read, 1):
            raise UsageError(f"The ledger {path} was deleted or cut short, so what was spent is unknown. Restore it.")
        self._counted = max(self._counted, read_count(_count_file(path)))
        with path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                if self._bytes_read and not line.endswith(b"\n"):
                    break
                try:
                    fields = json.loads(line)
                    if self._bytes_read:
                        self._adopt_line(fields)
                    else:
                        self._adopt_header(fields, path)
                except UsageError:
                    raise
                except (ValueError, KeyError, TypeError) as error:
                    raise UsageError(
                        f"The ledger {path} is damaged after {len(self.entries)} entries, so what was spent is "
                        "unknown. Restore it from a backup."
                    ) from error
                self._bytes_read += len(line)
        if len(self.entries) < self._counted:
            raise UsageError(
                f"The ledger {path} has {len(self.entries)} entries, but {self._counted} were written, so what was "
                "spent is unknown. Restore its latest version."
            )

    def _adopt_header(self, header: dict[str, Any], path: Path) -> None:
        if header["format"] > FORMAT:
            raise UsageError(f"The ledger {path} has format {header['format']}. Upgrade lightning-wgt to read it.")
        if Budget(header["epsilon"], header["delta"]) != self.budget:
            raise UsageError(
                f"The ledger {path} has the budget epsilon={header['epsilon']:g}, delta={header['delta']:g}, and "
                "a run's budget cannot change. Use those values, or start a new run."
            )
        if header["secure"] != self.secure:
            raise UsageError(f"The ledger {path} cannot mix runs with and without insecure_seed. Start a new run.")
        self.identity = header["id"]
        self.terms = [PoolTerms(**header["pooled"])] if "pooled" in header else []


def _count_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.count")


def _entry_line(name: str, event: Event, result: Result | None) -> str:
    fields: dict[str, Any] = {"name": name, "event": event_to_json(event)}
    if isinstance(result, Share):
        steps = base64.b64encode(result.steps.astype("<i8").tobytes()).decode()
        fields["share"] = {
            "shape": result.steps.shape,
            "int64": steps,
            "deviation": result.deviation,
            "id": result.identity,
        }
    elif result is not None:
        fields["result"] = {"shape": result.shape, "float32": base64.b64encode(result.astype("<f4").tobytes()).decode()}
    return json.dumps(fields) + "\n"


def _stored_result(fields: dict[str, Any]) -> Result | None:
    if share := fields.get("share"):
        steps = np.frombuffer(base64.b64decode(share["int64"]), dtype="<i8").reshape(share["shape"])
        return Share(steps, share["deviation"], share["id"])
    if "result" not in fields:
        return None
    values = np.frombuffer(base64.b64decode(fields["result"]["float32"]), dtype="<f4")
    return values.reshape(fields["result"]["shape"])
