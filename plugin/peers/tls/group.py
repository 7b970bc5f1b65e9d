"""The `Group` of a roster's sites, for one generation of their links.

Two sites that only dial out have no link. In a collective, the first site with an address relays between them.
"""

from functools import partial

import torch

from lightning_wgt.errors import PeerError
from lightning_wgt.peers.encoding import bytes_of, fill
from lightning_wgt.peers.group import Group, Messages, Wait
from lightning_wgt.peers.roster import Roster
from lightning_wgt.peers.tls.mailboxes import COLLECTIVE, Mailboxes


class LinkedGroup(Group):
    def __init__(self, roster: Roster, rank: int, mailboxes: Mailboxes) -> None:
        self.rank, self.size = rank, len(roster.cards)
        self._roster, self._mailboxes, self._generation = roster, mailboxes, mailboxes.generation
        self._listeners = roster.listeners
        self._others = [peer for peer in range(self.size) if peer != rank]

    def has_link(self, first: int, second: int) -> bool:
        return self._roster.has_link(first, second)

    def name_of(self, rank: int) -> str:
        return f"site {self._roster.cards[rank].name}"

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        for peer, tensor in sends.items():
            self._send(peer, bytes_of(tensor), tag)
        return [partial(self._receive_into, tensor, peer, tag) for peer, tensor in receives.items()]

    def broadcast_bytes(self, content: bytes, source: int = 0) -> bytes:
        if self.rank == source:
            self._send_to_linked(content)
            return content
        return self._from(source)

    def all_gather_bytes(self, content: bytes) -> list[bytes]:
        self._send_to_linked(content)
        # The relay sends its own content before any that it passes on, so that must be read first.
        order = sorted(self._others, key=lambda peer: not self.has_link(self.rank, peer))
        # This site's own part is never taken from a peer.
        gathered = {self.rank: content} | {peer: self._from(peer) for peer in order}
        return [gathered[rank] for rank in range(self.size)]

    def sum_in_place(self, tensor: torch.Tensor) -> None:
        """Each site with an address adds up one slice, so all sites get the same bits."""
        flat = tensor.detach().cpu().flatten().clone()
        slices = dict(zip(self._listeners, flat.tensor_split(len(self._listeners)), strict=True))
        own = slices.pop(self.rank, None)
        for listener, values in slices.items():
            self._send(listener, bytes_of(values))
        if own is not None:
            theirs = torch.empty_like(own)
            for peer in self._others:
                own += self._receive_into(theirs, peer)
            self._send_to_linked(bytes_of(own))
        for listener, values in slices.items():
            self._receive_into(values, listener)
        tensor.copy_(flat.view(tensor.shape))

    def broadcast_in_place(self, tensor: torch.Tensor) -> None:
        self._filled(tensor, self.broadcast_bytes(b"" if self.rank else bytes(bytes_of(tensor))), 0)

    def _from(self, source: int) -> bytes:
        """What `source` sent to all of its links."""
        relay = self._listeners[0]
        content = bytes(self._receive(source if self.has_link(self.rank, source) else relay))
        for peer in self._others if self.rank == relay else ():
            if peer != source and not self.has_link(source, peer):
                self._send(peer, content)
        return content

    def _send_to_linked(self, content: bytes | memoryview) -> None:
        for peer in self._others:
            if self.has_link(self.rank, peer):
                self._send(peer, content)

    def _send(self, peer: int, content: bytes | memoryview, tag: int = COLLECTIVE) -> None:
        self._mailboxes.send(peer, self._generation, tag, content)

    def _receive(self, peer: int, tag: int = COLLECTIVE) -> bytearray:
        return self._mailboxes.receive(peer, self._generation, tag)

    def _receive_into(self, tensor: torch.Tensor, peer: int, tag: int = COLLECTIVE) -> torch.Tensor:
        return self._filled(tensor, self._receive(peer, tag), peer)

    def _filled(self, tensor: torch.Tensor, content: bytes | bytearray, peer: int) -> torch.Tensor:
        if len(content) != tensor.nbytes:
            raise PeerError(
                f"{len(content):,} bytes came from {self.name_of(peer)} where {tensor.nbytes:,} were due, so the sites "
                "are not running the same steps."
            )
        return fill(tensor, content)
