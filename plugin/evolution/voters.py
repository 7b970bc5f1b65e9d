"""The only code of Private Evolution that holds private images. Nothing leaves it without noise."""

from collections.abc import Callable

import numpy as np
import torch

from lightning_wgt._progress import progress
from lightning_wgt.data.images import ImageSet, groups_of
from lightning_wgt.evolution.embedders import Embedder
from lightning_wgt.evolution.queries import Query
from lightning_wgt.privacy.events import Event, LaplaceEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.mechanisms import Mechanism
from lightning_wgt.privacy.noise import NoiseSource

_ROWS_AT_A_TIME = 8192


class Voters:
    """A patient's images share the weight 1, so whatever bounds one image's term bounds the whole patient's."""

    def __init__(
        self, images: ImageSet, view_named: Callable[[str], Embedder], ledger: Ledger, noise: NoiseSource
    ) -> None:
        self._images, self._view_named, self._ledger, self._noise = images, view_named, ledger, noise
        self._members = [
            torch.from_numpy(np.flatnonzero(images.labels == label)) for label in range(len(images.classes))
        ]
        self._weights = torch.ones(len(images), dtype=torch.float64)
        if (groups := groups_of(images)) is not None:
            _, patient, sizes = np.unique(groups, return_inverse=True, return_counts=True)
            self._weights = torch.from_numpy(1 / sizes[patient])
        self._view: tuple[str, torch.Tensor] | None = None

    def answer(self, name: str, query: Query, event: Event) -> torch.Tensor:
        """The noisy sums, joined. A name that the ledger knows gets its stored answer and spends nothing."""
        if not (isinstance(event, LaplaceEvent) or event.sampling_rate == 1):
            raise ValueError("Every image votes, so the event cannot claim sampling.")
        sensitivity = query.sensitivity(l1=isinstance(event, LaplaceEvent))
        mechanism = Mechanism(event, sensitivity, self._ledger, self._noise)
        return torch.from_numpy(mechanism.release_once(name, lambda: self._exact_sums(query).numpy()))

    def _exact_sums(self, query: Query) -> torch.Tensor:
        rows = self._rows(query.view)
        sums = []
        for group, members in enumerate(self._members):
            total = torch.zeros(query.shape(group), dtype=torch.float64)
            for chunk in members.split(_ROWS_AT_A_TIME) if len(members) else ():
                total += query.total(group, rows[chunk], self._weights[chunk])
            sums.append(total.flatten())
        return torch.stack(sums).sum(dim=0) if query.pooled else torch.cat(sums)

    def _rows(self, view: str) -> torch.Tensor:
        """One view is kept at a time. The images themselves stream past."""
        if view == "nothing":
            return torch.zeros(len(self._images), 1)
        if self._view is None or self._view[0] != view:
            self._view = None
            embed = self._view_named(view)
            rows = torch.empty(len(self._images), embed(torch.zeros(2, *self._images.image_shape)).shape[1])
            start = 0
            for batch in progress(self._images.batches(), "Embedding private images"):
                rows[start : start + len(batch)] = embed(batch)
                start += len(batch)
            self._view = (view, rows)
        return self._view[1]
