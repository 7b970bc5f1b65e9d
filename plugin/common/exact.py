"""Matrix products without rounding, so that a row's result does not depend on which other rows there are.

An ordinary product adds up in an order that depends on the row's position. Removing one private image moves all later
ones, and at a tie their votes could all flip, which would pass any sensitivity.
"""

import torch

_BITS_OF_A_DOUBLE = 53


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
