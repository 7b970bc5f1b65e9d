"""The update rule for one agent and one flat run of parameters.

    x ← A (x − α y)
    y ← B y + λ' ∇f(x') − λ ∇f(x)

The second line telescopes to y = λ ∇f + inflow, where the inflow is all the shares that the agent has received, less
all that it has sent. So no old gradient is kept, and as every share leaves one agent and enters another,
Σ y = λ Σ ∇f holds however the shares are rounded on the wire.

With momentum β, the shares are of the momentum u ← β u + y, and the inflow enters y with two `Gains`. Momentum on top
of plain tracking would lose stability at a tenth of the learning rate.

An exact step has A = B = 11ᵀ/n: x becomes the agents' mean, and the inflow is their mean momentum less the agent's own.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from lightning_wgt.wgt.topology import Topology

Tensors = list[torch.Tensor]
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


def track(gradients: Tensors, balance: Tensors, transfer: Tensors, gains: Gains) -> None:
    """Turn each weighted gradient λ ∇f into y, in place.

    `transfer` is the last step's inflow, and `balance` what lasts of earlier ones.
    """
    torch._foreach_add_(balance, transfer, alpha=gains.lasting)
    torch._foreach_add_(gradients, balance)
    if gains.fresh:
        torch._foreach_add_(gradients, transfer, alpha=gains.fresh)


def net_inflow(sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Σ received − Σ sent. Some of `sent` may be `out` itself."""
    copies = sum(share is out for share in sent)
    if received:
        torch.sub(received[0], out, alpha=copies, out=out)
    else:
        out.mul_(-copies)
    for share in received[1:]:
        out.add_(share)
    for share in sent:
        if share is not out:
            out.sub_(share)


def mix(x: torch.Tensor, received: Mapping[int, torch.Tensor], pull: Mapping[int, float]) -> None:
    """Apply a row of A to `x`, as running means, which leave values that already agree exactly as they are."""
    total = 1 - sum(pull.values())
    for peer, theirs in received.items():
        total += pull[peer]
        x.lerp_(theirs, pull[peer] / total)


def mix_rounded(
    x: torch.Tensor, sent: torch.Tensor, received: Mapping[int, torch.Tensor], pull: Mapping[int, float]
) -> None:
    """Move `x` by the differences between rounded values, so that what rounding cut off stays with its owner."""
    for peer, theirs in received.items():
        x.add_(theirs - sent, alpha=pull[peer])


def gains_for(topology: Topology, momentum: float, *, normalised: bool) -> Gains:
    """Larger, "brisk" gains if they bring the agents' momenta together sooner on this topology, or else plain ones.

    Plain gains take 1 / (1 − β) steps to learn how a site's gradients differ, and its model drifts meanwhile. On a
    sparse graph the brisk ones would oscillate.
    """
    if topology.gossip_steps is not None:
        # With the fresh gain β, an exact step leaves all agents with the same momentum.
        return Gains(_MOST_LASTING_IF_STAGGERED, momentum)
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
