"""One site's links to all others, shared by its main thread and the threads of its streams.

Every message belongs to a generation. When a peer comes back as a new process, the generation goes up at all sites,
and whoever still waits in an older one gets `SiteRestarted`. So no message from before a restart is read after it.
"""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_wgt.errors import PeerError, UsageError
from lightning_wgt.peers.group import SiteRestarted
from lightning_wgt.peers.roster import Roster
from lightning_wgt.peers.tls.link import Link, Parcel, RefusedError

COLLECTIVE, _NEW_GENERATION, _WAITING_FOR, _LEAVING, _FLUSH = -1, -2, -3, -4, -5
"""The tags that are not WGT's."""
_SECONDS_TO_FIRST_REPORT, _SECONDS_BETWEEN_REPORTS = 2, 60
_SECONDS_TO_DELIVER, _SECONDS_TO_REPORT_A_FAILURE = 300, 5
_log = logging.getLogger(__name__)


@dataclass
class _Peer:
    may_send: threading.Condition
    link: Link = field(default_factory=Link)
    launch: str = ""
    """The random name of the peer's process, once it has said hello."""
    stream: object | None = None
    inbox: defaultdict[tuple[int, int], deque[bytearray]] = field(default_factory=lambda: defaultdict(deque))
    problem: str = "it has not dialled in"
    waits_for: bytes = b""
    farewell: str | None = None
    """Empty if the peer has finished, and otherwise why it failed."""


