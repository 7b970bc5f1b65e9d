"""Throwaway identities for sites that are processes of one machine."""

import socket
from dataclasses import replace
from pathlib import Path

from lightning_wgt.sites.identity import create_identity
from lightning_wgt.sites.roster import CARD, Card, Roster
from lightning_wgt.sites.sites import Sites


def loopback_sites(folder: Path, count: int) -> list[Sites]:
    """Keys that `folder` already holds are kept. The port is new, and only the first site listens."""
    names = [f"site {rank:0{len(str(count - 1))}}" for rank in range(count)]
    homes = [folder / str(rank) for rank in range(count)]
    cards = [
        Card.load(home) if (home / CARD).exists() else create_identity(home, name, None)
        for home, name in zip(homes, names, strict=True)
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cards[0] = replace(cards[0], address=f"127.0.0.1:{probe.getsockname()[1]}")
    (file := folder / "roster.json").unlink(missing_ok=True)
    Roster(cards).save(file)
    return [Sites(file, home) for home in homes]
