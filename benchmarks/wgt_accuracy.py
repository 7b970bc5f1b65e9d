"""Test accuracy of WGT's default settings beside all-reduce, with all-reduce's own hyper-parameters.

The agents run in the simulator, which runs the strategy's update code. All-reduce takes the mean gradient of the same
batches, which is what DDP computes. WGT's default λ falls at the end, so "annealed" gives all-reduce's learning rate
the same fall. So do the PowerSGD methods, which run torch's own hook on the mean gradient. The hook is linear in the
ranks' gradients, so many ranks give the same result.
"""

import argparse
import itertools
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from scoring import accuracy
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from lightning_wgt import LateDecay, Simulator, read_images
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.models.networks import small_cnn

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 1e-3, fused=True),
}
WGT: dict[str, dict[str, Any]] = {
    "wgt": {},
    "wgt-staggered": {"mixing": "staggered"},
    "wgt-equal": {"mixing": "equal"},
    "wgt-exponential": {"topology": "exponential"},
    **{f"wgt-{bits}": {"wire_bits": bits} for bits in (16, 8, 4, 2)},
}
POWERSGD_RANKS = {"powersgd-1": 1, "powersgd-4": 4}
METHODS = ["all-reduce", "annealed", *POWERSGD_RANKS, *WGT]


def with_powersgd(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    wrapped = DistributedDataParallel(model.to(memory_format=torch.contiguous_format))
    wrapped.register_comm_hook(PowerSGDState(None, rank, start_powerSGD_iter=2), powerSGD_hook)
    return wrapped


def train(
    images: ImageSet, partition: str, optimizer: str, method: str, seed: int, options: argparse.Namespace
) -> torch.nn.Module:
    torch.manual_seed(seed)
    agents, steps = options.agents, options.steps
    model = small_cnn(images.image_shape, len(images.classes)).to(memory_format=torch.channels_last)
    sites, generator = split_across_sites(images, agents, partition, 0.1, seed), np.random.default_rng(seed)

    def batch(agent: int) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = generator.integers(len(sites[agent]), size=options.batch)
        return sites[agent].take(chosen), torch.from_numpy(sites[agent].labels[chosen])

    def loss(network: torch.nn.Module, *batches: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        return cross_entropy(network(inputs), labels)

    if method in WGT:
        simulator = Simulator(model, OPTIMIZERS[optimizer], agents, steps=steps, **WGT[method])
        for _ in range(steps):
            simulator.step(lambda agent, network: loss(network, batch(agent)))
        return simulator.average()
    network = with_powersgd(model, POWERSGD_RANKS[method]) if method in POWERSGD_RANKS else model
    shared = OPTIMIZERS[optimizer](model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(shared, LateDecay(steps) if method != "all-reduce" else lambda _: 1)
    for _ in range(steps):
        shared.zero_grad()
        loss(network, *map(batch, range(agents))).backward()
        shared.step()
        schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Fashion-MNIST, or any source with a test split")
    parser.add_argument("--agents", type=int, default=8)
    parser.add_argument("--batch", type=int, default=32, help="images for each agent and step")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--partitions", nargs="+", default=["shuffled", "dirichlet", "sorted"])
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS), choices=OPTIMIZERS)
    parser.add_argument("--methods", nargs="+", default=["all-reduce", "wgt"], choices=METHODS)
    parser.add_argument("--validation", action="store_true", help="score on a sixth of the training split, for tuning")
    options = parser.parse_args()
    torch.set_num_threads(1)
    images, test = read_images(options.data), read_images(options.data, "test")
    if options.validation:
        kept, held_out = np.split(np.arange(len(images)), [len(images) * 5 // 6])
        images, test = images.subset(kept), images.subset(held_out)
    for cell in itertools.product(options.partitions, options.optimizers, options.methods):
        scores = [100 * accuracy(train(images, *cell, seed, options), test) for seed in options.seeds]
        error = f"± {stdev(scores) / len(scores) ** 0.5:.2f}" if len(scores) > 1 else ""
        print(*cell, f"{fmean(scores):.2f}", error, [round(score, 2) for score in scores], flush=True)


if __name__ == "__main__":
    main()
