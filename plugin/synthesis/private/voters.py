"""The private images answer queries here. Nothing leaves this module without noise and an entry in the ledger."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch

from lightning_wgt.data.images import ImageSet, batches_with_progress, patients_of
from lightning_wgt.devices import widest_float
from lightning_wgt.errors import BudgetExceededError, UsageError
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Event, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.secret_seeds import generators_in, secretly_seeded
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.classes import evolving_classes, memberships
from lightning_wgt.synthesis.private.slopes import as_seen_by, require_fit_for_the_targets
from lightning_wgt.synthesis.private.sums import Sums
from lightning_wgt.synthesis.queries import FINDINGS, Query, SlopeVotes, TargetVotes
from lightning_wgt.synthesis.spaces.embedders import Embedder, OwnEmbedder
from lightning_wgt.synthesis.spaces.networks import PublicNetwork

_CPU = torch.device("cpu")


class Voters:
    """Holds the private images and their embeddings, and answers queries about them with noise.

    Guarantee: all answers together are differentially private at the ledger's budget, for adding or removing one
    image, or one patient if the images have patients. That holds for any queries, also those of a dishonest peer.

    Assumptions: the embeddings that `view_named` gives were not fitted to these images, and carry nothing from one
    image to another. The class names and the image shape are public.

    A patient's sum is clipped to the query's sensitivity. With `average_patients`, which caches of format 1 need,
    their m images weigh 1/m each instead, which keeps the same bound.

    A multi-label image has one term in each of its classes. Their sum is clipped as a patient's is, and where there are
    patients it is a part of theirs.
    """

    def __init__(
        self,
        images: ImageSet,
        view_named: Callable[[str], Embedder],
        ledger: Ledger,
        noise: NoiseSource,
        *,
        average_patients: bool = False,
        device: torch.device = _CPU,
    ) -> None:
        self._device = device if widest_float(device) == torch.float64 else _CPU  # Exact products need 64 bits.
        self._images, self._view_named, self._ledger, self._noise = images, view_named, ledger, noise
        indices, labels = memberships(images)
        self._indices, self._labels = torch.from_numpy(indices), torch.tensor(labels)
        patients = patients_of(images)
        # Whoever may have several terms needs an owner here, so that they are clipped together.
        owners = np.unique(patients, return_inverse=True)[1][indices] if patients is not None else indices
        self._owners = torch.from_numpy(owners) if patients is not None or not images.task.one_class_each else None
        self._average_patients = average_patients
        self._columns = {"nothing": 1, FINDINGS: len(evolving_classes(images))}
        self._view: tuple[str, torch.Tensor] | None = None

    def answer(self, name: str, query: Query, event: Event) -> torch.Tensor:
        """The classes' noisy sums as one vector. A name in the ledger gets its stored answer and spends nothing.

        Under pooled noise this is collective, and gives the total over the sites.
        """
        return self._mechanism(name, query, event).release_once(name, self._exact(query, event))

    def prepare(self, name: str, query: Query, event: Event) -> None:
        """Store the answer in the ledger, without the peers. `answer` then has nothing left to refuse."""
        self._mechanism(name, query, event).record_once(name, self._exact(query, event))

    def _exact(self, query: Query, event: Event) -> Callable[[], torch.Tensor]:
        return lambda: self._exact_sums(query, l1=isinstance(event, LaplaceEvent))

    def _mechanism(self, name: str, query: Query, event: Event) -> Mechanism:
        """Whatever is wrong with the query or the event is refused here, before a private image is read."""
        l1 = isinstance(event, LaplaceEvent)
        if not (isinstance(event, LaplaceEvent) or event.sampling_rate == 1):
            raise UsageError("Every image votes, so the event cannot claim sampling.")
        mechanism = Mechanism(event, query.sensitivity(l1=l1), self._ledger, self._noise)
        query.require_fit(len(evolving_classes(self._images)), self._columns_of(query.view))
        require_fit_for_the_targets(query, self._images, self._columns_of(query.view))
        if self._ledger.result(name) is None and not self._fits(event):
            raise BudgetExceededError(
                f"{name!r} would take the run past its budget of epsilon={self._ledger.budget.epsilon:g}. Nothing was "
                "released. A new run needs a budget of its own."
            )
        return mechanism

    def _fits(self, event: Event) -> bool:
        """The accountant would run out of memory on far too little noise, so the event must first fit on its own."""
        budget = self._ledger.budget
        is_laplace = isinstance(event, LaplaceEvent)
        most = budget.epsilon - 2 * math.log1p(-budget.delta) if is_laplace else gaussian_mu(budget)
        return 1 / event.noise_multiplier <= 1.001 * most and self._ledger.fits(event)

    def _exact_sums(self, query: Query, *, l1: bool = False) -> torch.Tensor:
        device, rows = self._device, self._rows(query.view)
        if isinstance(query, SlopeVotes | TargetVotes):  # These read masks or numbers, which lie on the host.
            rows = as_seen_by(query, rows.cpu(), self._images)
        sums = Sums(query.on(device), rows.to(device), self._labels.to(device))
        owners = None if self._owners is None else self._owners.to(device)
        with nullcontext() if device == _CPU else device:  # New tensors are then made there.
            if owners is None:
                return sums.weighted(torch.ones(len(self._labels), dtype=torch.float64))
            if self._average_patients:
                return sums.weighted(1 / owners.bincount().double()[owners])
            return sums.clipped(owners, l1=l1)

    def _columns_of(self, view: str) -> int:
        if view not in self._columns:
            with seeded(0):
                self._columns[view] = self._view_named(view)(torch.zeros(2, *self._images.image_shape)).shape[1]
        return self._columns[view]

    def _rows(self, view: str) -> torch.Tensor:
        """The embedding in `view` for each term. To save memory, only the last view is kept, and no pixels are."""
        if view == "nothing":
            return torch.zeros(len(self._labels), 1)
        if view == FINDINGS:
            labels = torch.zeros(len(self._images), self._columns[view])
            return labels.index_put_((self._indices, self._labels), torch.ones(()))[self._indices]
        if self._view is None or self._view[0] != view:
            self._view = None
            embedder = self._view_named(view)
            embed = embedder.one_by_one if isinstance(embedder, OwnEmbedder) else embedder
            embed = embedder.on_device if isinstance(embedder, PublicNetwork) else embed
            rows, start = torch.empty(len(self._images), self._columns_of(view), device=self._device), 0
            with secretly_seeded(self._noise.for_purpose(1).key(), generators_in(embedder)):
                for batch in batches_with_progress(self._images, "Embedding private images"):
                    rows[start : start + len(batch)].copy_(embed(batch))
                    start += len(batch)
            self._view = (view, rows if self._images.task.one_class_each else rows[self._indices])
        return self._view[1]
