"""The source of this package's privacy noise and Poisson samples."""

import math
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from randomgen import ChaCha

from lightning_wgt.privacy.chacha import WORDS_IN_A_BLOCK, keystream

_LONGEST_RUN = 2**15
"""The stream is read as runs of words, which in turn give lengths and directions."""
_WORDS_AT_A_TIME = {"cpu": 2**16, "other": 2**23}
"""On the CPU they fit its cache. Their number does not change the noise."""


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

    def _stream(self) -> np.random.Generator:
        if self._owner != os.getpid():
            bits = ChaCha(key=secrets.randbits(256), rounds=20) if self.secure else ChaCha(self._insecure_seed)
            self._generator = np.random.Generator(bits)
            self._owner = os.getpid()
        return self._generator

    def normal(self, sigma: float, size: int, device: torch.device) -> Iterator[torch.Tensor]:
        """`size` independent values of 64 bits, in pieces. They are made on `device`, and the host does not wait."""
        return self._pieces(normal_from, sigma, size, device)

    def laplace(self, scale: float, size: int, device: torch.device) -> Iterator[torch.Tensor]:
        return self._pieces(laplace_from, scale, size, device)

    def _pieces(
        self, law: Callable[[Any, float], Any], scale: float, size: int, device: torch.device
    ) -> Iterator[torch.Tensor]:
        key, first, is_cpu = self._stream().bytes(32), 0, device.type == "cpu"
        run = min(1 << max(size // 2, WORDS_IN_A_BLOCK).bit_length(), _LONGEST_RUN)
        while size:
            count = min(size + -size % (2 * run), _WORDS_AT_A_TIME["cpu" if is_cpu else "other"])
            words = keystream(key, first, count // WORDS_IN_A_BLOCK, device).view(-1, 2, run)
            # NumPy's logarithm and tangent are several times as fast as torch's on the CPU.
            values = torch.from_numpy(law(words.numpy(), scale)) if is_cpu else law(words, scale)
            values = values.flatten()[:size]
            first, size = first + count // WORDS_IN_A_BLOCK, size - len(values)
            yield values

    def key(self) -> int:
        """256 bits from which to seed the generators that a user's code draws from."""
        return int.from_bytes(self._stream().bytes(32))

    def choice(self, values: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        """`count` of `values` without replacement, or all if there are no more."""
        return values if len(values) <= count else self._stream().choice(values, count, replace=False)

    def shuffled(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._stream().permutation(values)

    def poisson_sample(self, records: int, rate: float, pieces: int = 1) -> list[NDArray[np.int64]]:
        """Indices of a sample that holds each record independently with probability `rate`, in disjoint pieces.

        Each record draws its own piece, so any subset of the pieces is a Poisson sample too.
        """
        draws = self._stream().random(records)
        chosen = np.flatnonzero(draws < rate)
        piece_of = np.minimum((draws[chosen] / rate * pieces).astype(np.int64), pieces - 1)
        return [chosen[piece_of == piece] for piece in range(pieces)]


def normal_from(words: Any, sigma: float) -> Any:
    """The Box-Muller transform of random `words`, an array or a tensor whose second axis holds pairs.

    It reaches 10.2 deviations, beyond which a true normal value lies less than once in 10²³.
    """
    library: Any = torch if torch.is_tensor(words) else np
    radius = _log_uniform(words, library)
    radius *= -2 * sigma**2
    library.sqrt(radius, out=radius)
    # With t = tan(angle / 2), the sine is 2t / (1 + t²) and the cosine 2 / (1 + t²) - 1. One function serves for two.
    both = library.empty_like(words, dtype=library.float64)
    cosine, sine = both[:, 0], both[:, 1]
    sine[...] = words[:, 1]
    sine *= math.pi / 2**64
    library.tan(sine, out=sine)
    library.multiply(sine, sine, out=cosine)
    cosine += 1
    library.divide(radius, cosine, out=cosine)
    cosine *= 2
    sine *= cosine
    cosine -= radius
    return both


def laplace_from(words: Any, scale: float) -> Any:
    library: Any = torch if torch.is_tensor(words) else np
    return library.copysign(scale * _log_uniform(words, library), words[:, 1])


def _log_uniform(words: Any, library: Any) -> Any:
    """Of a number between 0 and 1 with 74 random bits. With the usual 53, rare large values would have gaps.

    The last 11 bits come from the pair's second word, which as a float has no room for them.
    """
    uniform = library.asarray(2 * (words[:, 1] & 2047) + 1, dtype=library.float64)
    uniform *= 2.0**-12
    uniform += words[:, 0]
    library.abs(uniform, out=uniform)
    uniform *= 2.0**-63
    return library.log(uniform, out=uniform)
