"""Where noise is added. Whatever comes of private data and claims an ε has passed a `Mechanism`.

The one exception is the steps of the `opacus` arm, whose noise is Opacus's own.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightning_wgt.privacy.events import Event, LaplaceEvent, require_positive
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource


class Mechanism:
    """The Gaussian or the Laplace mechanism, as `event` says, for a query of the given sensitivity.

    Guarantee: no result is returned before `ledger` has recorded `event`, and the ledger refuses to overspend. The
    noise and the entry come from the same event, so all results together are private at the ledger's (ε, δ).

    Assumptions: adding or removing one record, or one patient, moves the value by at most `sensitivity`, in the L2
    norm for Gaussian noise and in the L1 norm for Laplace noise. If the event has a `sampling_rate` below 1, the value
    comes from a fresh and secret Poisson sample at that rate. The caller publishes nothing else of the value.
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
        """Return `value` with noise. The event is recorded `copies` times, once for each rank with the same records."""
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
