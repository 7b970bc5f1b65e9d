"""The feedback gains of the update rule: how strongly the shares that an agent has exchanged enter its y."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lightning_wgt.wgt.topology import Topology

_BRISK_LASTING, _BRISK_FRESH = 3.0, 1.45
_MOST_LASTING_IF_STAGGERED = 0.25
_MOST_AGENTS_ANALYSED = 64


class Gains(NamedTuple):
    """The factors on an agent's net inflow. Inflows add up to zero, so any that all agents share keep Σ y."""

    lasting: float
    """The factor with which an inflow enters y at every later step."""
    fresh: float
    """The factor that is added to that at the next step alone."""

    @classmethod
    def plain(cls, momentum: float) -> "Gains":
        """Under these gains the two equations of `rule.py` hold with the momentum in place of y."""
        return cls(1 - momentum, momentum)


def gains_for(topology: Topology, momentum: float, *, normalised: bool) -> Gains:
    """Larger, "brisk" gains if they bring the agents' momenta together sooner on this topology, or else plain ones.

    Plain gains take 1 / (1 − β) steps to learn how a site's gradients differ, and its model drifts meanwhile. On a
    sparse graph the brisk ones would oscillate.
    """
    if momentum and 1 < topology.agents <= _MOST_AGENTS_ANALYSED:
        # A larger fresh gain makes y noisier, and an optimiser that divides by that noise would slow down.
        for fresh in (1.0,) if normalised else (_BRISK_FRESH, 1.0):
            if _brisk_is_faster(topology, round(momentum, 2), fresh):  # A scheduler may change it at every step.
                return _damped(topology, _brisk(momentum, fresh))
    return _damped(topology, Gains.plain(momentum))


def _damped(topology: Topology, gains: Gains) -> Gains:
    """Cap the lasting gain on a staggered topology, where a large one would feed each batch's noise back into y."""
    return gains._replace(lasting=min(gains.lasting, _MOST_LASTING_IF_STAGGERED)) if topology.staggered else gains


def _brisk(momentum: float, fresh: float) -> Gains:
    return Gains(_BRISK_LASTING * (1 - momentum), fresh * momentum)


@lru_cache(maxsize=256)
def _brisk_is_faster(topology: Topology, momentum: float, fresh: float) -> bool:
    plain, brisk = (
        _contraction(topology, momentum, _damped(topology, gains))
        for gains in (Gains.plain(momentum), _brisk(momentum, fresh))
    )
    # All ranks must decide alike, so a tie is not left to rounding.
    return brisk < plain - 1e-4


def _contraction(topology: Topology, momentum: float, gains: Gains) -> float:
    """The factor by which differences in the agents' momenta and balances shrink in a period, at the slowest."""
    identity = np.eye(topology.agents)
    period = np.kron(np.eye(2), identity - 1 / topology.agents)
    for step in range(len(topology.graphs)):
        inflow = topology.matrices(step)[1] - identity
        change = [[momentum * identity + sum(gains) * inflow, identity], [gains.lasting * inflow, identity]]
        period = np.block(change) @ period
    return float(np.abs(np.linalg.eigvals(period)).max())
