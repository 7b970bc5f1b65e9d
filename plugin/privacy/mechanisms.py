"""The gate between private values and everything else."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightning_wgt.privacy.events import Event, LaplaceEvent, require_positive
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource


class Mechanism:
    """The Gaussian or the Laplace mechanism, as `event` says, for a query of the given sensitivity.

    The sensitivity is in the L2 norm for Gaussian noise and in the L1 norm for Laplace noise. The noise and the
    ledger entry come from the same event, so they cannot disagree.
    """

    def __init__(self, event: Event, sensitivity: float, ledger: Ledger, noise: NoiseSource) -> None:
        require_positive("sensitivity", sensitivity)
        if ledger.secure and not noise.secure:
            raise ValueError("A seeded noise source cannot serve a ledger that claims privacy.")
        self.event = event
        self.scale = event.noise_multiplier * sensitivity
        self._ledger = ledger
        self._noise = noise

    def release(self, name: str, value: ArrayLike, copies: int = 1) -> NDArray[np.float32]:
        """Record the event, and return `value` with noise. `copies` counts peers that do so on the same records."""
        noisy = self._noised(value)
        for _ in range(copies):
            self._ledger.record(name, self.event)
        return noisy

    def release_once(self, name: str, query: Callable[[], ArrayLike]) -> NDArray[np.float32]:
        """Like `release`, but the result is kept in the ledger: asking for `name` again spends nothing."""
        noisy = self._ledger.result(name)
        if noisy is None:
            noisy = self._noised(query())
            self._ledger.record(name, self.event, noisy)
        return noisy

    def _noised(self, value: ArrayLike) -> NDArray[np.float32]:
        exact = np.asarray(value, dtype=np.float64)
        if not np.isfinite(exact).all():
            raise ValueError("A query of bounded sensitivity cannot be NaN or infinite.")
        draw = self._noise.laplace if isinstance(self.event, LaplaceEvent) else self._noise.normal
        # Rounding the 64-bit sum to 32 bits drops the low bits in which floating-point noise betrays its input.
        return np.asarray(exact + draw(self.scale, exact.shape), dtype=np.float32)
