"""Pooled noise: the sites share one dose of noise, and learn only the sum of their answers.

Rounding each share differs from a post-processing of the exact sum by about exp(−π² · 1024²). The sites need not agree
on a question's content, because each bounds its own answer, and the others' answers only shift the sum.
"""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from decimal import ROUND_CEILING, Context
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

STEPS_IN_A_DEVIATION = 1024
"""Shares are rounded so finely that the sum of the sites' roundings says no more than a rounding of their sum."""


@dataclass(frozen=True)
class PoolTerms:
    """What the sites agreed on. It is in each ledger, and a share cancels its masks only under the same terms."""

    sites: list[str]
    colluding: int
    roster: str
    settings: dict[str, Any]

    @property
    def honest(self) -> int:
        return len(self.sites) - self.colluding

    @property
    def variance(self) -> float:
        """Of the noise in a total, over that which a trusted centre would add."""
        return len(self.sites) / self.honest

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()

    def deviation(self, scale: float) -> float:
        """Of one site's noise, where all honest sites' must reach `scale`. Rounded up, so that hosts agree on it."""
        return float(Context(6, ROUND_CEILING).create_decimal(scale / math.sqrt(self.honest)))


class Share(NamedTuple):
    """One site's answer with its part of the noise. That is too little, so it leaves the site only under masks."""

    steps: NDArray[np.int64]
    deviation: float
    identity: str
    """Random. A share that may be sent again names those of the other sites by this."""


class Peers(Protocol):
    """The sites of a pool. Both methods are collective."""

    def all_gather(self, value: Any) -> list[Any]: ...

    def masked_total(self, share: NDArray[np.int64], context: str, bits: int, all_devices: bool) -> NDArray[np.int64]:
        """The sum of the sites' shares. Nothing is revealed unless all honest sites give the same `context`."""


class NoisePool(NamedTuple):
    terms: PoolTerms
    peers: Peers | None
    """None for a ledger that is opened only to be read."""

    def total(
        self, name: str, share: Share, *, largest: float = math.inf, all_devices: bool = False
    ) -> NDArray[np.float32]:
        """Collective. `largest` is a public bound on the entries of the exact total, which may allow fewer bits."""
        assert self.peers is not None
        step = share.deviation / STEPS_IN_A_DEVIATION
        bits = 32 if largest / step < 2**30 else 64  # The other half of the range is left for the noise.
        context = json.dumps([self.terms.digest, name, share.deviation])
        return np.asarray(self.peers.masked_total(share.steps, context, bits, all_devices) * step, dtype=np.float32)

    def partners_of(self, share: Share) -> str:
        """Collective. A digest of the identities of all shares in the next total."""
        assert self.peers is not None
        return hashlib.sha256(
            json.dumps([str(own) for own in self.peers.all_gather(share.identity)]).encode()
        ).hexdigest()
