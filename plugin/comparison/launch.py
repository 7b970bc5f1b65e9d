"""Running the arms, each on the ranks that it needs."""

import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, spawn

from lightning_wgt.common import console
from lightning_wgt.common.processes import end_with_parent
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.training import Task, train
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import UsageError
from lightning_wgt.models import feature_cache


def run_tasks(tasks: list[Task], splits: Splits) -> None:
    """Starting processes is slow, so all distributed arms share one set of them."""
    distributed = [task for task in tasks if ARMS[task.arm].strategy != "auto"]
    if distributed:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                _on_ranks(distributed, splits, Path(scratch))
            except ProcessExitedException as error:
                if Path(scratch, "error").exists():
                    raise UsageError(Path(scratch, "error").read_text(encoding="utf-8")) from error
                raise
    for task in tasks:
        if task not in distributed:
            _train(task, splits)


def _on_ranks(tasks: list[Task], splits: Splits, scratch: Path) -> None:
    """No rank outlives this call, because the output folder is locked only while the command lasts."""
    ranks = spawn(_rank, (tasks, splits, scratch, feature_cache.remembered), tasks[0].ranks, join=False)
    try:
        while not ranks.join():
            pass
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()


def _train(task: Task, splits: Splits) -> None:
    console.quiet_lightning()
    if os.environ.get("LOCAL_RANK", "0") == "0":
        console.say(f"Training and attacking {task.name}: {ARMS[task.arm].title}")
    train(task, splits)


def _rank(rank: int, tasks: list[Task], splits: Splits, scratch: Path, features: dict[bytes, Any]) -> None:
    feature_cache.remembered.update(features)
    end_with_parent()
    ranks, on_gpus = tasks[0].ranks, tasks[0].accelerator == "cuda"
    os.environ["LOCAL_RANK"] = str(rank)
    # A file for the rendezvous and loopback for the links keep gradients of private images off the network.
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
    console.tidy()
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    if on_gpus:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if on_gpus else "gloo", (scratch / "store").as_uri(), rank=rank, world_size=ranks)
    try:
        for task in tasks:
            _train(task, splits)
    except UsageError as error:
        (scratch / "error").write_text(str(error), encoding="utf-8")
        sys.exit(2)
    dist.barrier()
    dist.destroy_process_group()
