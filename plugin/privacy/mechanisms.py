"""Where noise is added. Whatever comes of private data and claims an ε has passed a `Mechanism`.

The one exception is the steps of the `opacus` arm, whose noise is Opacus's own.
"""

import math
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.devices import sent_to
from lightning_wgt.errors import UsageError, require_positive
from lightning_wgt.privacy.events import Event, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import DrawnAhead, NoiseSource
from lightning_wgt.privacy.pooled_noise import STEPS_IN_A_DEVIATION, NoisePool, Share


class Mechanism:
    """The Gaussian or the Laplace mechanism, as `event` says, for a query of the given sensitivity.

    Guarantee: no result is returned before `ledger` has recorded `event`, and the ledger refuses to overspend. The
    noise and the entry come from the same event, so all results together are private at the ledger's (ε, δ).

    Assumptions: adding or removing one record, or one patient, moves the value by at most `sensitivity`, in the L2
    norm for Gaussian noise and in the L1 norm for Laplace noise. If the event has a `sampling_rate` below 1, the value
    comes from a fresh and secret Poisson sample at that rate. The caller publishes nothing else of the value.

    If the ledger has a pool, a release is collective and its result is the total over the sites. Each adds a part of
    the noise, so the guarantee also assumes that no more sites collude than the pool's terms allow.
    """

    def __init__(self, event: Event, sensitivity: float, ledger: Ledger, noise: NoiseSource) -> None:
        require_positive("sensitivity", sensitivity)
        if ledger.secure and not noise.secure:
            raise ValueError("A seeded noise source cannot serve a ledger that claims privacy.")
        if ledger.pool is not None and isinstance(event, LaplaceEvent):
            raise UsageError("Laplace noise cannot be pooled, since its parts do not add up to it. Use Gaussian noise.")
        self.event = event
        self.scale = event.noise_multiplier * sensitivity
        self._ledger = ledger
        self._noise = noise
        self._ahead: DrawnAhead | None = None

    def draw_ahead(self, size: int, threads: int) -> None:
        """Start on the Gaussian noise for the next release of `size` values. Nothing is spent until that release."""
        if not isinstance(self.event, LaplaceEvent) and not (self._ahead and self._ahead.can_serve(size)):
            self._ahead = DrawnAhead(self._noise, self._scale_to_draw, size, threads)

    def release(self, name: str, value: torch.Tensor, copies: int = 1, *, units: float = math.inf) -> torch.Tensor:
        """Return `value` with noise, in 32 bits and on its device.

        The event is recorded `copies` times, once for each rank with the same records. `units` is a public bound on the
        number of terms in a pooled total, which also covers those ranks' values.
        """
        noisy = self._noised(value)
        for _ in range(copies):
            self._ledger.record(name, self.event)
        if isinstance(noisy, Share):
            largest = units * self.scale / self.event.noise_multiplier
            noisy = self._pool.total(name, noisy, largest=largest, all_devices=copies > 1)
        return sent_to(torch.from_numpy(noisy), value.device)

    def record_once(self, name: str, query: Callable[[], torch.Tensor]) -> None:
        """The part of `release_once` that needs no peer, and may be refused."""
        if self._ledger.result(name) is None:
            self._ledger.record(name, self.event, self._noised(query()))

    def release_once(self, name: str, query: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Like `release`, but the result comes from the ledger, on the CPU. Asking for `name` again spends nothing."""
        self.record_once(name, query)
        noisy = self._ledger.result(name)
        assert noisy is not None
        if isinstance(noisy, Share):
            # If a stored share met new noise from another site, the mean of the totals would hold less and less of it.
            self._ledger.bind(name, partners := self._pool.partners_of(noisy))
            noisy = self._pool.total(f"{name} among {partners}", noisy)
        return torch.from_numpy(noisy)

    @property
    def _scale_to_draw(self) -> float:
        """A share for a pool is measured in deviations of its noise."""
        return self.scale if self._ledger.pool is None else 1.0

    @property
    def _pool(self) -> NoisePool:
        assert self._ledger.pool is not None
        return self._ledger.pool

    def _noised(self, value: torch.Tensor) -> NDArray[np.float32] | Share:
        exact = value.detach().cpu().numpy()
        if not np.isfinite(exact).all():
            raise ValueError("A query of bounded sensitivity cannot be NaN or infinite.")
        pool, flat = self._ledger.pool, exact.reshape(-1)
        deviation = 1.0 if pool is None else pool.terms.deviation(self.scale)
        noisy = np.empty(exact.size, dtype=np.float32 if pool is None else np.int64)
        for place, noise in self._draws(exact.size):
            part = flat[place].astype(np.float64)
            # Rounding the 64-bit sum to 32 bits drops the low bits in which floating-point noise betrays its input.
            noisy[place] = part + noise if pool is None else np.rint((part / deviation + noise) * STEPS_IN_A_DEVIATION)
        shaped: Any = noisy.reshape(exact.shape)
        return shaped if pool is None else Share(shaped, deviation, secrets.token_hex(16))

    def _draws(self, size: int) -> Iterable[tuple[slice, NDArray[np.float64]]]:
        """Noise for every place, which nothing has used."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead.can_serve(size):
            return ahead.take()
        draw = self._noise.laplace if isinstance(self.event, LaplaceEvent) else self._noise.normal
        return [(slice(None), draw(self._scale_to_draw, (size,)))]
