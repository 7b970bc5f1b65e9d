"""Time and memory of a private step in a Trainer, beside a step without privacy and Opacus's modes, on one core.

Each method runs in a process of its own, and they take turns step by step, so that all meet the same machine. Memory is
given as a process's growth once its data and packages are loaded, and as its whole peak. With `--device cuda` the
methods share one GPU and train in bf16, and the memory is the GPU's.
"""

import argparse
import importlib
import logging
import math
import multiprocessing
import resource
import statistics
import tempfile
import time
import warnings
from typing import Any, NamedTuple

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    batch: int
    steps: int
    target: float


CASES = {
    "cnn": Case("cnn", (1, 28, 28), 512, 40, 1.3),
    "resnet18": Case("resnet18", (3, 32, 32), 32, 15, 2.0),
    "vit": Case("vit_tiny_patch16_224", (3, 224, 224), 16, 7, 1.6),
    "unet": Case("cnn", (1, 32, 48, 32), 32, 9, 1.6),
    "monai-unet": Case("monai", (1, 32, 48, 32), 16, 7, 1.6),
    "vit-b": Case("vit_base_patch16_224", (3, 224, 224), 128, 30, 1.3),
    "resnet50": Case("resnet50", (3, 224, 224), 128, 30, 1.8),
}
ON_A_GPU = ("vit-b", "resnet50")
OPACUS_MODES = ("hooks", "ew", "functorch", "ghost")
WARM_UP, SAMPLES = 3, 16


def module_for(case: Case) -> Any:
    from lightning_wgt.models import Classifier, Segmenter

    if len(case.shape) == 3:
        return Classifier(case.model, num_classes=10, image_shape=case.shape, group_norm=True)
    module = Segmenter(num_classes=3, image_shape=case.shape)
    if case.model == "monai":
        from monai.networks.nets import UNet

        module.network = UNet(3, 1, 3, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2)
    return module


def records_for(case: Case, device: str = "cpu") -> DataLoader[Any]:
    """They are overlapping views on the device, so they take next to no memory, and little time to load."""
    count, strides = SAMPLES * case.batch, torch.empty(case.shape).stride()
    room = count + math.prod(case.shape)
    images = torch.rand(room, device=device).as_strided((count, *case.shape), (1, *strides))
    labels = torch.randint(10, (count,), device=device)
    if len(case.shape) == 4:
        labels = torch.randint(3, (room,), device=device).as_strided((count, *case.shape[1:]), (1, *strides[1:]))
    return DataLoader(TensorDataset(images, labels), case.batch, shuffle=True)


class WithOpacus(L.LightningModule):
    def __init__(self, module: Any, mode: str, records: DataLoader[Any]) -> None:
        from opacus import PrivacyEngine

        super().__init__()
        self.automatic_optimization, self.loss, network = False, module.task.loss, module.network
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

    def __init__(self, pipe: Any, megabytes_before: float) -> None:
        self.pipe, self.before = pipe, megabytes_before

    def on_train_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, output: Any, batch: Any, index: int) -> None:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - self.start, peak_megabytes(module.device.type)
        self.pipe.send((seconds, len(batch[1]), peak - self.before, peak))
        self.pipe.recv()
        self.start = time.perf_counter()


def peak_megabytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def train(method: str, case: Case, device: str, pipe: Any) -> None:
    # Each method loads the same packages before its memory is counted.
    for package in ("timm", "opacus", "dp_accounting", "torch._dynamo", *["monai"] * (case.model == "monai")):
        importlib.import_module(package)
    from lightning_wgt.callbacks import DPSGD

    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    records = records_for(case, device)
    turns, module = TakingTurns(pipe, peak_megabytes(device)), module_for(case)
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as folder:
        private = [DPSGD(8.0, ledger_dir=folder, public_size=SAMPLES * case.batch)] if method == "DPSGD" else []
        trainer = L.Trainer(
            accelerator=device, devices=1, precision="bf16-mixed" if device == "cuda" else 32, max_epochs=20,
            callbacks=[turns, *private], **quiet,
        )  # fmt: skip
        try:
            if method.startswith("Opacus"):
                module = WithOpacus(module, method.split()[1], records)
                records = module.records
            trainer.fit(module, records)
        except Exception as error:  # Opacus's modes each refuse some layers.
            pipe.send(f"{type(error).__name__}: {error}".splitlines()[0][:90])


def side_by_side(methods: list[str], case: Case, device: str) -> None:
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for method in methods:
        pipes[method], theirs = context.Pipe()
        processes.append(context.Process(target=train, args=(method, case, device, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    found: dict[str, list[Any]] = {method: [pipe.recv()] for method, pipe in pipes.items()}
    for _ in range(WARM_UP + case.steps):
        for method, pipe in pipes.items():
            if not isinstance(found[method][-1], str):
                pipe.send(None)
                found[method].append(pipe.recv())
    for process in processes:
        process.kill()  # A Trainer catches the gentler signal.
        process.join()

    def seconds_of(method: str) -> float:
        """A Poisson sample has another size in each step, so the time is scaled to the expected size."""
        return statistics.median(seconds * case.batch / size for seconds, size, *_ in found[method][-case.steps :])

    for method, (*_, last) in found.items():
        if isinstance(last, str):
            print(f"  {method:17} fails with {last}")
        else:
            seconds, plain = seconds_of(method), found[methods[0]][-1]
            print(
                f"  {method:17}{1000 * seconds:8.1f} ms{seconds / seconds_of(methods[0]):6.2f} ×   grows by"
                f"{last[2]:6.0f} MB{last[2] / plain[2]:6.2f} ×   whole peak{last[3] / plain[3]:6.2f} ×"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default those that suit the device")
    parser.add_argument("--batch", type=int, help="in place of each case's own size")
    parser.add_argument("--opacus", nargs="*", default=OPACUS_MODES, choices=OPACUS_MODES)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    options = parser.parse_args()
    for name in options.cases or [name for name in CASES if (name in ON_A_GPU) == (options.device == "cuda")]:
        case = CASES[name]._replace(batch=options.batch or CASES[name].batch)
        print(f"{name}, batch {case.batch}: the targets are {case.target} × in time and 1.2 × in memory", flush=True)
        side_by_side(["no privacy", "DPSGD", *(f"Opacus {mode}" for mode in options.opacus)], case, options.device)


if __name__ == "__main__":
    main()
