"""The append-only record of what a run has spent. It refuses an event that would take ε past the budget."""

import base64
import json
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from lightning_wgt.common.files import make_folder, write_file
from lightning_wgt.errors import BudgetExceededError, UsageError
from lightning_wgt.privacy.accounting import epsilon_of
from lightning_wgt.privacy.cohort import Reservation
from lightning_wgt.privacy.events import Budget, Event, event_from_json, event_to_json
from lightning_wgt.privacy.pooling import Pool, Share, Terms

FORMAT = 2
"""Only a ledger with pooled noise needs format 2. The others are still written in format 1."""
Result = NDArray[np.float32] | Share


class Ledger:
    """Events, in order, against one budget. With a `path` it is a JSON Lines file: a header, then one entry a line.

    An entry is on disk before `record` returns. The file is read again under a lock before each entry, so
    processes that open the same ledger share its budget. A file that lost its last lines would look whole, so the
    number of entries is also kept in a file beside it.

    With a `pool`, the header holds its terms, and the stored results are shares, so only the owner may read the file.
    Two more kinds of line may then follow: new terms, and the partners to which a share is bound.
    """

    def __init__(
        self,
        budget: Budget,
        path: Path | None = None,
        *,
        secure: bool = True,
        identity: str = "",
        pool: Pool | None = None,
    ) -> None:
        self.pool = pool
        self.terms: list[Terms] = [pool.terms] if pool else []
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
            make_folder(path.parent)
            with self._up_to_date():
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

    def charge_to(self, reservation: Reservation) -> None:
        """From now on allow only what `reservation` states, and enter that in its cohort before the first event.

        A cohort without room refuses here already. A run that fails before its first event costs the cohort nothing.
        """
        if not reservation.allows(self._tally):
            raise UsageError(
                f"The ledger {self.path} holds other events than this run plans, so no cohort can take it."
            )
        reservation.require_room(self.identity)
        self._reservation, self._is_reserved = reservation, False
        if self.entries:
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
            if self.path is not None:
                self._append(self.path, _entry_line(name, event, result))
            self._remember(name, event, result)
            if self.path is not None:
                # It is written after the entry and never shrinks, so no crash can leave it too large.
                with os.fdopen(os.open(_count_file(self.path), os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
                    file.write(f"{len(self.entries)}\n")

    def public_text(self) -> str:
        """The ledger in its file format, without the stored results."""
        return self._header_line() + "".join(_entry_line(name, event, None) for name, event in self.entries)

    def _header_line(self) -> str:
        header = {"format": 1, "id": self.identity, **vars(self.budget), "secure": self.secure}
        return json.dumps(header | ({"format": FORMAT, "pooled": asdict(self.terms[0])} if self.terms else {})) + "\n"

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
            self.terms.append(Terms(**fields["pooled"]))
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
        with FileLock(f"{self.path}.lock"):
            if not self._bytes_read and not self.path.exists():
                write_file(self.path, self._header_line().encode(), private=bool(self.pool))
            self._read_new_lines(self.path)
            yield

    def _read_new_lines(self, path: Path) -> None:
        if not path.exists() or path.stat().st_size < max(self._bytes_read, 1):
            raise UsageError(f"The ledger {path} was deleted or cut short, so what was spent is unknown. Restore it.")
        with suppress(FileNotFoundError, ValueError):
            self._counted = int(_count_file(path).read_bytes())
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
        self.terms = [Terms(**header["pooled"])] if "pooled" in header else []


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
