"""Running the arms, each on the ranks that it needs."""

import logging
import multiprocessing
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from lightning_wgt.common import console
from lightning_wgt.common.processes import end_with_parent
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.loopback import loopback_sites
from lightning_wgt.comparison.training import Task, train
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import Notice, UsageError
from lightning_wgt.evolution.private.job import Job
from lightning_wgt.evolution.release.release import Release
from lightning_wgt.models import feature_cache
from lightning_wgt.sites.sites import Sites

Train = Callable[[Task, Splits], None]


def _train(task: Task, splits: Splits) -> None:
    console.quiet_lightning()
    if task.local_rank == 0:
        console.say(f"Training and attacking {task.name}: {ARMS[task.arm].title}")
    train(task, splits)


def run_tasks(tasks: list[Task], splits: Splits, run: Train = _train) -> None:
    """Starting processes is slow, so all arms on torch.distributed share one set of them."""
    pooled = [task for task in tasks if ARMS[task.arm].pooled and ARMS[task.arm].dpsgd]
    distributed = [task for task in tasks if ARMS[task.arm].strategy != "auto" and task not in pooled]
    if distributed:
        with tempfile.TemporaryDirectory() as scratch:
            in_processes(distributed[0].ranks, partial(_as_rank, run, distributed, splits, Path(scratch, "store")))
    if pooled:
        with tempfile.TemporaryDirectory() as scratch:
            in_processes(
                pooled[0].ranks, partial(_as_site, run, pooled, splits, loopback_sites(Path(scratch), pooled[0].ranks))
            )
    for task in tasks:
        if task not in distributed + pooled:
            run(task, splits)


def release_of_sites(task: Task, job: Job, images: ImageSet) -> Release:
    """The identities stay beside the caches, because a stored share is sent again only under its own roster."""
    in_processes(
        task.ranks, partial(_evolve_as_site, task, job, images, loopback_sites(task.folder / "sites", task.ranks))
    )
    return Release.load(task.cache_folder / "release")


def in_processes(count: int, work: Callable[[int], None]) -> None:
    """No process outlives this call, because the output folder is locked only while the command lasts."""
    # A fork server imports torch once for the whole command, where each spawned process would take seconds to.
    if (method := "forkserver" if sys.platform == "linux" else "spawn") == "forkserver":
        multiprocessing.set_forkserver_preload([__name__, "torch._dynamo", "dp_accounting"])
    with tempfile.TemporaryDirectory() as scratch:
        error = Path(scratch, "error")
        inherited = dict(os.environ), feature_cache.remembered, max(1, torch.get_num_threads() // count)
        ranks = start_processes(_process, (work, error, *inherited), count, join=False, start_method=method)
        try:
            while not ranks.join(grace_period=1):
                pass
        except ProcessExitedException as exit:
            if error.exists():
                raise UsageError(error.read_text(encoding="utf-8")) from exit
            raise
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()


def _process(
    rank: int,
    work: Callable[[int], None],
    error: Path,
    environment: dict[str, str],
    features: dict[bytes, Any],
    threads: int,
) -> None:
    os.environ.update(environment)
    feature_cache.remembered.update(features)
    end_with_parent()
    console.tidy()
    torch.set_num_threads(threads)
    try:
        work(rank)
    except UsageError as mistake:
        error.write_text(str(mistake), encoding="utf-8")
        sys.exit(2)


def _as_rank(run: Train, tasks: list[Task], splits: Splits, store: Path, rank: int) -> None:
    ranks, on_gpus = tasks[0].ranks, tasks[0].accelerator == "cuda"
    os.environ["LOCAL_RANK"] = str(rank)
    # A file for the rendezvous and loopback for the links keep gradients of private images off the network.
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
    if on_gpus:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if on_gpus else "gloo", store.as_uri(), rank=rank, world_size=ranks)
    for task in tasks:
        run(task, splits)
    dist.barrier()
    dist.destroy_process_group()


def _as_site(run: Train, tasks: list[Task], splits: Splits, sites: list[Sites], rank: int) -> None:
    _keep_quiet(rank)
    for task in tasks:
        run(replace(task, sites=sites[rank]), splits)


def _evolve_as_site(task: Task, job: Job, images: ImageSet, sites: list[Sites], rank: int) -> None:
    _keep_quiet(rank)
    own = replace(task, sites=sites[rank]).own_images(images)
    # The first site's ledger stands for the release in the total ε, as no sum is ever complete without it.
    folder = task.cache_folder.with_name(f"evolution-site{rank}") if rank else task.cache_folder
    job = replace(job, device=torch.device("cuda", rank)) if task.accelerator == "cuda" else job
    sites[rank]._together("making a release", lambda group: job.run_as_site(group, lambda: (own, folder)))


def _keep_quiet(rank: int) -> None:
    """The sites are processes of one command, so their reports on each other are of no use, and one's notices do."""
    logging.getLogger("lightning_wgt.sites").setLevel(logging.ERROR)
    if rank:
        warnings.simplefilter("ignore", Notice)
