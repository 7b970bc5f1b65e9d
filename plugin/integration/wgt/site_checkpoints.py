"""Checkpoints of sites, which share no path and no file name. They know a save only by its random token.

`name.ckpt` is an ordinary Lightning checkpoint of the average model. `name.ckpt.rank0.<site>.<token>` holds all that
the site's first device needs to resume. Old files go only when all have the new ones, so one save is always whole.
"""

import json
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs

from lightning_wgt.common.files import make_folder, write_file
from lightning_wgt.errors import PeerError, UsageError, notify
from lightning_wgt.integration.wgt.checkpoints import FORMAT, Checkpoints
from lightning_wgt.sites.site_group import SiteGroup

_REMEMBERED = 16
_TOKEN = re.compile("[0-9a-f]{8}")


@dataclass
class History:
    """The saves of a site's unfinished fit. A peer may choose among these, and among no other files.

    `home` also keeps the fit's start, for a restart before the first save.
    """

    home: Path
    tokens: list[str] = field(default_factory=list)
    """Of the saves that all sites have, in order. A process that was just started knows none."""

    @property
    def start(self) -> str:
        return str(self.home / "start.ckpt")

    def paths(self, fit: str) -> dict[str, str]:
        """By their tokens. They are on disk, since a restarted script may choose a new folder, as loggers do."""
        file = self.home / "saves.json"
        stored: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {"fit": None}
        return stored["paths"] if stored["fit"] == fit else {}

    def keep(self, fit: str, paths: dict[str, str]) -> None:
        make_folder(self.home)
        latest = dict(list(paths.items())[-_REMEMBERED:])
        write_file(self.home / "saves.json", json.dumps({"format": 1, "fit": fit, "paths": latest}).encode())

    def forget(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)
        with suppress(OSError):  # Another site on this disk may still use it.
            self.home.parent.rmdir()


class SiteCheckpoints(Checkpoints):
    def __init__(
        self, trainer: Any, group: SiteGroup, history: History, plain_io: bool, accept_new_roster: bool
    ) -> None:
        super().__init__(trainer.strategy.checkpoint_io, group, plain_io=plain_io)
        self._trainer, self._devices, self._history = trainer, group.devices, history
        self._roster, self._accept_new_roster = group.roster.members_digest, accept_new_roster
        self._owner = f"rank{group.devices.rank}.{group.roster.cards[group.rank].fingerprint[:8]}"
        # What a died fit with other sites, or without DPSGD, has saved must not be taken for a save of this one.
        callbacks = {type(callback).__name__ for callback in trainer.callbacks} - {"Tracking"}
        self._fit = repr([self._roster, sorted(callbacks)])
        self._own_file: str | None = None
        self._is_rejoining = False

    def agree_on(self, path: str | None, weights_only: bool | None) -> str | None:
        """The latest save of a fit that is under way, or else the one that a site was given, if all sites have it."""
        group, history = self._group, self._history
        with group.failing_together(private=True):
            main = self._read(path, weights_only) if path and not history.tokens else {}
        marker = main.get("wgt", {})
        asked = [marker["token"]] if marker.get("roster") == self._roster else []
        under_way, given = zip(*group.all_gather((history.tokens[: -_REMEMBERED - 1 : -1], asked)), strict=True)
        self._is_rejoining = any(under_way)
        wanted = [token for tokens in (under_way if self._is_rejoining else given) for token in tokens[:_REMEMBERED]]
        paths = history.paths(self._fit) | ({asked[0]: _resolved(path)} if path and asked else {})
        if not wanted:
            self._require_one_start(main)
            self._remember({})
            return path
        files = {token: f"{own}.{self._owner}.{token}" for token, own in paths.items()}
        files = {token: file for token, file in files.items() if url_to_fs(file)[0].exists(file)}
        held = group.all_gather([token for token in wanted if all(self._devices.all_gather(token in files))])
        for token in wanted:
            if all(token in own for own in held):
                self._own_file, history.tokens = files[token], [token]
                self._remember({token: paths[token]})
                return path if asked == [token] else self._own_file
        lacking = next(rank for rank, own in enumerate(held) if wanted[0] not in own)
        raise UsageError(
            f"The sites have no checkpoint in common: {group.name_of(lacking)} lacks the .rank files of the one that "
            "another site goes on from. Start each site in the folder that it ran in, with as many devices."
        )

    def _require_one_start(self, main: dict[str, Any]) -> None:
        """Without a state of this roster, the sites start anew or from one ordinary checkpoint."""
        with self._group.failing_together():
            if "roster" in main.get("wgt", {}) and not self._accept_new_roster:
                raise UsageError(
                    "The checkpoint was made under another roster. To go on from it with this one, give every site "
                    "Sites(..., accept_new_roster=True)."
                )
        self._group.require_same("checkpoints", {"the step": main.get("global_step"), "the epoch": main.get("epoch")})
        if main:
            notify(
                "The checkpoint holds no WGT state for this roster. All go on from its model, and tracking starts anew."
            )

    def load(self, path: str, weights_only: bool | None, *, resuming: bool) -> dict[str, Any]:
        checkpoint = self._read(self._own_file or path, weights_only)
        for callback in self._trainer.checkpoint_callbacks if self._is_rejoining else ():
            # In another folder it would forget its best files, and save at other steps than the other sites.
            callback.dirpath = checkpoint["callbacks"].get(callback.state_key, {}).get("dirpath", callback.dirpath)
        return checkpoint if self._own_file else checkpoint | {"wgt_rank": None}

    def save_the_start(self, save: Callable[[str], None]) -> None:
        if not self._history.tokens:
            save(self._history.start)

    def save(self, checkpoint: dict[str, Any], own: dict[str, Any] | None, path: str, options: Any) -> None:
        token = self._group.broadcast(secrets.token_hex(4))
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise PeerError(f"What {self._group.name_of(0)} sent is not the token of a checkpoint.")
        if own is not None:
            # No group has 0 ranks, so a run without this roster takes the file for an ordinary checkpoint.
            checkpoint = {**checkpoint, "wgt": {"format": FORMAT, "token": token, "ranks": 0, "roster": self._roster}}
            self._remember(self._history.paths(self._fit) | {token: _resolved(path)})
            self._write({**checkpoint, "wgt_rank": own}, f"{path}.{self._owner}.{token}", options, private=True)
        self._barrier()
        self._history.tokens += [token] * (own is not None)
        if self._devices.rank == 0 and path != self._history.start:
            self._write(checkpoint, path, options)
        self._barrier()
        self._remove_rank_files(path, keep=None if own is None else token)

    def _barrier(self) -> None:
        self._devices.barrier()
        self._group.barrier()

    def _remember(self, paths: dict[str, str]) -> None:
        if self._devices.rank == 0:
            self._history.keep(self._fit, paths)


def _resolved(path: str) -> str:
    """`last.ckpt` may be a link, and the files of the sites lie beside its target."""
    return path if "://" in path else str(Path(path).resolve())
