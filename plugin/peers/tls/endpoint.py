"""All that knows gRPC. Both ends of a stream show a certificate, and each accepts only those in its roster."""

import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cryptography import x509

from lightning_wgt.errors import UsageError
from lightning_wgt.peers.identity import HOST_NAME, Identity
from lightning_wgt.peers.roster import host_and_port
from lightning_wgt.peers.tls.link import LARGEST_PACKET, RefusedError

# gRPC reads these when it is imported. A loader's forked workers never use the links, so it need not prepare them.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
try:
    import grpc
except ImportError as error:
    raise UsageError("Links between sites need gRPC. Install it with: pip install grpcio") from error

_SERVICE, _METHOD = "lightning_wgt.Sites", "Link"
_OPTIONS = {
    "grpc.max_receive_message_length": LARGEST_PACKET,
    # A cut link sends no error, so pings must find it.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.max_ping_strikes": 0,
    # The default window would stall each message for a round trip.
    "grpc.http2.lookahead_bytes": 8 * LARGEST_PACKET,
    "grpc.so_reuseport": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_retries": 0,
}
_CAUSES = {
    ("dns", "resolv", "lookup"): "the name in {} is not known",
    ("connection refused",): "nothing listens at {}",
    ("certificate_verify_failed", "verification check"): "{} shows a certificate that is not the roster's",
    ("wrong_version_number",): "what listens at {} does not speak TLS",
    ("timed out", "timeout", "deadline", "unreachable", "no route"): "{} does not answer; check the firewalls",
    ("larger than max",): "{} was sent, or sent, an oversized message",
}
_HUNG_UP = "{} hung up; if that lasts, the rosters differ and its own lacks this site's certificate"

Packets = Iterator[bytes]
Handler = Callable[[int, Packets, ExitStack], Packets]
"""Answers the packets of the site with this rank. The stack is closed when the stream ends, however it does."""


@contextmanager
def listening(identity: Identity, address: str, handler: Handler) -> Iterator[None]:
    """Accept streams from the roster's sites, at `address` and nowhere else."""
    cards = identity.roster.cards
    ranks = {card.parsed: rank for rank, card in enumerate(cards) if rank != identity.rank}

    def serve(packets: Packets, context: Any) -> Packets:
        # TLS would also accept a certificate that a roster's key has signed, so the very one is looked up here.
        peer = ranks.get(x509.load_pem_x509_certificate(context.auth_context()["x509_pem_cert"][0]))
        with ExitStack() as ending, suppress(RefusedError):
            if peer is not None and context.add_callback(ending.close):
                yield from handler(peer, _until_broken(packets), ending)

    methods = {_METHOD: grpc.stream_stream_rpc_method_handler(serve)}
    with ThreadPoolExecutor(4 * len(cards), "wgt-link") as threads:
        server = grpc.server(
            threads, [grpc.method_handlers_generic_handler(_SERVICE, methods)], options=[*_OPTIONS.items()]
        )
        credentials = grpc.ssl_server_credentials(
            [(identity.key_as_pem, identity.card.certificate.encode())],
            "\n".join(card.certificate for card in cards).encode(),
            require_client_auth=True,
        )
        _bind(server, address, credentials)
        server.start()
        try:
            yield
        finally:
            server.stop(0.2).wait()


def _bind(server: Any, address: str, credentials: Any) -> None:
    ports = []
    with suppress(OSError):
        for *_, (host, port, *_) in socket.getaddrinfo(*host_and_port(address), type=socket.SOCK_STREAM):
            with suppress(RuntimeError):
                ports.append(
                    server.add_secure_port(
                        f"[{host!s}]:{port!s}" if ":" in str(host) else f"{host!s}:{port!s}", credentials
                    )
                )
    if not ports:
        raise UsageError(
            f"Cannot listen at {address}. Either another process has that port, such as an earlier run, or the address "
            "is not this machine's. Behind a router that forwards the port, give this machine's own as listen=."
        )


@contextmanager
def dialled(identity: Identity, peer: int, packets: Packets, ending: ExitStack) -> Iterator[Packets]:
    """The answers of `peer` to `packets`. Any fault is a `RefusedError`, and closing `ending` ends the stream."""
    card = identity.roster.cards[peer]
    credentials = grpc.ssl_channel_credentials(
        card.certificate.encode(), identity.key_as_pem, identity.card.certificate.encode()
    )
    # A machine's general proxy is for the web, so only the variable that is meant for gRPC turns a proxy on.
    own = {"grpc.ssl_target_name_override": HOST_NAME, "grpc.enable_http_proxy": int("grpc_proxy" in os.environ)}
    with grpc.secure_channel(f"dns:///{card.address}", credentials, [*(_OPTIONS | own).items()]) as channel:
        answers = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(packets)
        ending.callback(answers.cancel)
        try:
            yield answers
        except grpc.RpcError as error:
            details = str(error.details()).lower()
            causes = (cause for signs, cause in _CAUSES.items() if any(sign in details for sign in signs))
            raise RefusedError(next(causes, _HUNG_UP).format(card.address)) from error


def _until_broken(packets: Packets) -> Packets:
    with suppress(grpc.RpcError):
        yield from packets
