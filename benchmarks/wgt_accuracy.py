"""Test accuracy of WGT's default settings beside all-reduce, with all-reduce's own hyper-parameters.

Eight agents run in the simulator, which runs the strategy's update code. All-reduce takes the mean gradient of the
same eight batches, which is what DDP computes.
"""

import argparse
import itertools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from lightning_wgt import Simulator, read_images
from lightning_wgt.comparison.training import accuracy
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.models.networks import small_cnn

AGENTS, BATCH = 8, 32
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 1e-3, fused=True),
}
METHODS: dict[str, dict[str, Any] | None] = {
    "all-reduce": None,
    "wgt": {},
    "wgt-equal": {"mixing": "equal"},
    "wgt-16": {"wire_bits": 16},
    "wgt-8": {"wire_bits": 8},
    "wgt-exponential": {"topology": "exponential"},
}


def train(images: ImageSet, partition: str, optimizer: str, method: str, steps: int, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    model = small_cnn(images.image_shape, len(images.classes)).to(memory_format=torch.channels_last)
    sites, generator = split_across_sites(images, AGENTS, partition, 0.1, seed), np.random.default_rng(seed)

    def loss(agent: int, network: torch.nn.Module) -> torch.Tensor:
        chosen = generator.integers(len(sites[agent]), size=BATCH)
        return cross_entropy(network(sites[agent].take(chosen)), torch.from_numpy(sites[agent].labels[chosen]))

    if (options := METHODS[method]) is not None:
        simulator = Simulator(model, OPTIMIZERS[optimizer], AGENTS, steps=steps, **options)
        for _ in range(steps):
            simulator.step(loss)
        return simulator.average()
    shared = OPTIMIZERS[optimizer](model.parameters())
    for _ in range(steps):
        shared.zero_grad()
        for agent in range(AGENTS):
            (loss(agent, model) / AGENTS).backward()
        shared.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Fashion-MNIST, or any source with a test split")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--partitions", nargs="+", default=["shuffled", "dirichlet", "sorted"])
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS), choices=OPTIMIZERS)
    parser.add_argument("--methods", nargs="+", default=["all-reduce", "wgt"], choices=METHODS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    images, test = read_images(options.data), read_images(options.data, "test")
    for cell in itertools.product(options.partitions, options.optimizers, options.methods):
        scores = [100 * accuracy(train(images, *cell, options.steps, seed), test) for seed in range(options.seeds)]
        print(*cell, f"{fmean(scores):.2f}", [round(score, 2) for score in scores], flush=True)


if __name__ == "__main__":
    main()
