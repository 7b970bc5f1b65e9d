"""Finding a run of several sites that died before its first checkpoint. Its steps have reached the peers."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_wgt.common.files import write_file
from lightning_wgt.privacy.ledger import Ledger

SUFFIX = ".unfinished"


class Marker:
    """A file beside the ledger with the run's state. It is locked while the run lives, and gone when it has ended."""

    def __init__(self, ledger: Path, state: dict[str, Any], session: ExitStack) -> None:
        self._path = ledger.with_suffix(SUFFIX)
        session.enter_context(_lock_of(self._path))
        write_file(self._path, json.dumps(state).encode())

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def abandoned(folder: Path, rank: int | None = None, site: str | None = None) -> list[dict[str, Any]]:
    """The states of the runs that neither ended nor still live, the latest first. By default of any rank.

    With the fingerprint of a `site`, they are those in which that site spent something, whatever its rank was.
    """
    found = []
    for path in folder.glob(f"*.rank{'*' if rank is None or site else rank}{SUFFIX}"):
        with suppress(Timeout, FileNotFoundError), _lock_of(path).acquire(timeout=0):
            state, place = json.loads(path.read_bytes()), int(path.stem.rpartition(".rank")[2])
            is_own = state.get("sites", [])[place : place + 1] == [site]
            if site is None or (is_own and Ledger.copy_of(path.with_suffix(".jsonl")).entries):
                found.append((path.stat().st_mtime, state))
    return [state for _, state in sorted(found, key=lambda pair: -pair[0])]


def _lock_of(marker: Path) -> FileLock:
    return FileLock(f"{marker}.lock")
