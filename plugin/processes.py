"""Work on all cores, by processes that do not outlive their parent."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def in_parallel(function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Iterator[Result]]:
    """The results in the jobs' order. Jobs that have not begun when the body ends are dropped."""
    workers = min(cores(), len(jobs))
    if workers < 2:
        yield map(function, jobs)
        return
    # A spawned process would run the user's script again. So where forking is unsafe or forbidden, threads do the work.
    pool: Executor
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _become_a_worker)
    else:
        pool = ThreadPoolExecutor(workers)
    # Threads that silence warnings at the same time could leave them silenced for good.
    with warnings.catch_warnings():
        try:
            yield pool.map(function, jobs)
        finally:
            pool.shutdown(cancel_futures=True)


def _become_a_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Lightning's handler would keep the worker alive.
    torch.set_num_threads(1)
    end_with_parent()


def end_with_parent() -> None:
    """Make this process exit when its parent is killed, which would otherwise leave it running."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
