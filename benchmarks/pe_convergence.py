"""The experiments of González, Fanti and Ramdas on count votes: the error against rounds, n, population and start.

`points` measures W₁ on a quarter disc. `images` measures the Fréchet distance of cosine coefficients with Glyphs.
"""

import argparse
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ot
import torch
from matplotlib.figure import Figure
from torchmetrics.image.fid import _compute_fid

from lightning_wgt import Gaussian, Glyphs, Notice, read_images
from lightning_wgt.data.images import ImageSet
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.randomness import seeded
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.counts import CountEngine, CountPlan
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.private.voters import Voters
from lightning_wgt.synthesis.spaces.basis import Basis


class Result(NamedTuple):
    error: float
    plan: CountPlan
    stray_error: float = 0.0
    """The mean distance of the population to the disc, which is a lower bound on W₁."""


Trial = Callable[..., Result]


def evolve(private: ImageSet, budget: Budget, seed: int, **options: Any) -> CountEngine:
    """The product's own loop. The theory is about the last population, which a release would round and enlarge."""
    method = Method.of({"votes": "counts", **options})
    candidates = CandidateSource(
        method.generator, method.embedder, private.classes, private.image_shape, torch.device("cpu")
    )
    voters = Voters(private, candidates.view_named, Ledger(budget, secure=False), NoiseSource(seed))
    queries = NoisyQueries(voters.answer, budget, method.noise, len(private.classes))
    with seeded(seed):
        evolution = CountEngine(method, candidates, queries, queries.class_counts(), lambda name, make: make())
        for _ in evolution.rounds():
            pass
    return evolution


def quarter_disc(seed: int, n: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    radius, angle = np.sqrt(generator.random(n)) / 2, generator.random(n) * math.pi / 2
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype(np.float32)


def distance_in_radii(points: np.ndarray, population: np.ndarray) -> float:
    return 2 * float(
        ot.emd2([], [], ot.dist(points.astype(float), population.astype(float), "euclidean"), numItermax=10**8)
    )


def on_the_quarter_disc(seed: int, n: int = 1000, start: float = 1.0, **options: Any) -> Result:
    """The disc has radius 1/2 in the unit square, and W₁ is given in radii. `start` = 1 is the far corner."""
    points = quarter_disc(seed, n)
    private = ImageSet(points.reshape(n, 1, 1, 2), np.zeros(n), ["all"])
    evolution = evolve(
        private, Budget(1, 1e-4), seed, generator=Gaussian(torch.full((2,), start)), embedder="pixels", **options
    )
    population = evolution.populations[0].flatten(1).double().numpy()
    stray = 2 * np.mean((np.hypot(*population.T) - 0.5).clip(0))
    return Result(distance_in_radii(points, population), evolution.plan, stray)


def on_images(source: str) -> Trial:
    """One class is enough, as classes evolve apart."""
    images = read_images(source)
    pool, basis = np.flatnonzero(images.labels == 3), Basis(images.image_shape, 32)

    def moments(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = basis.low(batch).double()
        return rows.mean(dim=0), rows.T.cov()

    real = moments(images.take(pool))

    def trial(seed: int, n: int = 2000, **options: Any) -> Result:
        private = ImageSet(
            images.take(np.random.default_rng(seed).permutation(pool)[:n]).numpy(), np.zeros(n), images.classes[3:4]
        )
        evolution = evolve(private, Budget(1, 1e-5), seed, generator=Glyphs(), **options)
        return Result(float(_compute_fid(*real, *moments(evolution.draw(0, 1500).images))), evolution.plan)

    return trial


def curve(axes: Any, trial: Trial, runs: int, name: str, values: Sequence[float], label: str, **fixed: Any) -> None:
    errors = [np.mean([trial(seed, **{name: value}, **fixed)[0] for seed in range(runs)]) for value in values]
    if name == "n":
        label += f", slope {np.polyfit(np.log(values), np.log(errors), 1)[0]:.2f}"
    axes.plot(values, errors, marker="o", label=label)
    axes.set(xlabel=name, xscale="linear" if name == "start" else "log", yscale="log")
    for which in ("major", "minor"):
        getattr(axes.yaxis, f"set_{which}_formatter")(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "1235" else "")
    axes.legend(frameon=False, fontsize=8)
    print(name, label, {value: round(float(error), 3) for value, error in zip(values, errors, strict=True)}, flush=True)


def mark(axes: Any, default: float) -> None:
    axes.axvline(default, color="grey", linestyle=":", label="default rule")
    axes.legend(frameon=False, fontsize=8)
    print("  default", default)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("digits", help="MNIST, for the experiments on images")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--plot", type=Path, default=Path("pe-convergence.png"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", Notice)
    torch.set_num_threads(1)
    figure = Figure(figsize=(11, 6), dpi=100, layout="constrained")
    by_rounds, by_n, by_population, by_start, images_by_rounds, images_by_n = figure.subplots(2, 3).flatten()

    trial, runs = on_the_quarter_disc, options.runs
    plan = trial(0)[1]
    for label, scales in (
        ("all scales", None),
        ("finest scale only", [min(plan.scales)]),
        ("coarsest only", [max(plan.scales)]),
    ):
        fixed = {"scales": scales and scales * len(plan.scales), "population": plan.populations[0]}
        curve(by_rounds, trial, runs, "rounds", [2, 4, 7, 14, 28, 100, 400], label, **fixed)
        curve(by_start, trial, runs, "start", [0.2, 0.4, 0.6, 0.8, 1.0], f"{label}, 3 rounds", rounds=3, **fixed)
    mark(by_rounds, plan.rounds)
    curve(by_n, trial, runs, "n", [250, 1000, 4000, 16000], "default rules")
    curve(by_population, trial, runs, "population", [2, 4, 10, 30, 200, 1000], "n = 1000")
    mark(by_population, plan.populations[0])
    for axes in (by_rounds, by_n, by_population, by_start):
        axes.set(ylabel="W₁ on the quarter disc")

    trial, runs = on_images(options.digits), max(1, options.runs // 2)
    curve(images_by_rounds, trial, runs, "rounds", [1, 3, 8, 15, 30, 80], "n = 2000")
    mark(images_by_rounds, trial(0)[1].rounds)
    curve(images_by_n, trial, runs, "n", [100, 400, 1500, 6000], "default rounds")
    curve(images_by_n, trial, runs, "n", [100, 400, 1500, 6000], "20 rounds", rounds=20)
    for axes in (images_by_rounds, images_by_n):
        axes.set(ylabel="Fréchet distance on digits")
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
