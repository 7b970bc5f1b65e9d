"""Running the arms, each on the ranks that it needs."""

import copyreg
import importlib
import logging
import multiprocessing
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from lightning_wgt import console
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.rehearsal import rehearse
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.training import train
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.splits import Splits
from lightning_wgt.errors import Notice, UsageError
from lightning_wgt.models import feature_cache
from lightning_wgt.peers.identity import create_identity
from lightning_wgt.peers.roster import CARD, Card, Roster
from lightning_wgt.peers.sites import Sites, together
from lightning_wgt.processes import end_with_parent
from lightning_wgt.shared_gpus import backend_for, gpu_of
from lightning_wgt.synthesis.private.job import Job
from lightning_wgt.synthesis.private.running import run_as_site
from lightning_wgt.synthesis.release.release import Release

Train = Callable[[Run, Splits], None]

# cloudpickle sends `torch.classes` along with any function that names both `torch` and an attribute `classes`, and
# cannot pickle that kind of module by itself.
for _name in ("torch.classes", "torch.ops"):
    copyreg.pickle(type(sys.modules[_name]), lambda module: (importlib.import_module, (module.__name__,)))


def _train(run: Run, splits: Splits) -> None:
    console.quiet_lightning()
    if run.local_rank == 0:
        console.say(f"Training and attacking {run.name}: {run.arm.title}")
    train(run, splits)


def _rehearse(run: Run, splits: Splits) -> None:
    console.quiet_lightning()
    rehearse(run, splits)


def rehearse_each_arm(runs: list[Run], splits: Splits) -> None:
    """Sites that pool their noise ask the same of the user's code as those that do not."""
    plain = [replace(run, arm=ARMS["dpsgd_wgt"]) if run.arm.pooled and run.arm.dpsgd else run for run in runs]
    console.say("Trying your code in each arm")
    launch(list({run.arm.name: run for run in plain}.values()), splits, _rehearse)


def launch(runs: list[Run], splits: Splits, work: Train = _train) -> None:
    """Starting processes is slow, so all arms on torch.distributed share one set of them."""
    pooled = [run for run in runs if run.arm.pooled and run.arm.dpsgd]
    distributed = [run for run in runs if not run.arm.one_process and run not in pooled]
    if distributed:
        with tempfile.TemporaryDirectory() as scratch:
            in_processes(distributed[0].ranks, partial(_as_rank, work, distributed, splits, Path(scratch, "store")))
    if pooled:  # The identities are kept, because a run goes on only under its own roster.
        sites = loopback_sites(pooled[0].folder.with_name("sites"), pooled[0].ranks)
        in_processes(len(sites), partial(_as_site, work, pooled, splits, sites))
    for run in runs:
        if run not in distributed + pooled:
            work(run, splits)


def release_of_sites(run: Run, job: Job, images: ImageSet) -> Release:
    """The identities stay beside the caches, because a stored share is sent again only under its own roster."""
    in_processes(run.ranks, partial(_evolve_as_site, run, job, images, loopback_sites(run.folder / "sites", run.ranks)))
    return Release.load(run.cache_folder / "release")


def in_processes(count: int, work: Callable[[int], None]) -> None:
    """No process outlives this call, because the output folder is locked only while the command lasts."""
    # A fork server imports torch once for the whole command, where each spawned process would take seconds to.
    if (method := "forkserver" if sys.platform == "linux" else "spawn") == "forkserver":
        multiprocessing.set_forkserver_preload([__name__, "torch._dynamo", "dp_accounting"])
    try:
        sent = cloudpickle.dumps(work)  # Unlike pickle, it can send a lambda, and a class from a script or a notebook.
    except Exception as error:  # Pickling fails with many unrelated types.
        raise UsageError(
            f"Your module, data or callbacks cannot be sent to the ranks' processes ({error}). Let them open files and "
            "make locks when they first need them, or run only --arms dpsgd, which needs no other process."
        ) from error
    with tempfile.TemporaryDirectory() as scratch:
        failure = Path(scratch, "error")
        inherited: tuple[Any, ...] = (
            dict(os.environ),
            feature_cache.remembered.handed_on(),
            max(1, torch.get_num_threads() // count),
        )
        inherited += (multiprocessing.get_start_method(allow_none=True),)
        with _main_module_hidden():
            ranks = start_processes(_process, (sent, failure, *inherited), count, join=False, start_method=method)
        try:
            while not ranks.join(grace_period=1):
                pass
        except ProcessException as exit:
            if failure.exists():
                raise UsageError(failure.read_text(encoding="utf-8")) from exit
            raise
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """A new process would run the user's script again, and with it the whole comparison."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _process(
    rank: int,
    work: bytes,
    error: Path,
    environment: dict[str, str],
    features: tuple[int, dict[Any, Any]],
    threads: int,
    start_method: str | None,
) -> None:
    multiprocessing.set_start_method(start_method, force=True)  # A loader's workers start as in the user's process.
    os.environ.update(environment)
    feature_cache.remembered.take_over(*features)
    end_with_parent()
    console.tidy()
    torch.set_num_threads(threads)
    try:
        cloudpickle.loads(work)(rank)
    except UsageError as mistake:
        error.write_text(str(mistake), encoding="utf-8")
        sys.exit(2)


def _as_rank(work: Train, runs: list[Run], splits: Splits, store: Path, rank: int) -> None:
    ranks, on_gpus = runs[0].ranks, runs[0].accelerator == "cuda"
    os.environ["LOCAL_RANK"] = str(rank)
    # A file for the rendezvous and loopback for the links keep gradients of private images off the network.
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
    if on_gpus:
        torch.cuda.set_device(gpu_of(rank))
    dist.init_process_group(backend_for(ranks) if on_gpus else "gloo", store.as_uri(), rank=rank, world_size=ranks)
    for run in runs:
        work(run, splits)
    dist.barrier()
    dist.destroy_process_group()


def _as_site(work: Train, runs: list[Run], splits: Splits, sites: list[Sites], rank: int) -> None:
    _keep_quiet(rank)
    for run in runs:
        work(replace(run, sites=sites[rank]), splits)


def _evolve_as_site(run: Run, job: Job, images: ImageSet, sites: list[Sites], rank: int) -> None:
    _keep_quiet(rank)
    own = replace(run, sites=sites[rank]).own_images(images)
    # The first site's ledger stands for the release in the total ε, as no sum is ever complete without it.
    folder = run.cache_folder.with_name(f"evolution-site{rank}") if rank else run.cache_folder
    job = replace(job, device=torch.device("cuda", gpu_of(rank))) if run.accelerator == "cuda" else job
    together(sites[rank], "making a release", lambda group: run_as_site(job, group, lambda: (own, folder)))


def _keep_quiet(rank: int) -> None:
    """The sites are processes of one command, so their reports on each other are of no use, and one's notices do."""
    logging.getLogger("lightning_wgt.sites").setLevel(logging.ERROR)
    if rank:
        warnings.simplefilter("ignore", Notice)


def loopback_sites(folder: Path, count: int) -> list[Sites]:
    """Keys that `folder` already holds are kept. The port is new, and only the first site listens."""
    names = [f"site {rank:0{len(str(count - 1))}}" for rank in range(count)]
    homes = [folder / str(rank) for rank in range(count)]
    cards = [
        Card.load(home) if (home / CARD).exists() else create_identity(home, name, None)
        for home, name in zip(homes, names, strict=True)
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cards[0] = replace(cards[0], address=f"127.0.0.1:{probe.getsockname()[1]}")
    (file := folder / "roster.json").unlink(missing_ok=True)
    Roster(cards).save(file)
    return [Sites(file, home) for home in homes]
