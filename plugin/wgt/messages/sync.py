"""A few bytes that keep neighbours in step. They replace Lightning's global broadcast before every batch."""

from collections.abc import Sequence

import numpy as np
import torch

from lightning_wgt.errors import UsageError
from lightning_wgt.peers.group import Messages, Transport, Wait
from lightning_wgt.wgt.messages.channel import Channel
from lightning_wgt.wgt.topology import Everyone, Topology

DATA_ENDS = -2
"""In place of the batch's number. A rank that has left its epoch could no longer tell its neighbours why."""
_NEVER = 2**62
_POSITION = ("epoch", "batch", "optimiser", "trainable values")
_HEADER_BYTES = 8 * (len(_POSITION) + 2)


class StepSync:
    """Checks that neighbours are at the same step, and spreads a request to stop and the parameters in use.

    A message holds the sender's epoch, batch, optimiser and number of trainable values, the step at which to stop, a
    key that describes its optimiser's step, and a bit for each parameter that has had a gradient. It stays on the CPU,
    so reading it never waits for a GPU.
    """

    def __init__(
        self, transport: Transport, topology: Topology | Everyone, names: Sequence[str], in_use: set[str], step: int
    ) -> None:
        self._rank, self._topology = transport.rank, topology
        self._names, self._in_use = names, in_use
        self._step, self._stop_at = step, _NEVER
        self._position: tuple[int, ...] = ()
        self._keys: set[int] = set()
        size = _HEADER_BYTES + -(-len(names) // 8)
        self._channel = Channel(transport, topology, 0, lambda *_: torch.zeros(size, dtype=torch.uint8), step, lead=2)

    @property
    def bytes_sent(self) -> int:
        return self._channel.bytes_sent

    @property
    def should_stop(self) -> bool:
        """Turns true at the same step on every rank."""
        return self._step >= self._stop_at

    def request_stop(self) -> None:
        self._stop_at = min(self._stop_at, self._step + self._topology.reach)

    def send(self, position: tuple[int, int, int, int], key: int) -> None:
        self._position, self._keys = position, {key}
        header = np.array([*position, self._stop_at, key], dtype="<i8").view(np.uint8)
        flags = np.packbits(np.array([name in self._in_use for name in self._names], dtype=bool))
        message = torch.from_numpy(np.concatenate([header, flags]))
        self._channel.send(dict.fromkeys(self._topology.receivers(self._rank, self._step), message))

    def receive(self) -> set[int]:
        """Returns the keys of this rank and of its in-neighbours."""
        self._channel.receive(self._read)
        self._step += 1
        return self._keys

    def close(self) -> list[Wait]:
        return self._channel.close()

    def _read(self, messages: Messages) -> None:
        for peer, message in messages.items():
            *position, stop_at, key = message[:_HEADER_BYTES].numpy().view("<i8").tolist()
            if (position[1] == DATA_ENDS) != (self._position[1] == DATA_ENDS):
                short, long = (peer, self._rank) if position[1] == DATA_ENDS else (self._rank, peer)
                raise UsageError(
                    f"The training data of rank {short} ends while that of rank {long} goes on. Loaders without a "
                    "length must give every rank the same number of batches. Give the data set a __len__, or set "
                    "limit_train_batches to the smallest number."
                )
            for name, mine, theirs in zip(_POSITION, self._position, position, strict=True):
                if mine != theirs:
                    raise UsageError(
                        f"Rank {self._rank} and rank {peer} are out of step ({name}: {mine} and {theirs}). Under WGT "
                        "every rank must step the same optimisers in the same batches, and thaw the same parameters."
                    )
            self._stop_at = min(self._stop_at, stop_at)
            self._keys.add(key)
            flags = np.unpackbits(message[_HEADER_BYTES:].numpy(), count=len(self._names))
            self._in_use.update(self._names[index] for index in np.flatnonzero(flags).tolist())
