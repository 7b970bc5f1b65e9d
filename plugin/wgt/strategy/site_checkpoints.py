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

from lightning_wgt.errors import PeerError, UsageError, notify
from lightning_wgt.files import make_folder, write_file
from lightning_wgt.peers.site_group import SiteGroup
from lightning_wgt.wgt.strategy.agreement import dpsgd_options
from lightning_wgt.wgt.strategy.checkpoints import FORMAT, Checkpoints

_REMEMBERED = 16
_TOKEN = re.compile("[0-9a-f]{8}")


@dataclass
class History:
    """The saves of a site's unfinished fit. A peer may choose among these, and among no other files.

    They are listed on disk, since a restarted script may choose a new folder, as loggers do. `home` also holds the
    saves that the strategy makes by itself: the fit's `start`, its `latest` steps under DP-SGD, and its `end`.
    """

    home: Path
    fit: list[str]
    """What a died fit with other sites, or of another kind, has saved must not be taken for a save of this one."""
    settings: list[Any]
    """What must be the same too, for a script that is started again to go on by itself."""
    tokens: list[str] = field(default_factory=list)
    """Of the saves that all sites have, in order. A process that was just started knows none."""

    def path_of(self, own_save: str) -> str:
        return _resolved(str(self.home / f"{own_save}.ckpt"))

    def paths(self) -> dict[str, str]:
        """By their tokens, the latest last."""
        stored = self._stored()
        return stored["paths"] if all(word in stored["fit"] for word in self.fit) else {}

    @property
    def has_steps(self) -> bool:
        """Whether this very fit has died here after a save that holds training."""
        is_same = self._stored().get("settings", self.settings) == self.settings
        return is_same and bool(set(self.paths().values()) - {self.path_of("start")})

    @property
    def has_ended(self) -> bool:
        end = self.path_of("end")
        return self.has_steps and end in self.paths().values() and Path(end).exists()

    def keep(self, paths: dict[str, str]) -> None:
        make_folder(self.home, private=True)
        latest = dict(list(paths.items())[-_REMEMBERED:])
        stored = {"format": 1, "fit": " ".join(self.fit), "settings": self.settings, "paths": latest}
        write_file(self.home / "saves.json", json.dumps(stored).encode())

    def _stored(self) -> dict[str, Any]:
        file = self.home / "saves.json"
        return json.loads(file.read_bytes()) if file.exists() else {"fit": ""}


def forget(home: Path) -> None:
    shutil.rmtree(home, ignore_errors=True)
    with suppress(OSError):  # Another site on this disk may still use it.
        home.parent.rmdir()


class SiteCheckpoints(Checkpoints):
    def __init__(
        self, trainer: Any, group: SiteGroup, history: History, plain_io: bool, accept_new_roster: bool
    ) -> None:
        super().__init__(trainer.strategy.checkpoint_io, group, plain_io=plain_io)
        self._trainer, self._devices, self._history = trainer, group.devices, history
        self._roster, self.accept_new_roster = group.roster.members_digest, accept_new_roster
        self._owner = f"rank{group.devices.rank}.{group.roster.cards[group.rank].fingerprint[:8]}"
        self._own_file: str | None = None
        self._is_rejoining = False

    def agree_on(self, path: str | None, weights_only: bool | None) -> str | None:
        """The latest save that all sites have of a fit that is under way, or else the one that a site was given.

        A fit under DP-SGD is under way until it ends, even if all sites have died: its steps cannot be taken again.
        """
        group, history = self._group, self._history
        goes_on = history.has_ended or (history.has_steps and dpsgd_options(self._trainer) is not None)
        self._is_rejoining = any(group.all_gather(bool(history.tokens) or goes_on))
        with group.failing_together(private=True):
            main = self._read(path, weights_only) if path and not self._is_rejoining else {}
        marker = main.get("wgt", {})
        asked = [marker["token"]] if marker.get("roster") == self._roster else []
        offered = list(dict.fromkeys([*history.paths(), *history.tokens]))[::-1] if self._is_rejoining else asked
        wanted = [token for tokens in group.all_gather(offered) for token in tokens[:_REMEMBERED]]
        paths = history.paths() | ({asked[0]: _resolved(path)} if path and asked else {})
        if not wanted:
            self._require_one_start(main)
            return path
        files = {token: f"{own}.{self._owner}.{token}" for token, own in paths.items()}
        files = {token: file for token, file in files.items() if url_to_fs(file)[0].exists(file)}
        held = group.all_gather([token for token in wanted if all(self._devices.all_gather(token in files))])
        for token in wanted:
            if all(token in own for own in held):
                if goes_on and not history.tokens:
                    notify(
                        f"The fit that died in this folder goes on from {paths[token]}. A new run under DPSGD needs "
                        "another ledger_dir, and its ε adds to this one's."
                    )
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
            if "roster" in main.get("wgt", {}) and not self.accept_new_roster:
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
            save(self._history.path_of("start"))

    def save(self, checkpoint: dict[str, Any], own: dict[str, Any] | None, path: str, options: Any) -> None:
        token = self._group.broadcast(secrets.token_hex(4))
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise PeerError(f"What {self._group.name_of(0)} sent is not the token of a checkpoint.")
        if own is not None:
            # No group has 0 ranks, so a run without this roster takes the file for an ordinary checkpoint.
            checkpoint = {**checkpoint, "wgt": {"format": FORMAT, "token": token, "ranks": 0, "roster": self._roster}}
            earlier = self._history.paths() if self._history.tokens else {}
            self._remember(earlier | {token: _resolved(path)})
            self._write({**checkpoint, "wgt_rank": own}, f"{path}.{self._owner}.{token}", options, private=True)
        self._barrier()
        self._history.tokens += [token] * (own is not None)
        if self._devices.rank == 0 and path not in map(self._history.path_of, ("start", "latest")):
            self._write(checkpoint, path, options)
        self._barrier()
        self._remove_rank_files(path, keep=None if own is None else token)

    def _barrier(self) -> None:
        self._devices.barrier()
        self._group.barrier()

    def _remember(self, paths: dict[str, str]) -> None:
        if self._devices.rank == 0:
            self._history.keep(paths)


def _resolved(path: str) -> str:
    """`last.ckpt` may be a link, and the files of the sites lie beside its target."""
    return path if "://" in path else str(Path(path).resolve())
