"""Finding a run of several sites that died before its first checkpoint. Its steps have reached the peers."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_wgt.common.files import write_file

SUFFIX = ".unfinished"


class Marker:
    """A file beside the ledger with the run's state. It is locked while the run lives, and gone when it has ended."""

    def __init__(self, ledger: Path, state: dict[str, Any], session: ExitStack) -> None:
        self._path = ledger.with_suffix(SUFFIX)
        session.enter_context(_lock_of(self._path))
        write_file(self._path, json.dumps(state).encode())

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def abandoned(folder: Path, rank: int | None = None) -> list[dict[str, Any]]:
    """The states of the runs that neither ended nor still live, the latest first. By default of any rank."""
    found = []
    for path in folder.glob(f"*.rank{'*' if rank is None else rank}{SUFFIX}"):
        with suppress(Timeout, FileNotFoundError), _lock_of(path).acquire(timeout=0):
            found.append((path.stat().st_mtime, json.loads(path.read_bytes())))
    return [state for _, state in sorted(found, key=lambda pair: -pair[0])]


def _lock_of(marker: Path) -> FileLock:
    return FileLock(f"{marker}.lock")
