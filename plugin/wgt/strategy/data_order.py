"""Making a resumed run see the batches and the random numbers that the uninterrupted run would have seen."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_wgt.randomness import random_state, set_random_state


class DataOrder:
    """Lightning saves no random state, and restarts a half-finished epoch from its first batch."""

    def __init__(self) -> None:
        self._generators: list[torch.Generator] = []
        self._before_iter = self._after_iter = self._capture()
        self._saved: dict[str, Any] | None = None
        self._opening = False

    def state(self) -> dict[str, Any]:
        return {"before_iter": self._before_iter, "after_iter": self._after_iter, "now": self._capture()}

    def resume_from(self, saved: dict[str, Any]) -> None:
        self._saved = saved

    def before_opening(self, loader: Any) -> None:
        """Note the random state for each training loader. Lightning opens the first iterator long before its epoch."""
        own = (getattr(owner, "generator", None) for owner in (loader, getattr(loader, "sampler", None)))
        self._generators = self._generators if self._opening else []
        self._generators += [generator for generator in own if isinstance(generator, torch.Generator)]
        self._before_iter, self._opening = self._capture(), True

    def start_epoch(self, start: Callable[[Any], None], fetcher: Any, epoch: int, batches_done: int) -> None:
        """Call Lightning's `start`, which opens the iterator unless this is the first epoch or the run has resumed."""
        saved, self._saved, self._opening = self._saved, None, False
        if saved is not None and batches_done:
            self._replay(saved, fetcher, batches_done)
            start(fetcher)
            self._restore(saved["now"])
            return
        if saved is not None:
            self._restore(saved["now"])
        if saved is not None or epoch:
            self._before_iter = self._capture()
        if saved is not None and not _resumes_itself(fetcher):
            iter(fetcher)
        start(fetcher)
        self._after_iter = self._capture()

    def _replay(self, saved: dict[str, Any], fetcher: Any, batches_done: int) -> None:
        self._before_iter, self._after_iter = saved["before_iter"], saved["after_iter"]
        if _resumes_itself(fetcher) or batches_done == fetcher.length:
            return
        self._restore(self._before_iter)
        iter(fetcher)
        self._restore(self._after_iter)
        for _ in range(batches_done):
            next(fetcher, None)
        fetcher.fetched -= batches_done  # `start` counts them again.

    def _capture(self) -> dict[str, Any]:
        return random_state() | {"loaders": [generator.get_state() for generator in self._generators]}

    def _restore(self, state: dict[str, Any]) -> None:
        set_random_state(state)
        for generator, saved in zip(self._generators, state.get("loaders", ()), strict=False):
            generator.set_state(saved)


def _resumes_itself(fetcher: Any) -> bool:
    return not hasattr(fetcher, "prefetch_batches") or all(
        hasattr(loader, "load_state_dict") for loader in fetcher.combined_loader.flattened
    )
