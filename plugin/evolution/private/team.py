"""Private Evolution over several ranks. Rank 0 runs the loop, and the others serve its requests.

With one shared source they share the public work, and only rank 0 has voters. As sites, each has voters and a
ledger of its own and answers every query with its own full noise.
"""

from collections.abc import Callable
from typing import Any

import torch

from lightning_wgt.common.randomness import seeded
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.evolution.candidates import CandidateSource
from lightning_wgt.evolution.private.queries import Query, query_from_message, query_to_message
from lightning_wgt.evolution.private.voters import Voters
from lightning_wgt.privacy.events import Event, GaussianEvent, LaplaceEvent, event_to_json
from lightning_wgt.sites.group import Group

_LONGEST_NAME = 100
_WIDEST_NOISE = 1e12


class Team:
    def __init__(self, group: Group, workshop: CandidateSource, voters: Voters | None) -> None:
        self._group, self._rank, self._voters = group, group.rank, voters
        self._work: dict[str, Callable[..., torch.Tensor]] = {
            name: getattr(workshop, name) for name in ("random", "vary", "embed")
        }

    def serve(self) -> None:
        while (request := self._group.broadcast(None)) is not None:
            self._gather(request)

    def dismiss(self) -> None:
        self._group.broadcast(None)

    def answer(self, name: str, query: Query, event: Event) -> torch.Tensor:
        return torch.stack(self._request("answer", name, query_to_message(query), event_to_json(event))).sum(dim=0)

    def random(self, label: int, n: int) -> torch.Tensor:
        return torch.cat(self._request("random", _public_seed(), torch.arange(n), label))

    def vary(self, samples: torch.Tensor, scale: float, label: int) -> torch.Tensor:
        return torch.cat(self._request("vary", _public_seed(), samples, scale, label))

    def embed(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat(self._request("embed", 0, images))

    def _request(self, *request: Any) -> list[torch.Tensor]:
        replies = self._gather(self._group.broadcast(request))
        for rank, reply in enumerate(replies):
            if isinstance(reply, str):
                raise UsageError(f"On rank {rank}: {reply}")
        return [reply for reply in replies if reply is not None]

    def _gather(self, request: tuple[Any, ...]) -> list[Any]:
        reply: torch.Tensor | str | None
        try:
            reply = self._handle(*request)
        except UsageError as error:
            reply = str(error)
            if request[0] == "answer":  # The message may name a private file.
                notify(reply)
                reply = "it could not answer from its own data. See its log."
        return self._group.gather(reply)

    def _handle(self, task: str, *arguments: Any) -> torch.Tensor | None:
        if task == "answer":
            if self._voters is None:
                raise UsageError("A query was refused: this rank has no private images.")
            return self._voters.answer(*_question_in(arguments))
        seed, rows, *rest = arguments
        mine = rows.tensor_split(self._group.size)[self._rank]
        if not len(mine):
            return None
        with seeded(seed + self._rank):
            return self._work[task](*rest, len(mine)) if task == "random" else self._work[task](mine, *rest)


def _question_in(message: tuple[Any, ...]) -> tuple[str, Query, Event]:
    """A site trusts nothing in a peer's message. `Voters` goes on to check the question against its own budget."""
    match message:
        case (str(name), (kind, fields), dict(noise)) if len(name) <= _LONGEST_NAME and name.isprintable():
            return name, query_from_message(kind, fields), _event_in(noise)
    raise UsageError("A query was refused: it must come with a short name and an event.")


def _event_in(fields: dict[Any, Any]) -> Event:
    match fields:
        case {"kind": "gaussian" | "laplace", "noise_multiplier": float(multiplier)}:
            kind = GaussianEvent if fields["kind"] == "gaussian" else LaplaceEvent
            rate = fields.get("sampling_rate", 1.0)
            known = fields.keys() <= {"kind", *kind.__dataclass_fields__}
            if known and isinstance(rate, float) and rate == 1 and 1 / _WIDEST_NOISE <= multiplier <= _WIDEST_NOISE:
                return kind(multiplier)
    raise UsageError("A query was refused: its event must be Gaussian or Laplace noise of a usable scale, unsampled.")


def _public_seed() -> int:
    return int(torch.randint(2**40, ()))