class Mailboxes:
    """`timeout` is the longest wait for one message, in seconds. None waits for ever."""

    def __init__(self, roster: Roster, rank: int, timeout: float | None) -> None:
        self.generation = self.bytes_sent = 0
        self.has_joined = False
        self._names, self._rank, self.timeout = roster.names, rank, timeout
        self._changed = threading.Condition(lock := threading.RLock())
        linked = (peer for peer in range(len(roster.cards)) if roster.has_link(rank, peer))
        self._peers = {peer: _Peer(threading.Condition(lock)) for peer in linked}
        self._mistake: str | None = None
        self._is_leaving = False
        self._last_report = ("", 0.0)

    # For the main thread

    def send(self, peer: int, generation: int, tag: int, content: bytes | memoryview) -> None:
        with self._changed:
            self._require_generation(generation)
            self._peers[peer].link.send(generation, tag, content)
            self._peers[peer].may_send.notify_all()

    def receive(self, peer: int, generation: int, tag: int) -> bytearray:
        start, other = time.monotonic(), self._peers[peer]
        with self._changed:
            while self._require_generation(generation) and not other.inbox[generation, tag]:
                if self._mistake is not None:
                    raise UsageError(self._mistake)
                if other.farewell is not None:
                    finished = f"Site {self._names[peer]} has finished, so it does not run the same script."
                    raise PeerError(other.farewell or finished)
                waited = time.monotonic() - start
                if self.timeout is not None and waited > self.timeout:
                    raise PeerError(f"Site {self._names[self._rank]} gave up waiting for {self._awaited(peer)}.")
                if waited > (
                    _SECONDS_TO_FIRST_REPORT if self._missing() or other.waits_for else _SECONDS_BETWEEN_REPORTS
                ):
                    self._report(peer)
                self._changed.wait(0.5)
            if self._last_report[0] and not self._missing():
                self._last_report = ("", 0.0)
                _log.warning("Site %s goes on.", self._names[self._rank])
            return other.inbox[generation, tag].popleft()

    def leave(self, failure: str = "") -> None:
        """Tell the peers, and stay until they have all that they still need."""
        with self._changed:
            self._is_leaving = True
            self._tell_all(_LEAVING, failure.encode())
            deadline = time.monotonic() + (_SECONDS_TO_REPORT_A_FAILURE if failure else _SECONDS_TO_DELIVER)
            while time.monotonic() < deadline:
                pending = [
                    rank
                    for rank, other in self._peers.items()
                    if not other.link.is_delivered and (other.stream or not (failure or other.farewell is not None))
                ]
                if not pending:
                    return
                if not self._changed.wait(_SECONDS_TO_FIRST_REPORT):
                    self._report(pending[0])

    def flush(self) -> None:
        """Deliver what was sent. If all sites fail in one place, each then gets there and none is left waiting."""
        with self._changed:
            self._tell_all(_FLUSH)
            self._changed.wait_for(
                lambda: all(other.link.is_delivered or not other.stream for other in self._peers.values()),
                _SECONDS_TO_REPORT_A_FAILURE,
            )

    def _require_generation(self, generation: int) -> bool:
        if generation != self.generation:
            raise SiteRestarted
        return True

    def _missing(self) -> list[int]:
        return [rank for rank, other in self._peers.items() if other.stream is None and other.farewell is None]

    def _awaited(self, peer: int) -> str:
        if missing := self._missing():
            return " and ".join(f"{self._names[rank]} ({self._peers[rank].problem})" for rank in missing)
        theirs = [self._names[rank] for rank in self._peers[peer].waits_for if rank < len(self._names)]
        return f"{self._names[peer]}, which " + (f"waits for {' and '.join(theirs)}" if theirs else "is connected")

    def _report(self, peer: int) -> None:
        awaited, (before, then) = self._awaited(peer), self._last_report
        if awaited != before or time.monotonic() - then > _SECONDS_BETWEEN_REPORTS:
            self._last_report = (awaited, time.monotonic())
            _log.warning("Site %s is waiting for %s.", self._names[self._rank], awaited)
            if missing := self._missing():  # Two sites that only dial out have no link on which to miss each other.
                self._tell_all(_WAITING_FOR, bytes(missing))

    def _tell_all(self, tag: int, content: bytes = b"") -> None:
        for peer in self._peers:
            self.send(peer, self.generation, tag, content)

    # For the streams

    def attach(self, peer: int, launch: str) -> object:
        """Let a new stream carry the link to `peer`, and return the token that the other methods know it by."""
        with self._changed:
            other = self._peers[peer]
            if other.launch not in ("", launch):
                if self._is_leaving or other.farewell is not None:
                    other.farewell = other.farewell or ""
                    raise RefusedError("it is still ending an earlier run")
                if other.stream is not None:
                    raise RefusedError("another process with this identity is still connected")
                _log.warning("Site %s was started again, so all go back to where it can join.", self._names[peer])
                other.link = Link()
                other.inbox.clear()
                self._advance(self.generation + 1)
            other.launch, other.stream = launch, object()
            other.link.start_stream()
            other.may_send.notify_all()
            return other.stream

    def detach(self, peer: int, stream: object) -> None:
        with self._changed:
            if (other := self._peers[peer]).stream is stream:
                other.stream, other.problem = None, "the link dropped"
            other.may_send.notify_all()
            self._changed.notify_all()

    def note_problem(self, peer: int, problem: str, *, is_mistake: bool = False) -> None:
        """A mistake, such as another roster, ends a site that has not yet joined. It never ends a run."""
        with self._changed:
            self._peers[peer].problem = problem
            if is_mistake and not self.has_joined:
                self._mistake = f"Site {self._names[self._rank]} cannot work with {self._names[peer]}: {problem}."

    def packets(self, peer: int, stream: object) -> Iterator[bytes]:
        other = self._peers[peer]
        while True:
            with self._changed:
                other.may_send.wait_for(lambda: other.stream is not stream or other.link.has_packet)
                if other.stream is not stream:
                    return
                self.bytes_sent += len(packet := other.link.next_packet())
            yield packet

    def deliver(self, peer: int, stream: object, packet: bytes) -> None:
        with self._changed:
            if (other := self._peers[peer]).stream is stream:
                for message in other.link.read(packet):
                    self._sort(other, message)
                if other.link.has_packet:
                    other.may_send.notify_all()
                self._changed.notify_all()

    def _sort(self, other: _Peer, message: Parcel) -> None:
        if message.generation > self.generation:
            self._advance(message.generation)
        other.waits_for = bytes(message.content) if message.tag == _WAITING_FOR else b""
        if message.tag == _LEAVING:
            other.farewell = printable(message.content[:2000].decode(errors="replace"))
        if message.tag in (_LEAVING, _FLUSH):
            other.link.acknowledge_soon()
        elif message.tag >= COLLECTIVE and message.generation == self.generation:
            other.inbox[message.generation, message.tag].append(message.content)

    def _advance(self, generation: int) -> None:
        self.generation = generation
        for other in self._peers.values():
            other.inbox.clear()
        self._tell_all(_NEW_GENERATION)
        self._changed.notify_all()


def printable(text: str) -> str:
    """A peer's text goes to a terminal, so it must hold no control codes."""
    return "".join(character if character.isprintable() else " " for character in text[:500])
