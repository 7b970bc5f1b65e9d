"""Times Lightning's steps under several strategies in turn. `wgt_speed.py` starts one of these for each rank."""

import argparse
import json
import logging
import os
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.utils.data import DataLoader, TensorDataset

from lightning_wgt import WGTStrategy
from lightning_wgt.models import Classifier

WARM_UP = 4


class HookedDDP(DDPStrategy):
    """Lightning registers communication hooks on GPUs only."""

    def _register_ddp_hooks(self) -> None:
        self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)


def powersgd(rank: int) -> DDPStrategy:
    # One bucket, because over gloo the hook's nested collectives of two buckets can pass each other.
    state = PowerSGDState(None, rank, start_powerSGD_iter=2)
    return HookedDDP(ddp_comm_state=state, ddp_comm_hook=powerSGD_hook, bucket_cap_mb=1000)


STRATEGIES: dict[str, Callable[[], Any]] = {
    "ddp": DDPStrategy,
    "ddp-fp16": partial(HookedDDP, ddp_comm_hook=fp16_compress_hook),
    **{f"powersgd-{rank}": partial(powersgd, rank) for rank in (1, 4)},
    # It trains no shared model, and only shows the time that computing takes.
    "no-exchange": partial(HookedDDP, ddp_comm_hook=noop_hook),
    "wgt": WGTStrategy,
    **{f"wgt-{mixing}": partial(WGTStrategy, mixing=mixing) for mixing in ("staggered", "equal")},
    **{f"wgt-{bits}": partial(WGTStrategy, wire_bits=bits) for bits in (16, 8, 4, 2)},
}


class Stopwatch(L.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: L.Trainer, *args: Any) -> None:
        # Only the two times that are used wait for a GPU, so that the host can run ahead between them.
        if trainer.strategy.root_device.type == "cuda" and len(self.times) in (
            WARM_UP,
            trainer.num_training_batches - 2,
        ):
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def fit(
    strategy: Any, model: str, steps: int, *callbacks: L.Callback, optimizer: str = "momentum", accelerator: str = "cpu"
) -> None:
    ranks, nodes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ.get("GROUP_WORLD_SIZE", 1))
    torch.manual_seed(0)
    count = 32 * steps * ranks * nodes
    data = TensorDataset(torch.rand(256, 3, 32, 32)[torch.arange(count) % 256], torch.arange(count) % 10)
    module = Classifier(
        model, num_classes=10, image_shape=(3, 32, 32), optimizer=optimizer, lr=0.003, schedule="constant"
    )
    trainer = L.Trainer(
        strategy=strategy, accelerator=accelerator, devices=ranks, num_nodes=nodes, max_epochs=1, logger=False,
        callbacks=list(callbacks), enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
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
    parser.add_argument("--optimizer", default="momentum")
    parser.add_argument("--accelerator", default="cpu")
    options = parser.parse_args()
    quiet()
    settings = {"optimizer": options.optimizer, "accelerator": options.accelerator}
    seconds: dict[str, list[float]] = {name: [] for name in options.strategies}
    for _ in range(options.turns):
        for name in options.strategies:
            watch = Stopwatch()
            fit(STRATEGIES[name](), options.model, WARM_UP + options.steps + 2, watch, **settings)
            seconds[name].append((watch.times[WARM_UP + options.steps] - watch.times[WARM_UP]) / options.steps)
    if dist.get_rank() == 0:
        print("RESULT", json.dumps(seconds))
    dist.barrier()


if __name__ == "__main__":
    main()
