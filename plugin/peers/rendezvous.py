"""The store through which torch.distributed's ranks find each other.

torchrun keeps its store over a restart. A rank can then read a peer's address from the attempt before, and fail to
connect. So each attempt agrees on a prefix of its own, by a handshake that no stale key can complete.
"""

import ipaddress
import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from lightning_wgt.errors import PeerError


def store_at(address: tuple[str, int], rank: int, ranks: int, timeout: timedelta) -> dist.Store | None:
    """None leaves the store to torch, whose server listens on every interface."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _fresh_store(rank, ranks, timeout)
    try:
        # A host's own name often stands for loopback there, so only a number says where the other hosts will dial.
        host = ipaddress.ip_address("127.0.0.1" if address[0] == "localhost" else address[0])
    except ValueError:
        return None
    listener = None
    if rank == 0:
        with suppress(OSError):  # The address may be that of a router. Torch then listens as it always does.
            family = socket.AF_INET if host.version == 4 else socket.AF_INET6
            listener = socket.create_server((str(host), address[1]), family=family).detach()
    return dist.TCPStore(
        str(host), address[1], ranks, rank == 0, timeout, multi_tenant=listener is None, master_listen_fd=listener
    )


def _fresh_store(rank: int, ranks: int, timeout: timedelta) -> dist.Store:
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
    own = secrets.token_hex(8)
    if rank:
        store.set(f"wgt/hello/{rank}", own)
        attempt = store.get(f"wgt/welcome/{own}").decode()
        store.set(f"wgt/{attempt}/joined/{rank}", "")
        return dist.PrefixStore(f"wgt/{attempt}", store)
    deadline = time.monotonic() + timeout.total_seconds()
    while missing := [peer for peer in range(1, ranks) if not store.check([f"wgt/{own}/joined/{peer}"])]:
        if time.monotonic() > deadline:
            raise PeerError(f"Rank {missing[0]} did not join within {timeout}. Check that it was started.")
        for peer in missing:
            if store.check([f"wgt/hello/{peer}"]):
                store.set(f"wgt/welcome/{store.get(f'wgt/hello/{peer}').decode()}", own)
        time.sleep(0.05)
    return dist.PrefixStore(f"wgt/{own}", store)
