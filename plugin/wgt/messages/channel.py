"""The messages that an agent exchanges with its neighbours, one step after the other."""

from collections import deque
from collections.abc import Callable

import torch

from lightning_wgt.peers.group import Messages, Transport, Wait
from lightning_wgt.wgt.topology import Everyone, Topology

Blank = Callable[[int, int], torch.Tensor]
"""Makes room for the message of a given step and sender."""


class Channel:
    """One message to each out-neighbour and from each in-neighbour at every step.

    Where the transport allows it, the receives of the next `lead` steps are posted ahead. With `spare`, inboxes are
    kept there between uses, for this channel or another.
    """

    def __init__(
        self,
        transport: Transport,
        topology: Topology | Everyone,
        tag: int,
        blank: Blank,
        step: int,
        lead: int,
        spare: list[torch.Tensor] | None = None,
    ) -> None:
        self.bytes_sent = 0
        self._transport, self._topology, self._tag, self._blank = transport, topology, tag, blank
        self._lead = lead if transport.receives_early else 0
        self.step = step
        self._expected: deque[tuple[Messages, list[Wait]]] = deque()
        self._spare = spare
        self._sending: tuple[Messages, list[Wait]] | None = None
        self._expect(self._lead)

    @property
    def in_flight(self) -> bool:
        return self._sending is not None

    def expect(self) -> None:
        """Post this step's receives now, if the transport allows that. `send` must follow."""
        self._expect(int(self._transport.receives_early))

    def send(self, messages: Messages, into: Messages | None = None) -> None:
        """Receives that were not posted ahead go `into` the given tensors, which saves a copy."""
        self.bytes_sent += sum(message.nbytes for message in messages.values())
        inboxes = {} if self._expected else into or self._inboxes(self.step)
        self._sending = (messages, self._transport.post(self._tag, messages, inboxes))
        if not self._expected:
            self._expected.append((inboxes, []))

    def receive(self, use: Callable[[Messages], None]) -> None:
        """Wait until this step's messages are in and out, and call `use`, which must not keep a spare inbox."""
        assert self._sending is not None
        inboxes, waits = self._expected.popleft()
        for wait in (*waits, *self._sending[1]):
            wait()
        self._sending = None
        use(inboxes)
        if self._spare is not None:
            self._spare.extend(inboxes.values())
        self.step += 1
        self._expect(self._lead)

    def skip(self) -> None:
        """Pass a step at which the topology has no edges."""
        if self._expected:
            self._expected.popleft()
        self.step += 1
        self._expect(self._lead)

    def close(self) -> list[Wait]:
        """Gloo cannot cancel a receive, so answer the neighbours' early ones with empty messages."""
        waits = [wait for _, posted in self._expected for wait in posted]
        for step in range(self.step, self.step + self._lead):
            empty = dict.fromkeys(
                self._topology.receivers(self._transport.rank, step), torch.zeros(1, dtype=torch.uint8)
            )
            waits += self._transport.post(self._tag, empty, {})
        self._expected.clear()
        return waits

    def _inboxes(self, step: int) -> Messages:
        senders = self._topology.senders(self._transport.rank, step)
        return {peer: self._spare.pop() if self._spare else self._blank(step, peer) for peer in senders}

    def _expect(self, steps: int) -> None:
        while len(self._expected) < steps:
            inboxes = self._inboxes(self.step + len(self._expected))
            self._expected.append((inboxes, self._transport.post(self._tag, {}, inboxes)))
