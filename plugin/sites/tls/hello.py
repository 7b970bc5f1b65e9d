"""The first packet in each direction of a stream, by which two sites check that they mean the same run."""

import json
from dataclasses import asdict, dataclass

from lightning_wgt.sites.identity import Identity
from lightning_wgt.sites.tls.link import RefusedError
from lightning_wgt.sites.tls.mailboxes import printable

PROTOCOL = 1
_LARGEST = 4096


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
