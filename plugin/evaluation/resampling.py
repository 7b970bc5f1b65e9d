"""95% intervals from resampling patients. A patient's images are alike, so they are drawn together."""

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.tasks.scores import wilson

Scores = dict[tuple[str | None, str], float]
"""By the name of a class, or None for all classes, and that of a score. A score that has no images is NaN."""
Scorer = Callable[[torch.Tensor], Scores]
"""From the indices of some records, which may repeat."""
_FEWEST_DRAWS, _MOST_DRAWS, _VALUES_TO_DRAW = 200, 500, 10**7


def with_intervals(scorer: Scorer, rows: NDArray[np.int64], patients: NDArray[Any], shares: Collection[str]) -> Any:
    """The scores of these `rows` as `results.json` holds them. `shares` names those that lie between 0 and 1."""
    units = np.unique(patients[rows], return_inverse=True)[1]
    count, generator, scores = int(units.max()) + 1, np.random.default_rng(0), scorer(torch.from_numpy(rows))
    classes = len({name for name, _ in scores})
    draws = [
        list(scorer(torch.from_numpy(rows.repeat(generator.multinomial(count, [1 / count] * count)[units]))).values())
        for _ in range(min(max(_VALUES_TO_DRAW // (classes * (len(rows) + 2000)), _FEWEST_DRAWS), _MOST_DRAWS))
    ]
    with warnings.catch_warnings(action="ignore"):
        ends = np.nanquantile(draws, [0.025, 0.975], axis=0).T.tolist()
    found: dict[str | None, dict[str, Any]] = {}
    for ((name, score), value), (low, high) in zip(scores.items(), ends, strict=True):
        own = found.setdefault(name, {"intervals": {}})
        own[score] = None if math.isnan(value) else value
        if own[score] is not None and score in shares and not low < high:
            # Every draw of a perfect result is perfect too, however few patients it rests on.
            low, high = wilson(min(max(value, 0), 1), _behind(scorer, rows, units, name, score)).interval
        if own[score] is not None and not math.isnan(low):
            own["intervals"][score] = [min(low, value), max(high, value)]
    return {"images": len(rows), "patients": count} | found.pop(None) | {"by_class": found}


def _behind(scorer: Any, rows: NDArray[np.int64], units: NDArray[np.int64], name: str | None, score: str) -> int:
    """The number of patients that a score rests on."""
    return max(len(np.unique(units[scorer.counts_for(name, score)[rows]])), 1)
