"""What two sites have sent each other. Frames are numbered and kept until acknowledged, so a cut loses none.

A link outlives the streams that carry it. On a stream, each packet holds the number of frames that its sender has
received, and then any number of frames. The caller holds one lock around every method.
"""

import itertools
import struct
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from lightning_wgt.errors import UsageError

LARGEST_MESSAGE = 2**30
_PIECE = 2**20
LARGEST_PACKET = 2 * _PIECE + 1024
_ACKNOWLEDGE_AFTER = 4 * _PIECE
_COUNT, _HEADER = struct.Struct("<Q"), struct.Struct("<QIi?I")
"""A frame's header holds its number, its generation, its tag, whether it ends a message, and its length."""


class RefusedError(Exception):
    """A stream is turned away. The text says why, and the link is as it was before."""


class Parcel(NamedTuple):
    generation: int
    tag: int
    content: bytearray


class Link:
    def __init__(self) -> None:
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = self._handed_out = self._received = self._bytes_to_acknowledge = 0
        self._incoming = bytearray()

    @property
    def is_delivered(self) -> bool:
        return not self._unacknowledged

    def send(self, generation: int, tag: int, content: bytes | memoryview) -> None:
        if (size := len(content)) > LARGEST_MESSAGE:
            raise UsageError(f"A message between sites holds at most 1 GiB, and this one has {size:,} bytes.")
        for start in range(0, size or 1, _PIECE):
            piece, number = content[start : start + _PIECE], self._acknowledged + len(self._unacknowledged)
            self._unacknowledged.append(
                _HEADER.pack(number, generation, tag, start + _PIECE >= size, len(piece)) + piece
            )

    def start_stream(self) -> None:
        """What the last stream was given may have been lost, and so may its acknowledgements."""
        self._handed_out = self._acknowledged
        self.acknowledge_soon()

    def acknowledge_soon(self) -> None:
        self._bytes_to_acknowledge = _ACKNOWLEDGE_AFTER

    @property
    def has_packet(self) -> bool:
        is_behind = self._handed_out < self._acknowledged + len(self._unacknowledged)
        return is_behind or self._bytes_to_acknowledge >= _ACKNOWLEDGE_AFTER

    def next_packet(self) -> bytes:
        parts, size = [_COUNT.pack(self._received)], 0
        for frame in itertools.islice(self._unacknowledged, self._handed_out - self._acknowledged, None):
            parts.append(frame)
            if (size := size + len(frame)) >= _PIECE:
                break
        self._handed_out += len(parts) - 1
        self._bytes_to_acknowledge = 0
        return b"".join(parts)

    def read(self, packet: bytes) -> Iterator[Parcel]:
        """The messages that `packet` completes. A malformed packet is refused whole."""
        acknowledged, frames = self._parsed(packet)
        while self._acknowledged < acknowledged:
            self._unacknowledged.popleft()
            self._acknowledged += 1
        self._handed_out = max(self._handed_out, self._acknowledged)
        for generation, tag, is_last, piece in frames:
            self._received += 1
            self._bytes_to_acknowledge += _HEADER.size + len(piece)
            self._incoming += piece
            if is_last:
                content, self._incoming = self._incoming, bytearray()
                yield Parcel(generation, tag, content)

    def _parsed(self, packet: bytes) -> tuple[int, list[tuple[int, int, bool, memoryview]]]:
        """Frames that came before, on an earlier stream, are left out."""
        frames: list[tuple[int, int, bool, memoryview]] = []
        place, size = _COUNT.size, len(self._incoming)
        try:
            (acknowledged,) = _COUNT.unpack_from(packet)
            while place < len(packet):
                number, generation, tag, is_last, length = _HEADER.unpack_from(packet, place)
                place += _HEADER.size + length
                if number > self._received + len(frames) or place > len(packet):
                    raise RefusedError("it sent a malformed message")
                if number == self._received + len(frames):
                    if size + length > LARGEST_MESSAGE:
                        raise RefusedError("it sent a message of more than 1 GiB")
                    size = 0 if is_last else size + length
                    frames.append((generation, tag, is_last, memoryview(packet)[place - length : place]))
        except struct.error as error:
            raise RefusedError("it sent a malformed message") from error
        if acknowledged > self._acknowledged + len(self._unacknowledged):
            raise RefusedError("it acknowledged a message that was never sent")
        return acknowledged, frames
