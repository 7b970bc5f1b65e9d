"""Keeping a stream open for each of a site's links: it dials again after every fault, and answers those who dial."""

import json
import queue
import secrets
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass

from lightning_wgt.peers.identity import Identity
from lightning_wgt.peers.tls.endpoint import Packets, dialled, listening
from lightning_wgt.peers.tls.link import RefusedError
from lightning_wgt.peers.tls.mailboxes import Mailboxes, printable

_SECONDS_BETWEEN_TRIES = 0.5
PROTOCOL = 2
_LARGEST = 4096


class Streams:
    def __init__(self, identity: Identity, mailboxes: Mailboxes) -> None:
        self._identity, self._mailboxes, self._launch = identity, mailboxes, secrets.token_hex(16)
        self._stopped = threading.Event()

    @contextmanager
    def running(self, listen: str | None) -> Iterator[None]:
        identity = self._identity
        with ExitStack() as stack:
            if identity.card.address is not None:
                stack.enter_context(listening(identity, listen or identity.card.address, self._answer))
            for peer in range(len(identity.roster.cards)):
                if identity.roster.dials(identity.rank, peer):
                    ending = ExitStack()
                    thread = threading.Thread(target=self._keep_dialling, args=(peer, ending), daemon=True)
                    thread.start()
                    stack.callback(self._end, thread, ending)
            stack.callback(self._stopped.set)
            yield

    @staticmethod
    def _end(thread: threading.Thread, ending: ExitStack) -> None:
        while thread.is_alive():  # The thread may have been about to dial once more.
            ending.close()
            thread.join(0.05)

    def _keep_dialling(self, peer: int, ending: ExitStack) -> None:
        while not self._stopped.is_set():
            try:
                with ending:
                    self._dial(peer, ending)
            except RefusedError as error:
                self._note(peer, error)
            self._stopped.wait(_SECONDS_BETWEEN_TRIES)

    def _dial(self, peer: int, ending: ExitStack) -> None:
        after_hello: queue.SimpleQueue[Packets] = queue.SimpleQueue()
        ending.callback(after_hello.put, iter(()))

        def packets() -> Packets:
            yield Hello.of(self._identity, self._launch).as_packet()
            yield from after_hello.get()

        stream = None
        try:
            with dialled(self._identity, peer, packets(), ending) as answers:
                hello = Hello.parse(next(answers, b""))
                if not hello.launch:
                    raise RefusedError("it is only checking its links")
                hello.require_from(peer, self._identity)
                if hello.refusal:
                    raise RefusedError(f"it turns this site away: {hello.refusal}")
                stream = self._mailboxes.attach(peer, hello.launch)
                after_hello.put(self._mailboxes.packets(peer, stream))
                for packet in answers:
                    self._mailboxes.deliver(peer, stream, packet)
        except RefusedError:
            if stream is None:  # Why a working stream broke matters less than what the next try finds.
                raise
        finally:
            self._mailboxes.detach(peer, stream or object())

    def _answer(self, peer: int, packets: Packets, ending: ExitStack) -> Packets:
        hello, identity = Hello.parse(next(packets, b"")), self._identity
        if not hello.launch:
            yield Hello.of(identity, self._launch).as_packet()
            return
        try:
            hello.require_from(peer, identity)
            if not identity.roster.dials(peer, identity.rank):
                raise RefusedError("the roster has the other site open this link")
            stream = self._mailboxes.attach(peer, hello.launch)
        except RefusedError as error:
            self._note(peer, error)
            yield Hello.of(identity, self._launch, str(error)).as_packet()
            return
        ending.callback(self._mailboxes.detach, peer, stream)
        threading.Thread(target=self._read, args=(peer, stream, packets), daemon=True).start()
        yield Hello.of(identity, self._launch).as_packet()
        yield from self._mailboxes.packets(peer, stream)

    def _read(self, peer: int, stream: object, packets: Packets) -> None:
        with suppress(RefusedError):
            for packet in packets:
                self._mailboxes.deliver(peer, stream, packet)
        self._mailboxes.detach(peer, stream)

    def _note(self, peer: int, error: RefusedError) -> None:
        self._mailboxes.note_problem(peer, str(error), is_mistake=isinstance(error, MismatchError))


class MismatchError(RefusedError):
    """The peer is who it says, but has another roster or version. Waiting will not cure that."""


@dataclass(frozen=True)
class Hello:
    name: str
    roster: str
    launch: str
    """The random name of the sender's process. It is empty for `site check`, which must not pass for a restart."""
    refusal: str = ""
    protocol: int = PROTOCOL

    @classmethod
    def of(cls, identity: Identity, launch: str, refusal: str = "") -> "Hello":
        return cls(identity.card.name, identity.roster.digest, launch, refusal)

    @classmethod
    def parse(cls, packet: bytes) -> "Hello":
        try:
            match json.loads(packet[:_LARGEST]):
                case {
                    "name": str(name),
                    "roster": str(roster),
                    "launch": str(launch),
                    "refusal": str(refusal),
                    "protocol": int(protocol),
                }:
                    return cls(name, printable(roster), launch, printable(refusal), protocol)
        except (ValueError, RecursionError):
            pass
        raise RefusedError("it did not begin with a greeting" if packet else "it hung up")

    def as_packet(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def require_from(self, peer: int, identity: Identity) -> None:
        """`peer` is the rank whose certificate the sender has shown."""
        roster = identity.roster
        if self.name != roster.names[peer]:
            raise RefusedError(f"it has the certificate of {roster.names[peer]}, but claims another name")
        if self.protocol != PROTOCOL:
            raise MismatchError("the versions of lightning-wgt differ. Install the same at all sites")
        if self.roster != roster.digest:
            raise MismatchError(
                f"the rosters differ. This site's has the digest {roster.digest[:16]}, and the other's "
                f"{self.roster[:16]}. Give all sites the same file"
            )
