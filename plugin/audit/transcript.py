"""What an adversary can work out from the messages of one training step. Gradient inversion starts from this."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lightning_wgt.wgt.messages.bucket import Message
from lightning_wgt.wgt.rule import Gains

Named = dict[str, torch.Tensor]

ADVERSARIES = {
    "listener": "someone who reads all of the site's links, or all of its neighbours together",
    "neighbour": "one curious neighbour, who reads only its own links with the site",
    "update": "whoever sees the update",
}


@dataclass
class Transcript:
    adversary: str
    parameters: Named
    """The adversary's estimate of the parameters at which the gradient was taken."""
    gradient: Named
    """Its estimate of the gradient, which is off by the factor λ."""
    span: list[Named]
    """If it does not know the mixing weights: vectors of which the gradient is a combination."""
    batch_size: int


class Wiretap:
    """Listens to one site's links. Old shares of y are only needed as a running total for each link."""

    def __init__(self, neighbour_weight: float) -> None:
        self._neighbour_weight = neighbour_weight
        self._outflow: defaultdict[int, Named] = defaultdict(dict)
        self._recent: list[Message] = []

    def __call__(self, message: Message) -> None:
        copied = {name: as_recorded(values) for name, values in message.values.items()}
        self._recent.append(message._replace(values=copied))

    def forget_before(self, step: int) -> None:
        for message in self._recent:
            if message.step < step and message.kind == "y":
                self._outflow[message.peer] = _sum([self._outflow[message.peer], _signed(message)])
        self._recent = [message for message in self._recent if message.step >= step]

    def receivers(self, step: int) -> list[int]:
        return sorted({message.peer for message in self._heard("y", step, None) if message.outgoing})

    def gradient(self, step: int) -> Named:
        """λ times the site's gradient in a run with exact steps, and otherwise nothing."""
        return _sum(message.values for message in self._heard("gradient", step, None))

    def transcript(
        self,
        step: int,
        batch_size: int,
        momentum: float,
        gains: Gains,
        start: Named,
        *,
        secret_weights: bool,
        neighbour: int | None = None,
    ) -> Transcript:
        """The site's net outflow of y times the gains, plus the y that it holds, is λ times its gradient, exactly.

        With momentum the shares are of the momentum, and two steps in a row give the gradient. `start` holds the
        initial parameters, which rank 0 sent to all.
        """
        outflow, held = self._outflow_and_share(step, neighbour)
        terms = [_scaled(outflow, sum(gains)), held]
        if momentum and step:
            outflow, held = self._outflow_and_share(step - 1, neighbour)
            terms += [_scaled(outflow, -gains.fresh), _scaled(held, -momentum)]
        terms = [term for term in terms if any(values.any() for values in term.values())]
        # A neighbour may have heard no x at the step before. Then the one sent at this step is its best guess.
        before = self._heard("x", step - 1, neighbour) or (self._heard("x", step, neighbour) if step else [])
        parameters = start | self._mixed(before)
        span = terms if secret_weights or neighbour is not None else []
        return Transcript("listener" if neighbour is None else "neighbour", parameters, _sum(terms), span, batch_size)

    def _mixed(self, messages: list[Message]) -> Named:
        by_owner: defaultdict[int | None, Named] = defaultdict(dict)
        for message in messages:
            by_owner[None if message.outgoing else message.peer] |= message.values
        weights = {owner: 1.0 if owner is None else self._neighbour_weight for owner in by_owner}
        return _sum(_scaled(x, weights[owner] / sum(weights.values())) for owner, x in by_owner.items())

    def _heard(self, kind: str, step: int, neighbour: int | None) -> list[Message]:
        return [m for m in self._recent if (m.kind, m.step) == (kind, step) and neighbour in (None, m.peer)]

    def _outflow_and_share(self, step: int, neighbour: int | None) -> list[Named]:
        earlier = [m for m in self._recent if m.kind == "y" and m.step < step and neighbour in (None, m.peer)]
        totals = [total for peer, total in self._outflow.items() if neighbour in (None, peer)]
        sent = [message for message in self._heard("y", step, neighbour) if message.outgoing]
        heard, receivers = len({message.peer for message in sent}), len(self.receivers(step))
        held = _scaled(_sum(message.values for message in sent), (receivers + 1) / max(heard, 1))
        return [_sum([*totals, *map(_signed, earlier)]), held]


def as_recorded(values: torch.Tensor) -> torch.Tensor:
    """A copy in float64. It is converted on the CPU, since some devices lack that type."""
    return values.detach().cpu().to(torch.float64, copy=True)


def _signed(message: Message) -> Named:
    return message.values if message.outgoing else _scaled(message.values, -1)


def _scaled(named: Named, factor: float) -> Named:
    return {name: factor * values for name, values in named.items()}


def _sum(terms: Iterable[Named]) -> Named:
    total: Named = {}
    for term in terms:
        total |= {name: total[name] + values if name in total else values for name, values in term.items()}
    return total
