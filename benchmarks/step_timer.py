"""Times Lightning's steps under several strategies in turn. `wgt_speed.py` starts one of these for each rank."""

import argparse
import json
import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader, TensorDataset

from lightning_wgt import WGTStrategy
from lightning_wgt.models import Classifier

WARM_UP = 4


class HalfPrecisionDDP(DDPStrategy):
    """Lightning registers communication hooks on GPUs only."""

    def _register_ddp_hooks(self) -> None:
        self.model.register_comm_hook(None, fp16_compress_hook)


STRATEGIES: dict[str, Callable[[], Any]] = {
    "ddp": DDPStrategy,
    "ddp-fp16": HalfPrecisionDDP,
    "wgt": WGTStrategy,
    "wgt-plain": lambda: WGTStrategy(decay=1.0),
    "wgt-16": lambda: WGTStrategy(wire_bits=16),
    "wgt-8": lambda: WGTStrategy(wire_bits=8),
}


class Stopwatch(L.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *args: Any) -> None:
        self.times.append(time.perf_counter())


def fit(strategy: Any, model: str, steps: int, *callbacks: L.Callback) -> None:
    ranks, nodes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ.get("GROUP_WORLD_SIZE", 1))
    torch.manual_seed(0)
    count = 32 * steps * ranks * nodes
    data = TensorDataset(torch.rand(256, 3, 32, 32)[torch.arange(count) % 256], torch.arange(count) % 10)
    module = Classifier(
        model, num_classes=10, image_shape=(3, 32, 32), optimizer="momentum", lr=0.003, schedule="constant"
    )
    trainer = L.Trainer(
        strategy=strategy, accelerator="cpu", devices=ranks, num_nodes=nodes, max_epochs=1, callbacks=list(callbacks),
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module, DataLoader(data, 32))


def quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("steps", type=int)
    parser.add_argument("turns", type=int)
    parser.add_argument("strategies", nargs="+", choices=STRATEGIES)
    options = parser.parse_args()
    quiet()
    seconds: dict[str, list[float]] = {name: [] for name in options.strategies}
    for _ in range(options.turns):
        for name in options.strategies:
            watch = Stopwatch()
            fit(STRATEGIES[name](), options.model, WARM_UP + options.steps + 2, watch)
            seconds[name].append((watch.times[WARM_UP + options.steps] - watch.times[WARM_UP]) / options.steps)
    if dist.get_rank() == 0:
        print("RESULT", json.dumps({name: statistics.median(turns) for name, turns in seconds.items()}))
    dist.barrier()


if __name__ == "__main__":
    main()
