"""Nearest neighbours at about the cost of the matrix product."""

import torch

_SCORES_IN_A_TILE = 2**20


def nearest(rows: torch.Tensor, candidates: torch.Tensor, k: int = 1) -> torch.Tensor:
    """The indices (rows, k) of each row's `k` nearest candidates, all different."""
    centre = candidates.mean(dim=0)  # Far from the origin, the expansion below would cancel badly.
    candidates = candidates - centre
    half_norms = candidates.square().sum(dim=1) / 2
    tile = max(256, _SCORES_IN_A_TILE // len(candidates))
    scores = torch.empty(min(tile, len(rows)), len(candidates))
    found = torch.empty(len(rows), k, dtype=torch.int64)
    for start in range(0, len(rows), tile):
        part = rows[start : start + tile] - centre
        distances = torch.addmm(half_norms, part, candidates.T, alpha=-1, out=scores[: len(part)])
        if k == 1:  # NumPy's argmin is vectorised, and torch's is not.
            found[start : start + tile, 0] = torch.from_numpy(distances.numpy().argmin(axis=1))
        else:
            found[start : start + tile] = distances.topk(k, largest=False, sorted=False).indices
    return found
