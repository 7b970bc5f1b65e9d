"""The sites as a `Group`, for every device of one site. To its peers a site is one rank, however many it has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.errors import PeerError, UsageError
from lightning_wgt.peers.encoding import bytes_of, fill
from lightning_wgt.peers.group import Group, Messages, SingleProcess, SiteRestarted, Wait
from lightning_wgt.peers.identity import Identity
from lightning_wgt.peers.masks import Masks
from lightning_wgt.peers.roster import Roster
from lightning_wgt.privacy.pooled_noise import NoisePool, PoolTerms

_PASSED_ON: dict[str, type[BaseException]] = {kind.__name__: kind for kind in (SiteRestarted, PeerError, UsageError)}


def terms_of(roster: Roster, settings: dict[str, Any]) -> PoolTerms:
    return PoolTerms(roster.names, roster.colluding, roster.members_digest, settings)


def led_by_first(devices: Group, act: Callable[[], Any]) -> Any:
    """Collective over `devices`. Only the first acts, and the others get None, or its error."""
    if devices.rank:
        if (failure := devices.broadcast(None)) is not None:
            raise _PASSED_ON[failure[0]](failure[1])
        return None
    try:
        result = act()
    except tuple(_PASSED_ON.values()) as error:
        devices.broadcast((next(name for name, kind in _PASSED_ON.items() if isinstance(error, kind)), str(error)))
        raise
    devices.broadcast(None)
    return result


class SiteGroup(Group):
    """The first of `devices` has the `links`, and speaks for the site. The others get whatever it receives."""

    def __init__(self, identity: Identity, links: Group | None, devices: Group) -> None:
        self.roster, self._devices = identity.roster, devices
        self.rank, self.size = identity.rank, len(identity.roster.cards)
        self._identity = identity
        self._links: Any = links
        self._masks: Masks | None = None

    @property
    def devices(self) -> Group:
        return self._devices

    @property
    def fingerprints(self) -> list[str]:
        return self.roster.fingerprints

    def of_first_device(self) -> "SiteGroup":
        """For work in which the site's other devices take no part."""
        return SiteGroup(self._identity, self._links, SingleProcess())

    def has_link(self, first: int, second: int) -> bool:
        return self.roster.has_link(first, second)

    def name_of(self, rank: int) -> str:
        return f"site {self.roster.cards[rank].name}"

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        waits = led_by_first(self.devices, lambda: self._links.post(tag, sends, receives))
        return [partial(self._filling, list(receives.values()), lambda: [wait() for wait in waits])]

    def broadcast_bytes(self, content: bytes, source: int = 0) -> bytes:
        received = led_by_first(self.devices, lambda: self._links.broadcast_bytes(content, source))
        return self.devices.broadcast_bytes(received or b"")

    def all_gather_bytes(self, content: bytes) -> list[bytes]:
        return self.devices.broadcast(led_by_first(self.devices, lambda: self._links.all_gather_bytes(content)))

    def sum_in_place(self, tensor: torch.Tensor) -> None:
        self._filling([tensor], lambda: self._links.sum_in_place(tensor))

    def broadcast_in_place(self, tensor: torch.Tensor) -> None:
        self._filling([tensor], lambda: self._links.broadcast_in_place(tensor))

    @contextmanager
    def failing_together(self, *, private: bool = False) -> Iterator[None]:
        with super().failing_together(private=private), self.devices.failing_together():
            yield

    def pool(self, settings: dict[str, Any]) -> NoisePool:
        self.require_same("settings for pooled noise", settings)
        return NoisePool(terms_of(self.roster, settings), self)

    def masked_total(self, share: NDArray[np.int64], context: str, bits: int, all_devices: bool) -> NDArray[np.int64]:
        """Collective. With `all_devices` a site's share is the sum of its devices', and otherwise the first's."""
        total = share.copy()
        if all_devices:
            for theirs in self.devices.all_gather_bytes(share.tobytes())[1:]:
                total += np.frombuffer(theirs, np.int64).reshape(share.shape)

        def add_up() -> None:
            self._masks = self._masks or Masks(self._identity, self._links)
            total[...] = self._masks.total(total, context, bits)

        self._filling([torch.from_numpy(total)], add_up)
        return total

    def _filling(self, tensors: list[torch.Tensor], receive: Callable[[], object]) -> None:
        led_by_first(self.devices, receive)
        for tensor in tensors if self.devices.size > 1 else ():
            fill(tensor, self.devices.broadcast_bytes(b"" if self.devices.rank else bytes(bytes_of(tensor))))
