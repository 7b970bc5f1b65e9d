"""Finding out which rank is at fault when communication over torch.distributed fails.

A timeout alone cannot tell: when one rank freezes, all the others soon wait for each other too. So each rank posts
a heartbeat in the rendezvous store from a thread, and the first to find the cause writes it there, as the verdict.
"""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch.distributed as dist

from lightning_wgt.errors import PeerError
from lightning_wgt.peers.group import Group, told_to_peers

_MISSED_BEATS = 4
_LINK_FAULTS = ("gloo", "nccl", "timed out", "connection closed", "connection reset", "broken pipe")


@dataclass
class _Heartbeat:
    beat: bytes
    seen_at: float


def _is_link_fault(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _LINK_FAULTS)


class Watchdog:
    def __init__(self, group: Group, timeout: float) -> None:
        self.has_failed = False
        self.failure: PeerError | None = None
        self._rank = group.rank
        self._interval = min(0.5, timeout / 40)
        self._hosts = group.all_gather(socket.gethostname())
        prefix = group.broadcast(f"wgt/{time.time_ns()}")
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store().clone())
        self._heartbeats = [_Heartbeat(b"", time.monotonic()) for _ in self._hosts]
        self._polled_at = time.monotonic()
        self._waiting = 0
        self._verdict = self._to_share = ""
        self._stopped = threading.Event()
        self._store.set(str(self._rank), "0 busy")
        self._store.compare_set("verdict", "", "-")
        group.barrier()
        self._thread = threading.Thread(target=self._beat, name="wgt-heartbeat", daemon=True)
        self._thread.start()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark this rank as waiting for others, and turn a broken link into an error that names its cause."""
        if self.failure is not None:
            raise self.failure
        self._waiting += 1
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, PeerError) or not _is_link_fault(error):
                raise
            raise self._peer_error() from error
        finally:
            self._waiting -= 1

    def _peer_error(self) -> PeerError:
        if self.failure is None:
            # A rank that died a moment ago has not missed a beat yet.
            deadline = time.monotonic() + (_MISSED_BEATS + 2) * self._interval
            while not (self._verdict or self._silent()) and time.monotonic() < deadline:
                time.sleep(self._interval / 4)
            self._share(self._verdict or self._diagnosis())
            self.failure = PeerError(
                f"WGT stopped on rank {self._rank}: {self._verdict or self._to_share}. Resume from the last "
                "checkpoint. If that rank is only slow, raise WGTStrategy(timeout=...)."
            )
        return self.failure

    def report(self, error: BaseException) -> None:
        """This rank ends with `error`. Name the peer at fault in it, or tell the peers that this rank is the cause."""
        self.has_failed = True
        if isinstance(error, PeerError):
            return
        if _is_link_fault(error):
            error.add_note(str(self._peer_error()))
        elif self.failure is None:
            self._share(f"{self._name(self._rank)} failed with {told_to_peers(error)}")

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_MISSED_BEATS * self._interval)

    def _share(self, verdict: str) -> None:
        self._to_share = verdict
        # The store may live in this process, so stay until the others have had time to read.
        if self._store_answers():
            time.sleep(3 * self._interval)

    def _name(self, rank: int) -> str:
        return f"rank {rank} (on {self._hosts[rank]})"

    def _store_answers(self) -> bool:
        return time.monotonic() - self._polled_at < _MISSED_BEATS * self._interval

    def _silent(self) -> list[int]:
        limit = self._polled_at - _MISSED_BEATS * self._interval
        return [rank for rank, last in enumerate(self._heartbeats) if last.seen_at < limit]

    def _diagnosis(self) -> str:
        if silent := self._silent():
            return f"{' and '.join(map(self._name, silent))} died, froze or lost its link"
        if not self._store_answers():
            return f"{self._name(0)}, which hosts the rendezvous, died, froze or cannot be reached"
        busy = [
            rank for rank, last in enumerate(self._heartbeats) if rank != self._rank and last.beat.endswith(b"busy")
        ]
        if busy:
            return f"{' and '.join(map(self._name, busy))} is alive but stopped taking part"
        return "all ranks are waiting, so a link is down or they are not running the same steps"

    def _beat(self) -> None:
        keys = ["verdict", *map(str, range(len(self._hosts)))]
        count = 0
        # If the store is lost the thread ends, and `_store_answers` soon turns false.
        with suppress(RuntimeError):
            while not self._stopped.wait(self._interval):
                count += 1
                self._store.set(str(self._rank), f"{count} {'waiting' if self._waiting or self.failure else 'busy'}")
                if self._to_share:
                    self._store.compare_set("verdict", "-", self._to_share)
                verdict, *beats = self._store.multi_get(keys)
                now = time.monotonic()
                self._heartbeats = [
                    last if beat == last.beat else _Heartbeat(beat, now)
                    for last, beat in zip(self._heartbeats, beats, strict=True)
                ]
                self._polled_at = now
                if verdict != b"-":
                    self._verdict = verdict.decode(errors="replace")[:500]
