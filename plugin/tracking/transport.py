"""Point-to-point messages: between processes, or between agents of one process."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from lightning_wgt.tracking.topology import Topology

Messages = Mapping[int, torch.Tensor]
"""One tensor for each peer."""
Wait = Callable[[], object]


class Transport(Protocol):
    rank: int
    receives_early: bool
    """Whether a receive may be posted steps before its send."""

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]: ...


class GlooTransport:
    """Gloo sends nothing until the receiver has announced itself, so a late receive costs a round trip."""

    receives_early = True

    def __init__(self, timeout: timedelta, group: Any = None) -> None:
        self.rank = dist.get_rank()
        self._timeout, self._group = timeout, group

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        works = [dist.irecv(tensor, peer, self._group, tag) for peer, tensor in receives.items()]
        works += [dist.isend(tensor, peer, self._group, tag) for peer, tensor in sends.items()]
        return [partial(work.wait, self._timeout) for work in works if work is not None]


class BatchedTransport:
    """NCCL's rules: no tags, concurrent sends and receives in one batch, and the same order on every rank.

    Waiting blocks the current CUDA stream and not the host.
    """

    receives_early = False

    def __init__(self) -> None:
        self.rank = dist.get_rank()

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        operations = [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sends.items()]
        operations += [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in receives.items()]
        return [work.wait for work in dist.batch_isend_irecv(operations)] if operations else []


class LocalTransport:
    """Mailboxes that the agents of one process share. All must send before any waits."""

    receives_early = False

    def __init__(self, rank: int, mailboxes: defaultdict[tuple[int, int, int], deque[torch.Tensor]]) -> None:
        self.rank = rank
        self._mailboxes = mailboxes

    @classmethod
    def connected(cls, agents: int) -> list["LocalTransport"]:
        mailboxes: defaultdict[tuple[int, int, int], deque[torch.Tensor]] = defaultdict(deque)
        return [cls(rank, mailboxes) for rank in range(agents)]

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        for peer, tensor in sends.items():
            self._mailboxes[tag, self.rank, peer].append(tensor.clone())

        def deliver() -> None:
            for peer, tensor in receives.items():
                tensor.copy_(self._mailboxes[tag, peer, self.rank].popleft())

        return [deliver]


class Channel:
    """One message to each out-neighbour and from each in-neighbour at every step.

    Where the transport allows it, the receives of the next `lead` steps are posted ahead.
    """

    def __init__(
        self,
        transport: Transport,
        topology: Topology,
        tag: int,
        blank: Callable[[], torch.Tensor],
        step: int,
        lead: int,
    ) -> None:
        self.bytes_sent = 0
        self._transport, self._topology, self._tag, self._blank = transport, topology, tag, blank
        self._lead = lead if transport.receives_early else 0
        self.step = step
        self._expected: deque[tuple[Messages, list[Wait]]] = deque()
        self._spare: list[torch.Tensor] = []
        self._sending: tuple[Messages, list[Wait]] | None = None
        self._expect_ahead()

    @property
    def in_flight(self) -> bool:
        return self._sending is not None

    def send(self, messages: Messages) -> None:
        self.bytes_sent += sum(message.nbytes for message in messages.values())
        inboxes = {} if self._lead else self._inboxes(self.step)
        self._sending = (messages, self._transport.post(self._tag, messages, inboxes))
        if not self._lead:
            self._expected.append((inboxes, []))

    def receive(self, use: Callable[[Messages], None]) -> None:
        """Wait until this step's messages are in and out, and lend those that came in to `use`."""
        assert self._sending is not None
        inboxes, waits = self._expected.popleft()
        for wait in (*waits, *self._sending[1]):
            wait()
        self._sending = None
        use(inboxes)
        self._spare.extend(inboxes.values())
        self.step += 1
        self._expect_ahead()

    def close(self) -> list[Wait]:
        """Gloo cannot cancel a receive, so answer the neighbours' early ones with empty messages."""
        waits = [wait for _, posted in self._expected for wait in posted]
        for step in range(self.step, self.step + self._lead):
            empty = dict.fromkeys(
                self._topology.receivers(self._transport.rank, step), torch.zeros(1, dtype=torch.uint8)
            )
            waits += self._transport.post(self._tag, empty, {})
        self._expected.clear()
        self._spare.clear()
        return waits

    def _inboxes(self, step: int) -> Messages:
        senders = self._topology.senders(self._transport.rank, step)
        return {peer: self._spare.pop() if self._spare else self._blank() for peer in senders}

    def _expect_ahead(self) -> None:
        while len(self._expected) < self._lead:
            inboxes = self._inboxes(self.step + len(self._expected))
            self._expected.append((inboxes, self._transport.post(self._tag, {}, inboxes)))
