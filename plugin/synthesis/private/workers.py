"""Rank 0's requests, and the replies, which every rank receives. A reply to a query is a noisy answer or a refusal."""

from typing import Any

import torch

from lightning_wgt.errors import UsageError, notify
from lightning_wgt.peers.group import Group
from lightning_wgt.privacy.events import Event, GaussianEvent, LaplaceEvent, event_to_json
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.generators import Glyphs, Warp
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.pretrained.descent import Batch
from lightning_wgt.synthesis.pretrained.targets import Target
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.queries import Query, query_from_message, query_to_message

_LONGEST_NAME = 100
_WIDEST_NOISE = 1e12


class Worker:
    """One rank. Rank 0 makes requests, handles each itself too, and ends with `close`. The other ranks `serve`."""

    def __init__(
        self, group: Group, candidates: CandidateSource, voters: Voters | None, *, pooled: bool = False
    ) -> None:
        self._pooled = pooled
        self._group, self._candidates, self._voters = group, candidates, voters
        self.ranks = group.size

    def serve(self) -> None:
        while (request := self._group.broadcast(None)) is not None:
            if self._pooled and request[0] == "total":
                self._total(request)
            else:
                self._gather(request)

    def close(self) -> None:
        self._group.broadcast(None)

    def ask_all_sites(self, name: str, query: Query, event: Event) -> torch.Tensor:
        """The sum of the sites' answers. Unless it is pooled, each site adds the full noise, and rests on no other."""
        question = name, query_to_message(query), event_to_json(event)
        if not self._pooled:
            return torch.stack(self.request("answer", *question)).sum(dim=0)
        self.request("prepare", *question)  # A site that refused during the masked sum would leave the others waiting.
        return self._total(self._group.broadcast(("total", *question)))

    def _total(self, request: tuple[Any, ...]) -> torch.Tensor:
        assert self._voters is not None
        return self._voters.answer(*_question_in(request[1:]))

    def request(self, *request: Any) -> list[torch.Tensor]:
        replies = self._gather(self._group.broadcast(request))
        for rank, reply in enumerate(replies):
            if isinstance(reply, str):
                raise UsageError(f"On {self._group.name_of(rank)}: {reply}")
        return [reply for reply in replies if reply is not None]

    def _gather(self, request: tuple[Any, ...]) -> list[Any]:
        reply: torch.Tensor | str | None
        try:
            reply = self._handle(*request)
        except UsageError as error:
            reply = str(error)
            if request[0] in (
                "answer",
                "prepare",
            ):  # The message may name a private file, so only this site's log gets it.
                notify(reply)
                reply = "it could not answer from its own data. See its log."
        return self._group.all_gather(reply)

    def _handle(self, task: str, *arguments: Any) -> torch.Tensor | None:
        if task in ("answer", "prepare"):
            if self._voters is None:
                raise UsageError("A query was refused: this rank has no private images.")
            return getattr(self._voters, task)(*_question_in(arguments))
        if task == "descend":
            seed, batches = arguments
            if self._group.rank >= len(batches):
                return None
            # A message turns named tuples into plain ones.
            images, labels, targets, steps = batches[self._group.rank]
            batch = Batch(images, labels, {view: Target(*fields) for view, fields in targets.items()}, steps)
            with seeded(seed + self._group.rank):
                return self._candidates.descend([batch])[0]
        seed, rows, *rest = arguments
        mine = rows.tensor_split(self._group.size)[self._group.rank]
        if not len(mine):
            return None
        with seeded(seed + self._group.rank):
            if task == "random":
                return self._candidates.random(rest[0], len(mine))
            return self._candidates.vary(mine, *rest) if task == "vary" else self._candidates.embed(mine)


class SharedCandidates(CandidateSource):
    """The candidates of `own`, with the work split between the ranks. Only public images are sent.

    The built-in generators and embedders stay on rank 0, because they take less time than sending their images.
    Sites, whose links may be slow, share only the gradient steps, which take far longer than that.
    """

    def __init__(self, own: CandidateSource, worker: Worker, method: Method, *, among_sites: bool = False) -> None:
        vars(self).update(vars(own))  # The generator and the embedder are loaded once, and used by both.
        self._worker, self.ranks = worker, worker.ranks
        self._shares_generator = not among_sites and type(method.generator) not in (Warp, Glyphs)
        self._shares_embedder = not among_sites and (bool(own.networks) or method.embedder not in ("dct", "pixels"))

    def descend(self, batches: list[Batch]) -> list[torch.Tensor]:
        return self._worker.request("descend", _public_seed(), batches)

    def random(self, label: int, n: int) -> torch.Tensor:
        if not self._shares_generator:
            return super().random(label, n)
        return torch.cat(self._worker.request("random", _public_seed(), torch.arange(n), label))

    def vary(self, samples: torch.Tensor, scale: float, label: int) -> torch.Tensor:
        if not self._shares_generator:
            return super().vary(samples, scale, label)
        return torch.cat(self._worker.request("vary", _public_seed(), samples, scale, label))

    def embed(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat(self._worker.request("embed", 0, images)) if self._shares_embedder else super().embed(images)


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
