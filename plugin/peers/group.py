"""The interface through which a rank talks to its peers, and its back end for one process.

Training messages, answers and settings all pass these methods. They carry raw tensors, bytes and JSON, so nothing from
a peer is ever unpickled. Three things go other ways: the tokens of `rendezvous.py`, the heartbeats and the verdict of
`watchdog.py`, and Lightning's own collectives.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Protocol

import torch

from lightning_wgt.errors import UsageError
from lightning_wgt.peers.encoding import decode, encode
from lightning_wgt.privacy.pooled_noise import NoisePool

Messages = Mapping[int, torch.Tensor]
"""One tensor for each peer's rank."""
Wait = Callable[[], object]
"""Returns when a posted message is out or in."""


class SiteRestarted(BaseException):
    """A peer came back as a new process, so the work in hand must be taken up again from a point that it has too.

    It is no `Exception`, so that it passes all code that catches those, up to the place that can resume.
    """


def told_to_peers(error: BaseException) -> str:
    """Only WGT's own messages are passed on, since any other may quote this site's private data."""
    is_safe = isinstance(error, UsageError) and str(error).startswith(("WGT", "Rank"))
    return type(error).__name__ + f": {error}" * is_safe


class Transport(Protocol):
    """The part of a `Group` that sends to single peers, which is all that a step of WGT needs."""

    rank: int
    receives_early: bool
    """Whether a receive may be posted several steps before its send."""

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]: ...


class Group(ABC):
    """The `size` ranks of one run, of which this process is number `rank`.

    `post` reaches only the peers to which this rank has a link. The methods marked "collective" reach all ranks by
    whatever route the back end has, and every rank must call them in the same order.
    """

    rank: int
    size: int
    receives_early = False

    @abstractmethod
    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        """Start sending, and receiving into the given tensors. Messages with one tag arrive in order."""

    @abstractmethod
    def broadcast_bytes(self, content: bytes, source: int = 0) -> bytes:
        """Collective. The `content` of rank `source`."""

    @abstractmethod
    def all_gather_bytes(self, content: bytes) -> list[bytes]:
        """Collective. The `content` of every rank, in rank order."""

    @abstractmethod
    def sum_in_place(self, tensor: torch.Tensor) -> None:
        """Collective. Replace `tensor` by its sum over the ranks."""

    @abstractmethod
    def broadcast_in_place(self, tensor: torch.Tensor) -> None:
        """Collective. Replace `tensor` by that of rank 0."""

    @property
    def devices(self) -> "Group":
        """The processes that make up this rank. Only a roster's site may have several."""
        return SingleProcess()

    @property
    def fingerprints(self) -> list[str]:
        """Of each rank's key. Empty without a roster."""
        return []

    def pool(self, settings: dict[str, Any]) -> NoisePool:
        """Collective. Agree to share one dose of noise."""
        raise UsageError("Pooled noise needs sites with a roster, which are given as sites=Sites(roster, identity).")

    def has_link(self, first: int, second: int) -> bool:
        """Whether these two ranks can `post` to each other. Every rank must give the same answer."""
        return True

    def name_of(self, rank: int) -> str:
        return f"rank {rank}"

    def host_transport(self) -> Transport:
        """For small messages that stay on the CPU while the model is on a GPU."""
        return self

    def watched(self, timeout: timedelta) -> AbstractContextManager[None]:
        """Collective. Within the block, a peer that dies or freezes causes a `PeerError` within `timeout`."""
        return nullcontext()

    def waiting(self) -> AbstractContextManager[None]:
        """For a wait on the peers that does not go through this group, such as one of Lightning's own."""
        return nullcontext()

    def report_failure(self, error: BaseException) -> None:
        """Let the peers know that this rank has failed with `error`, and will not come to the next collective."""
        return

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Collective. The plain data of rank `source`: numbers, text, paths, tensors and containers of them."""
        if self.size == 1:
            return value
        try:
            content = encode([None, value if self.rank == source else None])
        except UsageError as error:
            content = encode([str(error), None])  # Every rank must fail, or the others would wait.
        failure, received = decode(self.broadcast_bytes(content, source))
        if failure is not None:
            raise UsageError(failure)
        return value if self.rank == source else received

    def all_gather(self, value: Any) -> list[Any]:
        """Collective. The plain data of every rank, in rank order."""
        return [value] if self.size == 1 else [decode(content) for content in self.all_gather_bytes(encode(value))]

    def barrier(self) -> None:
        """Collective. Returns when every rank has called it."""
        self.all_gather(None)

    def require_same(self, subject: str, facts: Mapping[str, Any]) -> None:
        """Collective. Fail on every rank, naming the first of `facts` on which two ranks differ."""
        first, *others = self.all_gather({name: str(value) for name, value in facts.items()})
        for rank, theirs in enumerate(others, start=1):
            for name in {**first, **theirs}:
                if first.get(name) != theirs.get(name):
                    raise UsageError(
                        f"The ranks have different {subject}: {name} is {first.get(name, 'absent')} "
                        f"on {self.name_of(0)} and "
                        f"{theirs.get(name, 'absent')} on {self.name_of(rank)}. "
                        f"Start every rank with the same {subject}."
                    )

    @contextmanager
    def failing_together(self, *, private: bool = False) -> Iterator[None]:
        """Collective. Raise on every rank if the block raises a `UsageError` on any.

        Set `private` where the message could name a private file. The peers then learn only that this rank failed.
        """
        try:
            yield
        except UsageError as error:
            self.all_gather("it could not use its own data. See its log." if private else str(error))
            raise
        for rank, message in enumerate(self.all_gather(None)):
            if message is not None:
                raise UsageError(f"On {self.name_of(rank)}: {message}")


class SingleProcess(Group):
    """A group of one, which has nobody to send to."""

    rank, size = 0, 1

    def post(self, tag: int, sends: Messages, receives: Messages) -> list[Wait]:
        return []

    def broadcast_bytes(self, content: bytes, source: int = 0) -> bytes:
        return content

    def all_gather_bytes(self, content: bytes) -> list[bytes]:
        return [content]

    def sum_in_place(self, tensor: torch.Tensor) -> None:
        return

    def broadcast_in_place(self, tensor: torch.Tensor) -> None:
        return


def launched_as_later_rank() -> bool:
    """Whether a launcher started this process as a rank other than 0."""
    ranks = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    return any(rank.isdecimal() and int(rank) for rank in ranks)
