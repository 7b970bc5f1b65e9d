"""The messages that an agent exchanges with its neighbours, one step after the other."""

from collections import deque
from collections.abc import Callable

import torch

from lightning_wgt.sites.group import Messages, Transport, Wait
from lightning_wgt.wgt.topology import Topology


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
        """Wait until this step's messages are in and out, and call `use`, which must not keep what came in."""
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
