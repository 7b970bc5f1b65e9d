"""Joining again after torchrun has restarted the ranks.

torchrun keeps its store over a restart. A rank can then read a peer's address from the attempt before, and fail to
connect. So each attempt agrees on a prefix of its own, by a handshake that no stale key can complete.
"""

import os
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from lightning_wgt.errors import PeerError


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def fresh_store(rank: int, ranks: int, timeout: timedelta) -> dist.Store:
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
