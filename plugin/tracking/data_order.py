"""Making a resumed run see the batches and the random numbers that the uninterrupted run would have seen."""

from collections.abc import Callable
from typing import Any

from lightning_wgt._randomness import random_state, set_random_state


class DataOrder:
    """Lightning saves no random state, and restarts a half-finished epoch from its first batch."""

    def __init__(self) -> None:
        self._before_iter = self._after_iter = random_state()
        self._saved: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"before_iter": self._before_iter, "after_iter": self._after_iter, "now": random_state()}

    def resume_from(self, saved: dict[str, Any]) -> None:
        self._saved = saved

    def start_epoch(self, start: Callable[[Any], None], fetcher: Any, batches_done: int) -> None:
        """Call Lightning's `start`, which opens the epoch's iterator unless the run was just resumed."""
        saved, self._saved = self._saved, None
        if saved is not None and batches_done:
            self._replay(saved, fetcher, batches_done)
            start(fetcher)
            set_random_state(saved["now"])
            return
        if saved is not None:
            set_random_state(saved["now"])
        self._before_iter = random_state()
        if saved is not None and not _resumes_itself(fetcher):
            iter(fetcher)
        start(fetcher)
        self._after_iter = random_state()

    def _replay(self, saved: dict[str, Any], fetcher: Any, batches_done: int) -> None:
        self._before_iter, self._after_iter = saved["before_iter"], saved["after_iter"]
        if _resumes_itself(fetcher) or batches_done == fetcher.length:
            return
        set_random_state(self._before_iter)
        iter(fetcher)
        set_random_state(self._after_iter)
        for _ in range(batches_done):
            next(fetcher, None)
        fetcher.fetched -= batches_done  # `start` counts them again.


def _resumes_itself(fetcher: Any) -> bool:
    return not hasattr(fetcher, "prefetch_batches") or all(
        hasattr(loader, "load_state_dict") for loader in fetcher.combined_loader.flattened
    )
