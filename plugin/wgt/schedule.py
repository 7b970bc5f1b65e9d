"""Which steps gossip with neighbours, and which take the exact average of all agents.

Gossip alone leaves the agents a little apart, which costs accuracy where their data differ. Gossip-PGA (Chen et al.,
2021) therefore puts exact averages between its steps. No rule here reads a clock, so all ranks decide alike and a
seeded run repeats.
"""

import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from lightning_wgt.wgt.options import TrackingOptions
from lightning_wgt.wgt.topology import Topology

_LARGE_MODEL_BYTES = 2**22
"""From this size on, sending takes longer than a second hop does, and an exact average sends less than gossip."""
_EXACT_ENDS = 0.1
"""The share of the run at each end in which every step is exact. Early drift and late noise are never made up for."""
_FIRST_GOSSIP_OF_AN_OPEN_RUN = 50


def with_exact_steps(
    topology: Topology,
    settings: TrackingOptions,
    module: nn.Module,
    steps: float,
    has_link: Callable[[int, int], bool] = lambda *_: True,
    averaged_gradients: bool | None = None,
) -> Topology:
    """`topology`, with the exact averages that `mixing="auto"` adds to the default graph and to a complete one.

    A resumed run says whether it has `averaged_gradients` so far. It goes on that way, since its optimisers' states
    are either the same on all ranks or each rank's own.
    """
    if (settings.mixing, settings.wire_bits) != ("auto", 32) or topology.agents == 1:
        return topology
    is_fully_linked = all(itertools.starmap(has_link, itertools.combinations(range(topology.agents), 2)))
    if not (topology.is_complete or topology.staggered) or not is_fully_linked:
        return topology
    if averaged_gradients is None:
        averaged_gradients = topology.is_complete or trained_bytes(module) >= _LARGE_MODEL_BYTES
    if averaged_gradients:
        return replace(topology, gossip_steps=range(0))
    if topology.is_complete:
        return topology
    if steps == math.inf:
        return replace(topology, gossip_steps=range(_FIRST_GOSSIP_OF_AN_OPEN_RUN, sys.maxsize, 2))
    ends = int(_EXACT_ENDS * steps)
    return replace(topology, gossip_steps=range(ends, int(steps) - ends, 2))


def trained_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters() if parameter.requires_grad)
