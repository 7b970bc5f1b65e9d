"""The `Group` of the processes that torch.distributed has joined, over gloo on CPUs or NCCL on GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_wgt.peers.group import Group, Messages, SingleProcess, Transport, Wait
from lightning_wgt.peers.stalls import StallGuard
from lightning_wgt.peers.watchdog import Watchdog

_MARGIN_FOR_NCCL = timedelta(minutes=1)


def joined_processes(*, on_cpu: bool = False) -> Group:
    """A group over torch's default process group, or of this process alone if none has been started."""
    is_joined = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return DistributedGroup(on_cpu=on_cpu) if is_joined else SingleProcess()


class DistributedGroup(Group):
    """`process_group` carries the posted messages, and is by default the one that all collectives use.

    `on_cpu` says that the work is on the CPU, although the group may have a back end for GPUs too.
    """

    def __init__(self, process_group: Any = None, *, on_cpu: bool = False) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Gloo sends nothing until the receiver has announced itself, so a late receive costs a round trip.
        self.receives_early = process_group is not None or not _follows_nccl_rules()
        self._process_group = process_group
        kind = _type_of_gpu()
        self._gpu = _current(kind) if kind and process_group is None and not on_cpu else None
        self._device = _current(kind) if kind and "cpu" not in _backends() else torch.device("cpu")
        self._stalls: StallGuard | None = None
        self._on_host: DistributedGroup | None = None
        self._watchdog: Watchdog | None = None
        self._wait_limit: timedelta | None = None

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        with self.waiting():
            if self.receives_early:  # Gloo sends only from the host's memory to the host's.
                waits = [self._receive_by_gloo(tensor, peer, tag) for peer, tensor in receives.items()]
                works = [dist.isend(tensor.cpu(), peer, self._process_group, tag) for peer, tensor in sends.items()]
                return waits + [partial(self._wait, work, self._wait_limit) for work in works]
            # NCCL has no tags, and needs concurrent sends and receives in one batch. Waiting then blocks the current
            # CUDA stream, and not the host.
            operations = [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sends.items()]
            operations += [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in receives.items()]
            return [partial(self._wait, work) for work in dist.batch_isend_irecv(operations)] if operations else []

    def _receive_by_gloo(self, tensor: torch.Tensor, peer: int, tag: int) -> Wait:
        inbox = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
        work = dist.irecv(inbox, peer, self._process_group, tag)

        def wait() -> None:
            self._wait(work, self._wait_limit)
            if inbox is not tensor:
                tensor.copy_(inbox)

        return wait

    def broadcast_bytes(self, content: bytes, source: int = 0) -> bytes:
        with self.waiting():
            length = torch.tensor([len(content)], device=self._device)
            dist.broadcast(length, source)
            buffer = self._padded(content if self.rank == source else b"", int(length))
            dist.broadcast(buffer, source)
            return buffer.cpu().numpy().tobytes()

    def all_gather_bytes(self, content: bytes) -> list[bytes]:
        with self.waiting():  # Under NCCL the host waits for the peers only when it reads a result.
            lengths = torch.zeros(self.size, dtype=torch.int64, device=self._device)
            lengths[self.rank] = len(content)
            dist.all_reduce(lengths)
            mine = self._padded(content, int(lengths.max()))
            buffers = [torch.empty_like(mine) for _ in range(self.size)]
            dist.all_gather(buffers, mine)
            return [buffer[:n].cpu().numpy().tobytes() for buffer, n in zip(buffers, lengths.tolist(), strict=True)]

    def sum_in_place(self, tensor: torch.Tensor) -> None:
        with self.waiting():
            dist.all_reduce(tensor)

    def broadcast_in_place(self, tensor: torch.Tensor) -> None:
        with self.waiting():
            dist.broadcast(tensor, 0)

    def host_transport(self) -> Transport:
        if self.receives_early:
            return self
        if self._on_host is None:
            with self.waiting():
                self._on_host = DistributedGroup(dist.new_group(backend="gloo", timeout=self._wait_limit))
        self._on_host._watchdog, self._on_host._wait_limit = self._watchdog, self._wait_limit
        return self._on_host

    @contextmanager
    def watched(self, timeout: timedelta) -> Iterator[None]:
        watchdog = self._watchdog = Watchdog(self, timeout.total_seconds())
        # A part of the timeout is kept back for finding the rank at fault and ending the process.
        self._wait_limit = timeout - min(timeout * 0.4, timedelta(seconds=10))
        if self._gpu is None:
            _set_timeout(self._wait_limit)
        else:  # NCCL's own timeout ends the process, so it must come well after the guard's.
            _set_timeout(timeout + _MARGIN_FOR_NCCL)
            self._stalls = StallGuard(dist.group.WORLD, self._gpu, self._wait_limit.total_seconds())
        try:
            yield
            if self._gpu is not None and not watchdog.has_failed:
                with self.waiting():  # The last steps may still be queued on the device.
                    torch.get_device_module(self._gpu).synchronize()
        finally:
            if self._stalls is not None:
                self._stalls.stop(has_failed=watchdog.has_failed)
            watchdog.stop()
            self._watchdog = self._wait_limit = self._stalls = None
        if not watchdog.has_failed:
            self.barrier()  # Rank 0 may hold the store, which the other ranks' heartbeats needed until now.
            _set_timeout(timeout)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with (
            self._watchdog.waiting() if self._watchdog else nullcontext(),
            self._stalls.watching() if self._stalls else nullcontext(),
        ):
            yield

    def report_failure(self, error: BaseException) -> None:
        if self._watchdog is not None:
            self._watchdog.report(error)

    def _wait(self, work: Any, limit: timedelta | None = None) -> None:
        with self.waiting():
            work.wait(*([limit] if limit else []))

    def _padded(self, content: bytes, length: int) -> torch.Tensor:
        return torch.from_numpy(np.frombuffer(content.ljust(length, b"\0"), dtype=np.uint8).copy()).to(self._device)


def _backends() -> dict[str, str]:
    """By type of device. `dist.get_backend` says "undefined" of a group that was started without naming one."""
    return {kind: name for kind, _, name in (pair.partition(":") for pair in dist.get_backend_config().split(","))}


def _type_of_gpu() -> str | None:
    """The type of device for which the group has a back end of its own, as NCCL is for CUDA."""
    return next((kind for kind, name in _backends().items() if kind != "cpu" and name not in ("gloo", "mpi")), None)


def _current(kind: str) -> torch.device:
    return torch.device(kind, torch.get_device_module(kind).current_device())


def _follows_nccl_rules() -> bool:
    return _type_of_gpu() is not None


def _set_timeout(timeout: timedelta) -> None:
    """Older versions of torch have only the private function, and newer ones deprecate it."""
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout)
