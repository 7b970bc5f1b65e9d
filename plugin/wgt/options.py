"""The options that the strategy and the simulator share."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_wgt.errors import UsageError
from lightning_wgt.wgt.decay import Decay, resolve_decay
from lightning_wgt.wgt.messages.wire import BITS
from lightning_wgt.wgt.topology import check_name


@dataclass(frozen=True)
class TrackingOptions:
    topology: Any = "one_peer_exponential"
    decay: Decay | float | None = None
    mixing: str = "auto"
    step_sizes: Sequence[float] | None = None
    wire_bits: int = 32
    seed: int | None = None
    adam_correction: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.topology, str):
            check_name(self.topology)
        resolve_decay(self.decay, math.inf)
        if self.mixing not in ("auto", "staggered", "equal", "random"):
            raise UsageError(f"mixing must be 'auto', 'staggered', 'equal' or 'random', not {self.mixing!r}.")
        if self.wire_bits not in BITS:
            raise UsageError(f"wire_bits must be 32, 16, 8, 4 or 2, not {self.wire_bits!r}.")
        if self.step_sizes is not None and not all(0 < size < math.inf for size in self.step_sizes):
            raise UsageError(f"step_sizes must be finite numbers above 0, not {self.step_sizes!r}.")

    def step_size(self, agent: int, agents: int) -> float:
        if self.step_sizes is None:
            return 1.0
        if len(self.step_sizes) != agents:
            raise UsageError(f"step_sizes has {len(self.step_sizes)} entries for {agents} ranks. Give one for each.")
        return float(self.step_sizes[agent])

    def draw_mixing_seed(self) -> int | None:
        if self.mixing != "random":
            return None
        return secrets.randbits(63) if self.seed is None else self.seed
