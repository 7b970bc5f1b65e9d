"""The exact average of a flat tensor over all agents, in one or two hops.

The ring behind gloo's all-reduce takes several hops for each rank, which is what makes DDP slow under latency.
"""

from collections.abc import Callable
from functools import partial

import torch

from lightning_wgt.peers.group import Messages
from lightning_wgt.wgt.messages.channel import Blank, Channel

_BYTES_WORTH_A_HOP = 2**17
"""What a link of 100 Mbit/s sends in 10 ms."""
_NOTHING = torch.empty(0)


class Average:
    """A round is `send`, `relay` and `receive`, and leaves the same values on all agents.

    Each agent averages one slice and sends the result to all, so it sends less than twice the tensor. Where that would
    save few bytes, all send the whole tensor to all, and need no second hop.
    """

    def __init__(
        self,
        like: torch.Tensor,
        rank: int,
        agents: int,
        open_channel: Callable[[Blank, list[torch.Tensor] | None], Channel],
    ) -> None:
        self._rank, self._agents = rank, agents
        self._is_sliced = (agents - 1) * (1 - 2 / agents) * like.nbytes > _BYTES_WORTH_A_HOP
        self._values = _NOTHING
        sizes, zeros = (
            [part.numel() for part in self._parts(like)],
            partial(torch.zeros, dtype=like.dtype, device=like.device),
        )
        self._first = open_channel(lambda *_: zeros(sizes[rank]), [])
        self._second = open_channel(lambda _, peer: zeros(sizes[peer]), None) if self._is_sliced else None

    def send(self, values: torch.Tensor) -> None:
        """`values` becomes the average in place, and must be left alone until `receive` has returned it."""
        self._values = values
        self._first.send(self._of_peers(self._parts(values)))

    def relay(self) -> None:
        """Wait for the first hop and start the second. It does nothing unless a second hop is due."""
        if self._second is not None and self._first.in_flight:
            parts = self._average_own_part()
            others = self._of_peers(parts)
            self._second.send(dict.fromkeys(others, parts[self._rank]), into=others)

    def receive(self) -> torch.Tensor:
        if self._second is None:
            self._average_own_part()
        else:
            self._second.receive(self._fill_in)
        values, self._values = self._values, _NOTHING
        return values

    def _average_own_part(self) -> list[torch.Tensor]:
        parts = self._parts(self._values)
        own = parts[self._rank]
        self._first.receive(lambda received: _mean({**received, self._rank: own}, out=own))
        return parts

    def _fill_in(self, means: Messages) -> None:
        parts = self._parts(self._values)
        for peer, mean in means.items():
            parts[peer].copy_(mean)

    def _parts(self, values: torch.Tensor) -> list[torch.Tensor]:
        """What each agent averages."""
        return list(values.tensor_split(self._agents)) if self._is_sliced else [values] * self._agents

    def _of_peers(self, parts: list[torch.Tensor]) -> Messages:
        return {peer: part for peer, part in enumerate(parts) if peer != self._rank}


def _mean(by_rank: Messages, out: torch.Tensor) -> None:
    """A running mean in rank order, so that all agents round alike and values that agree stay exactly as they are.

    It overwrites the first rank's tensor too.
    """
    mean, last = by_rank[0], len(by_rank) - 1
    for rank in range(1, last):
        mean.lerp_(by_rank[rank], 1 / (rank + 1))
    torch.lerp(mean, by_rank[last], 1 / (last + 1), out=out)
