"""A checkpoint of the average model, and beside it one file for each rank with that rank's own state.

`name.ckpt` is an ordinary Lightning checkpoint. `name.ckpt.rank2.<token>` belongs to the one whose `wgt` entry holds
that token. The ranks' files are all written before the main file changes, and the old ones go only afterwards, so a
kill at any moment leaves a whole set.
"""

import os
import re
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import torch
from fsspec.core import url_to_fs

from lightning_wgt.errors import UsageError, notify
from lightning_wgt.files import replacing
from lightning_wgt.peers.group import Group

FORMAT = 1


class Checkpoints:
    """`io` is the Trainer's `CheckpointIO`. Saving and loading are collective, and removing is not."""

    def __init__(self, io: Any, group: Group, *, plain_io: bool) -> None:
        self._io, self._group, self._rank, self._plain_io = io, group, group.rank, plain_io
        self._owner = f"rank{group.rank}"
        self._agreed_paths: dict[str, str] = {}

    def agree_on(self, path: str | None, weights_only: bool | None) -> str | None:
        """Rank 0's file name in this rank's folder. Names that hold an unsynced metric differ between ranks."""
        first = self._group.broadcast(path)
        if path is None and first is not None and "://" in first:
            raise UsageError(f"Rank 0 resumes from {first}, but this rank was given no checkpoint. Give all the same.")
        return first if path is None or first is None else _beside(path, first)

    def save(self, checkpoint: dict[str, Any], own: dict[str, Any] | None, path: str, options: Any) -> None:
        self._agreed_paths[path] = _beside(path, self._group.broadcast(path))
        path = self._agreed_paths[path]
        token = self._group.broadcast(secrets.token_hex(4))
        if own is not None:
            marker = {"format": FORMAT, "name": _name(path), "token": token, "ranks": self._group.size}
            checkpoint = {**checkpoint, "wgt": marker}
            self._write({**checkpoint, "wgt_rank": own}, _rank_file(path, self._rank, token), options, private=True)
        elif self._plain_io:
            self._write({}, _rank_file(path, self._rank, token), options)
        # The lowest rank on each disk writes the main file there. Ranks that see each other's files share a disk.
        has_rank_files = own is not None or self._plain_io
        files, _ = url_to_fs(path)
        self._group.barrier()
        lower = (files.exists(_rank_file(path, rank, token)) for rank in range(self._rank))
        if self._rank == 0 or (has_rank_files and not any(lower)):
            self._write(checkpoint, path, options)
        self._group.barrier()
        self._remove_rank_files(path, keep=None if own is None else token)

    def load(self, path: str, weights_only: bool | None, *, resuming: bool) -> dict[str, Any]:
        """A resume reads this rank's own file. Any other call reads the main file, and then uses rank 0's weights."""
        with self._group.failing_together():
            main = self._read(path, weights_only) if self._rank == 0 else {}
            if main.get("wgt", {}).get("format", FORMAT) > FORMAT:
                raise UsageError(
                    f"The checkpoint {path} has WGT format {main['wgt']['format']}. Upgrade lightning-wgt."
                )
        marker = self._group.broadcast(main.get("wgt"))
        with self._group.failing_together():
            if marker is not None and marker["ranks"] == self._group.size:
                own = _rank_file(_beside(_target(path), marker["name"]), self._rank, _name(marker["token"]))
                if resuming or (self._rank and not url_to_fs(path)[0].exists(path)):
                    return self._read(own, weights_only)
            elif resuming and self._rank == 0:
                notify(
                    f"{path} holds no WGT state for {self._group.size} ranks. All ranks start from its model, "
                    "and tracking starts anew, so the run will not repeat an uninterrupted one exactly."
                )
            return main or self._read(path, weights_only)

    def remove(self, path: str) -> None:
        path = self._agreed_paths.get(path, path)
        self._remove_rank_files(path, keep=None)
        try:
            self._io.remove_checkpoint(path)
        except FileNotFoundError:
            return  # Another rank on the same disk was faster.

    def _write(self, content: dict[str, Any], path: str, options: Any, *, private: bool = False) -> None:
        """A rank's own state holds its gradients, so that file is `private` to its owner."""
        if not self._plain_io or "://" in path or options is not None:
            self._io.save_checkpoint(content, path, storage_options=options)
            if private and Path(path).is_file():
                Path(path).chmod(0o600)
            return
        # Lightning stages the file in the temp folder, and a move from there to another disk is not atomic.
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as scratch:
            scratch.touch(0o600 if private else 0o666)
            torch.save(content, scratch)

    def _read(self, path: str, weights_only: bool | None) -> dict[str, Any]:
        try:
            return self._io.load_checkpoint(path, weights_only=weights_only)
        except FileNotFoundError as error:
            raise UsageError(
                f"The checkpoint file {path} is missing. A resume needs each rank's .rank file beside the checkpoint. "
                "To go on from the model alone, load it with load_from_checkpoint and start a new fit."
            ) from error

    def _remove_rank_files(self, path: str, keep: str | None) -> None:
        files, inner = url_to_fs(path)
        folder = inner.rpartition("/")[0]
        pattern = re.compile(rf"{re.escape(_name(path))}\.{re.escape(self._owner)}\.(?!{keep})[0-9a-f]{{8}}")
        for file in files.ls(folder, detail=False) if files.exists(folder) else ():
            if pattern.fullmatch(_name(file)):
                files.rm(file)


def _name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _beside(path: str, other: str) -> str:
    return path.removesuffix(_name(path)) + _name(other)


def _target(path: str) -> str:
    return path if "://" in path else str(Path(path).resolve())


def _rank_file(path: str, rank: int, token: str) -> str:
    return f"{path}.rank{rank}.{token}"


def save_for_the_next_job(trainer: Any, group: Group) -> None:
    """Collective. Lightning resumes from the `hpc_ckpt_<number>.ckpt` with the highest number.

    It would read a number from all digits of a rank file with that name too. So the checkpoint is saved under another
    name, by which its main file finds the rank files, and then the main file alone is renamed.
    """
    name = group.broadcast(PurePath(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)).name)
    saved, final = (f"{trainer.default_root_dir}/{file}" for file in (name.replace("hpc_ckpt_", "requeued-"), name))
    trainer.save_checkpoint(saved)
    with suppress(FileNotFoundError):  # Another rank on the same disk was faster.
        url_to_fs(saved)[0].mv(saved, final)
    for logger in trainer.loggers:
        logger.finalize("finished")
    group.barrier()


def requeue_job(trainer: Any) -> None:
    if trainer.is_global_zero:
        job = os.environ["SLURM_JOB_ID"]
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
            job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        with suppress(FileNotFoundError):
            if subprocess.call(["scontrol", "requeue", job]) == 0:
                return
        notify(f"`scontrol requeue {job}` failed. Submit the job again to go on.")
