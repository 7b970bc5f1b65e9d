"""Turning a collective that is stuck on a GPU into an error, before NCCL ends the process for it.

NCCL only queues its work. If a peer never answers, the device stops there, and the host hangs at its next read, where
no exception can reach it. At the timeout a thread of torch's aborts the process. Blocking waits would raise instead,
but the host could then never run ahead of the device. So a thread of ours gives up first and aborts only the group,
which sets the device free. What the device computed from then on is garbage, so every later use of the group raises.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_SECONDS_AFTER_A_FAILURE = 2.0


class StallGuard:
    def __init__(self, process_group: Any, device: torch.device, limit: float) -> None:
        self._process_group, self._device, self._limit = process_group, device, limit
        self._interval = min(0.5, limit / 20)
        self._queued: deque[tuple[float, Any]] = deque()
        """When each use of the group was queued, and an event that the device reaches right after it."""
        self._waiting_since: float | None = None
        self._has_aborted = self._is_ending = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="wgt-stalls", daemon=True)
        self._thread.start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For a block that queues collectives, or waits for their results."""
        self._require_alive()
        outer, self._waiting_since = self._waiting_since, time.monotonic()
        try:
            yield
            event = torch.get_device_module(self._device).Event()
            event.record()
            self._queued.append((time.monotonic(), event))
        finally:
            self._waiting_since = outer
            self._require_alive()  # It also replaces an error that came of reading garbage.

    def stop(self, *, has_failed: bool) -> None:
        """After a failure the peers may never answer what is queued, and Lightning still has to read the device."""
        if has_failed:
            self._limit = min(self._limit, _SECONDS_AFTER_A_FAILURE)
        self._is_ending = True
        self._wake.set()
        self._thread.join(self._limit + _SECONDS_AFTER_A_FAILURE)

    def _require_alive(self) -> None:
        if self._has_aborted:
            raise RuntimeError("An NCCL operation failed or timed out, and its process group was aborted.")

    def _watch(self) -> None:
        while True:
            self._wake.wait(self._interval)
            self._wake.clear()
            with suppress(RuntimeError):  # CUDA refuses a query while another thread captures a graph.
                while self._queued and self._queued[0][1].query():
                    self._queued.popleft()
            if self._is_ending and not self._queued:
                return
            since = self._queued[0][0] if self._queued else self._waiting_since
            if since is not None and (time.monotonic() - since > self._limit or self._has_error()):
                self._has_aborted = True
                self._process_group.abort()
                return

    def _has_error(self) -> bool:
        """NCCL notices by itself that a peer's process has ended. torch would then end this one too."""
        with suppress(RuntimeError, AttributeError):  # Other back ends cannot tell.
            return self._process_group._get_backend(self._device).get_error().name != "SUCCESS"
        return False
