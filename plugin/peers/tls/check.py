"""`site check`: trying each of a site's links, in a way that disturbs no run."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from lightning_wgt.errors import UsageError
from lightning_wgt.peers.identity import Identity
from lightning_wgt.peers.tls.endpoint import Packets, dialled, listening
from lightning_wgt.peers.tls.link import RefusedError
from lightning_wgt.peers.tls.streams import Hello, MismatchError

_SECONDS_FOR_A_TRY = 5


class Finding(NamedTuple):
    site: str
    works: bool
    detail: str


def check_links(identity: Identity, listen: str | None, seconds: float) -> list[Finding]:
    """It listens meanwhile, so that sites that check at the same time find each other."""
    roster, own = identity.roster, identity.card
    deadline, greeting = time.monotonic() + seconds, Hello.of(identity, "").as_packet()
    heard: dict[int, Hello] = {}

    def answer(peer: int, packets: Packets, _: ExitStack) -> Packets:
        heard[peer] = Hello.parse(next(packets, b""))
        yield greeting

    def dial(peer: int) -> Hello:
        with ExitStack() as ending:
            timer = threading.Timer(_SECONDS_FOR_A_TRY, ending.close)
            timer.start()
            ending.callback(timer.cancel)
            with dialled(identity, peer, iter([greeting]), ending) as answers:
                return Hello.parse(next(answers, b""))

    def check(peer: int) -> Finding:
        card = roster.cards[peer]
        if not roster.has_link(identity.rank, peer):
            return Finding(card.name, True, f"neither has an address, so {roster.names[roster.listeners[0]]} relays")
        while True:
            try:
                if not card.address and peer not in heard:
                    raise RefusedError("it has no address, and has not dialled in")
                hello = dial(peer) if card.address else heard[peer]
                # A peer that is checking too needs this site to stay until it has dialled.
                while is_listening and not hello.launch and peer not in heard and time.monotonic() < deadline:
                    time.sleep(0.1)
                hello.require_from(peer, identity)
                return Finding(card.name, True, f"reached at {card.address}" if card.address else "it dialled in")
            except RefusedError as error:
                if isinstance(error, MismatchError) or time.monotonic() > deadline:
                    return Finding(card.name, False, str(error))
            time.sleep(0.3)

    findings, is_listening = [], False
    with ExitStack() as stack:
        if own.address:
            try:
                stack.enter_context(listening(identity, listen or own.address, answer))
                is_listening = True
            except UsageError as error:
                findings.append(Finding(own.name, False, str(error).replace("listen=", "--listen").rstrip(".")))
        peers = [peer for peer in range(len(roster.cards)) if peer != identity.rank]
        return [*findings, *stack.enter_context(ThreadPoolExecutor(len(peers))).map(check, peers)]
