"""How fast W₁ falls with n under count votes, with the choices of González, Fanti and Ramdas.

The data is a quarter disc in the plane, where their theorem gives the slope −1/2, up to logarithms.
"""

import argparse
import math
import warnings
from typing import Any
from unittest.mock import patch

import numpy as np
import ot
import torch
from pe_convergence import distance_in_radii, on_the_quarter_disc, quarter_disc

from lightning_wgt import Notice
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget
from lightning_wgt.synthesis import counts


def by_network_simplex(noisy: torch.Tensor, total: float, points: torch.Tensor) -> torch.Tensor:
    """The product's bounded-Lipschitz projection, as a transport problem that POT solves for thousands of points.

    Each negative count is filled from the positive ones at the least cost. What is left of those is the projection,
    up to its total.
    """
    givers, takers = np.flatnonzero(noisy > 0), np.flatnonzero(noisy < 0)
    given, wanted = noisy[givers].double().numpy(), -noisy[takers].double().numpy()
    if given.sum() <= wanted.sum():
        return torch.zeros_like(noisy)
    costs = np.pad(torch.cdist(points[givers].double(), points[takers].double()).numpy(), ((0, 0), (0, 1)))
    plan = ot.emd(given, np.append(wanted, given.sum() - wanted.sum()), costs, numItermax=10**8)
    return torch.zeros_like(noisy).index_put((torch.tensor(givers),), torch.tensor(plan[:, -1]).float())


def theory(n: int) -> dict[str, Any]:
    """About ln(nε) rounds, and the theorem's population, which grows like nε. The scales are its own anyway."""
    rounds = round(math.log(n))
    noise = math.sqrt(rounds) / gaussian_mu(Budget(1, 1e-4)) / n
    return {
        "rounds": rounds,
        "population": max(round(1 / noise / math.sqrt(2 * math.ceil(-math.log2(noise) / 2) + 1)), 4),
    }


def slope(sizes: list[int], errors: list[Any]) -> float:
    return float(np.polyfit(np.log(sizes), np.log(errors), 1)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[125, 500, 2000, 8000, 32000])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--projections", nargs="*", default=["bounded_lipschitz", "simplex"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", Notice)
    torch.set_num_threads(1)
    # As many of the private points as the population has, without any noise, show what its size alone costs.
    samples = [[quarter_disc(seed, n) for seed in range(options.runs)] for n in options.sizes]
    errors = [
        np.mean([distance_in_radii(own, own[: theory(len(own))["population"]]) for own in runs]) for runs in samples
    ]
    print("populations:", [theory(n)["population"] for n in options.sizes])
    print(f"real points: W₁ = {np.round(errors, 4).tolist()}, slope {slope(options.sizes, errors):.2f}", flush=True)
    for projection in options.projections:
        with patch.object(counts, "by_bounded_lipschitz", by_network_simplex):
            trials = [
                [on_the_quarter_disc(seed, n, projection=projection, **theory(n)) for seed in range(options.runs)]
                for n in options.sizes
            ]
        errors = [np.mean([trial.error for trial in own]) for own in trials]
        for n, error, own in zip(options.sizes, errors, trials, strict=True):
            stray = np.mean([trial.stray_error for trial in own])
            print(f"{projection}, n = {n}: W₁ = {error:.4f}, of which at least {stray:.4f} lies outside the disc")
        print(f"{projection}: slope {slope(options.sizes, errors):.2f}", flush=True)


if __name__ == "__main__":
    main()
