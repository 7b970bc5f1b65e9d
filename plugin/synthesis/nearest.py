"""Matrix products without rounding, so that a row's result does not depend on which other rows there are.

An ordinary product adds up in an order that depends on the row's position. Removing one private image moves all later
ones, and at a tie their votes could all flip, which would pass any sensitivity.
"""

import torch

_BITS_OF_A_DOUBLE = 53
_SCORES_IN_A_TILE = {"cpu": 2**19, "other": 2**26}


def on_grid(rows: torch.Tensor) -> torch.Tensor:
    """Each row in 64 bits, rounded to a step of about a millionth of its largest entry. What is not finite becomes 0.

    The step is a power of two, and so coarse that the inner product of two such rows is exact in any order of adding.
    """
    rows = rows.float().nan_to_num(0.0, 0.0, 0.0)
    bits = (_BITS_OF_A_DOUBLE - rows.shape[1].bit_length()) // 2
    largest = rows.abs().amax(dim=1, keepdim=True).double().clamp_min(1e-50)
    step = largest / largest.frexp().mantissa / 2**bits
    return rows.double().div_(step).round_().mul_(step)


def exact_product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return on_grid(rows) @ on_grid(matrix.T).T


def nearest(rows: torch.Tensor, candidates: torch.Tensor, k: int = 1) -> torch.Tensor:
    """The indices (rows, k) of each row's `k` nearest candidates, all different. No row affects another's."""
    found = rows.new_zeros(len(rows), k, dtype=torch.int64)
    if len(candidates) == 1:
        return found
    centre = candidates.mean(dim=0)  # Far from the origin, the expansion below would cancel badly.
    candidates = on_grid(candidates - centre)
    half_norms = candidates.square().sum(dim=1) / 2
    tile = max(256, _SCORES_IN_A_TILE["cpu" if rows.is_cpu else "other"] // max(candidates.shape))
    scores = candidates.new_empty(min(tile, len(rows)), len(candidates))
    for start in range(0, len(rows), tile):
        part = on_grid(rows[start : start + tile] - centre)
        # `addmm` would mix the norms into the sum, which would then no longer be exact.
        closeness = torch.mm(part, candidates.T, out=scores[: len(part)]).sub_(half_norms)
        if not closeness.is_cpu:  # How `topk` breaks a tie on a GPU depends on the number of rows.
            for place in range(k):
                found[start : start + tile, place] = best = closeness.argmax(dim=1)
                closeness.scatter_(1, best[:, None], -torch.inf)
        elif k == 1:  # NumPy's argmax is vectorised, and torch's is not.
            found[start : start + tile, 0] = torch.from_numpy(closeness.numpy().argmax(axis=1))
        else:
            found[start : start + tile] = closeness.topk(k, sorted=False).indices
    return found
