"""Nearest neighbours by a matrix product."""

import torch

from lightning_wgt.common.exact import on_grid

_SCORES_IN_A_TILE = 2**19


def nearest(rows: torch.Tensor, candidates: torch.Tensor, k: int = 1) -> torch.Tensor:
    """The indices (rows, k) of each row's `k` nearest candidates, all different. No row affects another's."""
    found = torch.zeros(len(rows), k, dtype=torch.int64)
    if len(candidates) == 1:
        return found
    centre = candidates.mean(dim=0)  # Far from the origin, the expansion below would cancel badly.
    candidates = on_grid(candidates - centre)
    half_norms = candidates.square().sum(dim=1) / 2
    tile = max(256, _SCORES_IN_A_TILE // max(candidates.shape))
    scores = candidates.new_empty(min(tile, len(rows)), len(candidates))
    for start in range(0, len(rows), tile):
        part = on_grid(rows[start : start + tile] - centre)
        # `addmm` would mix the norms into the sum, which would then no longer be exact.
        closeness = torch.mm(part, candidates.T, out=scores[: len(part)]).sub_(half_norms)
        if k == 1:  # NumPy's argmax is vectorised, and torch's is not.
            found[start : start + tile, 0] = torch.from_numpy(closeness.numpy().argmax(axis=1))
        else:
            found[start : start + tile] = closeness.topk(k, sorted=False).indices
    return found
