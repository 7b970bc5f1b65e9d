"""Finding a run of several sites that died before its first checkpoint. Its steps have reached the peers."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_wgt._files import write_file

SUFFIX = ".unfinished"


class Marker:
    """A file beside the ledger with the run's state. It is locked while the run lives, and gone when it has ended."""

    def __init__(self, ledger: Path, state: dict[str, Any], session: ExitStack) -> None:
        self._path = ledger.with_suffix(SUFFIX)
        write_file(self._path, json.dumps(state).encode())
        session.enter_context(_lock_of(self._path))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def abandoned(folder: Path, rank: int) -> list[dict[str, Any]]:
    """The states of this rank's runs that neither ended nor still live, the latest first."""
    states = []
    for path in sorted(folder.glob(f"*.rank{rank}{SUFFIX}"), key=lambda path: -path.stat().st_mtime):
        try:
            with _lock_of(path).acquire(timeout=0):
                states.append(json.loads(path.read_bytes()))
        except Timeout:
            continue
    return states


def _lock_of(marker: Path) -> FileLock:
    return FileLock(f"{marker}.lock")
