"""Where noise is added. Whatever comes of private data and claims an ε has passed a `Mechanism`.

The one exception is the steps of the `opacus` arm, whose noise is Opacus's own.
"""

import math
import secrets
from collections.abc import Callable

import torch

from lightning_wgt.devices import large_zeros, sent_to, widest_float
from lightning_wgt.errors import UsageError, require_positive
from lightning_wgt.privacy.events import Event, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.pooled_noise import STEPS_IN_A_DEVIATION, NoisePool, Share

_BITS_BELOW_THE_NOISE = 24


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

    def release(
        self, name: str, value: torch.Tensor, copies: int = 1, *, units: float = math.inf, reuses_memory: bool = False
    ) -> torch.Tensor:
        """Return `value` with noise, in 32 bits and on its device.

        The event is recorded `copies` times, once for each rank with the same records. `units` is a public bound on the
        number of terms in a pooled total, which also covers those ranks' values. With `reuses_memory`, the result may
        overwrite `value`.
        """
        _require_finite(value)
        for _ in range(copies):
            self._ledger.record(name, self.event)
        if isinstance(noisy := self._noised(value, reuses_memory), Share):
            largest = units * self.scale / self.event.noise_multiplier
            noisy = torch.from_numpy(self._pool.total(name, noisy, largest=largest, all_devices=copies > 1))
        return sent_to(noisy, value.device)

    def record_once(self, name: str, query: Callable[[], torch.Tensor]) -> None:
        """The part of `release_once` that needs no peer, and may be refused."""
        if self._ledger.result(name) is None:
            _require_finite((value := query()).sum().cpu())  # The ledger needs the result on the host in any case.
            noisy = self._noised(value)
            self._ledger.record(name, self.event, noisy if isinstance(noisy, Share) else noisy.cpu().numpy())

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
    def _pool(self) -> NoisePool:
        assert self._ledger.pool is not None
        return self._ledger.pool

    def _noised(self, value: torch.Tensor, reuses_memory: bool = False) -> torch.Tensor | Share:
        """The sum is formed in 64 bits and rounded to a grid, since its lowest bits would betray the exact value."""
        device = value.device if widest_float(value.device) == torch.float64 else torch.device("cpu")
        exact, pool = value.detach().flatten().to(device), self._ledger.pool
        if pool is None:
            deviation, step = self.scale, 2.0 ** (math.floor(math.log2(self.scale)) - _BITS_BELOW_THE_NOISE)
        else:
            deviation = pool.terms.deviation(self.scale)
            step = deviation / STEPS_IN_A_DEVIATION
        draw = self._noise.laplace if isinstance(self.event, LaplaceEvent) else self._noise.normal
        dtype, start = torch.float32 if pool is None else torch.int64, 0
        noisy = exact if reuses_memory and exact.dtype == dtype else large_zeros(len(exact), device, dtype)
        for steps in draw(deviation / step, len(exact), device):
            place = slice(start, start := start + len(steps))
            steps.add_(exact[place].double(), alpha=1 / step).round_()
            noisy[place] = steps.mul_(step) if pool is None else steps
        noisy = noisy.view(value.shape)
        return noisy if pool is None else Share(noisy.cpu().numpy(), deviation, secrets.token_hex(16))


def _require_finite(value: torch.Tensor) -> None:
    """It could only be a fault of ours. Asking a device would make the host wait, so the CPU alone is asked."""
    if value.is_cpu and not value.sum().isfinite():
        raise ValueError("A query of bounded sensitivity cannot be NaN or infinite.")
