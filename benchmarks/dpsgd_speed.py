"""Time and memory of a private step in a Trainer, beside a step without privacy and Opacus's modes, on one core.

Each method runs in a process of its own, and they take turns step by step, so that all meet the same machine. With
`--device cuda` they share one GPU, the memory is the GPU's, and DPSGD draws its noise on the host's other cores.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
import warnings
from typing import Any

import lightning as L
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

SHAPES = {"cnn": (1, 28, 28), "resnet18": (3, 32, 32)}
OPACUS_MODES = ("hooks", "ew", "functorch", "ghost")
WARM_UP, SAMPLES = 3, 16


class WithOpacus(L.LightningModule):
    def __init__(self, network: torch.nn.Module, mode: str, records: DataLoader[Any]) -> None:
        from opacus import PrivacyEngine

        super().__init__()
        self.automatic_optimization, self.loss = False, cross_entropy
        for layer in network.modules():
            if isinstance(layer, torch.nn.ReLU):
                layer.inplace = False
            elif type(layer).__name__ == "BasicBlock":  # Opacus's hooks cannot follow its addition in place.
                layer.forward = lambda x, b=layer: b.relu(
                    b.bn2(b.conv2(b.relu(b.bn1(b.conv1(x))))) + (b.downsample(x) if b.downsample else x)
                )
        self.network, self.optimizer, *loss, self.records = PrivacyEngine().make_private(
            module=network, optimizer=torch.optim.AdamW(network.parameters()), data_loader=records,
            noise_multiplier=1.0, max_grad_norm=1.0, grad_sample_mode=mode,
        )  # fmt: skip
        self.criterion = loss[:1]

    def training_step(self, batch: list[torch.Tensor]) -> None:
        self.optimizer.zero_grad()
        (self.criterion or [self.loss])[0](self.network(batch[0]), batch[1]).backward()
        self.optimizer.step()

    def configure_optimizers(self) -> None:
        return None


class TakingTurns(L.Callback):
    """Times all from the end of one batch to the end of the next, so loading counts too."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe

    def on_train_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, output: Any, batch: Any, index: int) -> None:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() / 2**20
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        self.pipe.send(((time.perf_counter() - self.start), len(batch[1]), peak))
        self.pipe.recv()
        self.start = time.perf_counter()


def train(method: str, model: str, batch: int, pipe: Any, options: argparse.Namespace) -> None:
    from lightning_wgt.callbacks import DPSGD
    from lightning_wgt.models import Classifier

    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    count = SAMPLES * batch
    images = torch.rand(count + 3072).as_strided((count, *SHAPES[model]), (1, 1024, 32, 1))  # They take no memory.
    records: Any = DataLoader(TensorDataset(images, torch.randint(10, (count,))), batch, shuffle=True)
    module: Any = Classifier(model, num_classes=10, image_shape=SHAPES[model], group_norm=True)
    if method.startswith("Opacus"):
        module = WithOpacus(module.network, method.split()[1], records)
        records = module.records
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [
            TakingTurns(pipe),
            *([DPSGD(8.0, ledger_dir=folder, public_size=count)] if "DPSGD" in method else []),
        ]
        quiet: Any = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        L.Trainer(accelerator=options.device, devices=1, max_epochs=20, callbacks=callbacks, **quiet).fit(
            module, records
        )


def side_by_side(methods: list[str], model: str, batch: int, steps: int, options: argparse.Namespace) -> dict[str, Any]:
    """For each method, the median seconds of a step, scaled to the expected batch, and the peak megabytes."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for method in methods:
        pipes[method], theirs = context.Pipe()
        processes.append(context.Process(target=train, args=(method, model, batch, theirs, options), daemon=True))
        processes[-1].start()
        theirs.close()
    found: dict[str, list[Any]] = {method: [pipe.recv()] for method, pipe in pipes.items()}
    for _ in range(WARM_UP + steps):
        for method, pipe in pipes.items():
            pipe.send(None)
            found[method].append(pipe.recv())
    for process in processes:
        process.kill()  # A Trainer catches the gentler signal.
        process.join()
    return {
        method: (statistics.median(seconds * batch / size for seconds, size, _ in own[-steps:]), own[-1][2])
        for method, own in found.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cnn", type=int, nargs="*", default=[128, 512], help="batch sizes")
    parser.add_argument("--resnet18", type=int, nargs="*", default=[32, 64], help="batch sizes")
    parser.add_argument("--memory", type=int, nargs="*", default=[1024, 16384], help="batch sizes")
    parser.add_argument("--opacus", nargs="*", default=OPACUS_MODES, choices=OPACUS_MODES)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    options = parser.parse_args()
    methods = ["no privacy", "DPSGD"]
    for model, steps in (("cnn", 40), ("resnet18", 5)):
        for batch in getattr(options, model):
            modes = [f"Opacus {mode}" for mode in options.opacus if model == "cnn" or batch <= 32 or mode == "ghost"]
            found = side_by_side(methods + modes, model, batch, steps, options)
            print(f"{model}, batch {batch}")
            for method, (seconds, _) in found.items():
                print(f"  {method:17} {1000 * seconds:7.1f} ms  {seconds / found['no privacy'][0]:5.2f} × no privacy")
    for batch in options.memory:
        found = side_by_side(methods, "cnn", batch, 1, options)
        print(f"cnn, batch {batch}, peak MB:", ", ".join(f"{method} {peak:.0f}" for method, (_, peak) in found.items()))


if __name__ == "__main__":
    main()
