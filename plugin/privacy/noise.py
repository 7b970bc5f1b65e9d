"""The source of this package's privacy noise and Poisson samples."""

import os
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from randomgen import ChaCha

_BLOCK = 2**18


class NoiseSource:
    """ChaCha20 keyed by the operating system.

    No global seed reaches it. Its state cannot be saved or shared: a copy, an unpickled instance and a forked
    process each get a fresh key. `insecure_seed` makes it repeatable, and the results are then not private.
    """

    def __init__(self, insecure_seed: int | None = None) -> None:
        self._insecure_seed = insecure_seed
        self._owner: int | None = None

    @property
    def secure(self) -> bool:
        return self._insecure_seed is None

    def __reduce__(self) -> tuple[Any, ...]:
        return NoiseSource, (self._insecure_seed,)

    def for_purpose(self, purpose: int) -> "NoiseSource":
        """An independent source. Under `insecure_seed`, how much is drawn for one purpose then shifts no other."""
        return NoiseSource(None if self._insecure_seed is None else self._insecure_seed + (purpose << 64))

    def spawn(self) -> "NoiseSource":
        """A new and independent source at each call. It is keyed here, so any thread may draw from it later."""
        child = NoiseSource(None if self.secure else self.key())
        child._stream()
        return child

    def _stream(self) -> np.random.Generator:
        if self._owner != os.getpid():
            bits = ChaCha(key=secrets.randbits(256), rounds=20) if self.secure else ChaCha(self._insecure_seed)
            self._generator = np.random.Generator(bits)
            self._owner = os.getpid()
        return self._generator

    def normal(self, sigma: float, shape: tuple[int, ...]) -> NDArray[np.float64]:
        return self._stream().normal(0.0, sigma, shape)

    def laplace(self, scale: float, shape: tuple[int, ...]) -> NDArray[np.float64]:
        return self._stream().laplace(0.0, scale, shape)

    def key(self) -> int:
        """256 bits from which to seed the generators that a user's code draws from."""
        return int.from_bytes(self._stream().bytes(32))

    def choice(self, values: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        """`count` of `values` without replacement, or all if there are no more."""
        return values if len(values) <= count else self._stream().choice(values, count, replace=False)

    def poisson_sample(self, records: int, rate: float, pieces: int = 1) -> list[NDArray[np.int64]]:
        """Indices of a sample that holds each record independently with probability `rate`, in disjoint pieces.

        Each record draws its own piece, so any subset of the pieces is a Poisson sample too.
        """
        draws = self._stream().random(records)
        chosen = np.flatnonzero(draws < rate)
        piece_of = np.minimum((draws[chosen] / rate * pieces).astype(np.int64), pieces - 1)
        return [chosen[piece_of == piece] for piece in range(pieces)]


class DrawnAhead:
    """`size` independent normal values, in blocks. With `threads=0` each block is drawn only when it is taken.

    Guarantee: no value is handed out twice. `take` works once, and only in the process that made this object. A copy
    or a pickle of it is None. The values are as secret as those of `source`, and do not depend on `threads`.
    """

    def __init__(self, source: NoiseSource, sigma: float, size: int, threads: int) -> None:
        self._size, self._owner = size, os.getpid()
        lengths = [min(_BLOCK, size - start) for start in range(0, size, _BLOCK)]
        self._blocks: list[Callable[[], NDArray[np.float64]]]
        if len(lengths) == 1:  # A thread would cost about as much as it saves.
            self._blocks = [partial(source.normal, sigma, (size,))]
            return
        # Each block has a stream of its own, so the order in which the threads run changes nothing.
        self._blocks = [partial(source.spawn().normal, sigma, (length,)) for length in lengths]
        if threads:
            pool = ThreadPoolExecutor(threads, "privacy-noise")
            self._blocks = [pool.submit(draw).result for draw in self._blocks]
            pool.shutdown(wait=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def can_serve(self, size: int) -> bool:
        return bool(self._blocks) and size == self._size and self._owner == os.getpid()

    def take(self) -> Iterator[tuple[slice, NDArray[np.float64]]]:
        """Each block, after its place in the whole."""
        if not self.can_serve(self._size):
            raise RuntimeError("This noise has been used, or belongs to another process.")
        blocks, self._blocks = self._blocks, []
        return ((slice(start, start + _BLOCK), blocks.pop(0)()) for start in range(0, self._size, _BLOCK))
