"""Gradient inversion on real processes: which attack rebuilds what, from whose messages."""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import lightning as L
import torch

from lightning_wgt import ImageDataModule, PEDataModule, PowerDecay, WGTStrategy, console, read_images
from lightning_wgt.audit import inversion
from lightning_wgt.callbacks import DPSGD, Leakage
from lightning_wgt.data.images import ImageSet
from lightning_wgt.models import Classifier

STEP, FAST = 30, PowerDecay(0.8)


@dataclass
class Case:
    strategy: dict[str, Any] = field(default_factory=lambda: {"decay": FAST, "mixing": "equal"})
    model: str = "lenet"
    batch: int = 1
    ranks: int = 2
    guard: str = ""


CASES = {
    "plain": Case({"decay": 1.0, "mixing": "equal"}),
    "fast-decay": Case(),
    "secret-weights": Case({"decay": FAST, "mixing": "random"}),
    "averaged-gradients": Case({"decay": FAST}),
    "four-sites": Case({"decay": FAST, "mixing": "staggered"}, ranks=4),
    "relu": Case(model="cnn"),
    "relu-batch-8": Case(model="cnn", batch=8),
    "dpsgd_wgt": Case(guard="dpsgd"),
    "pe_wgt": Case(guard="pe"),
}


def attack(rank: int, case: Case, images: ImageSet, seed: int, seconds: float, folder: str, found: Any) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="29513")
    torch.manual_seed(seed)
    data: ImageDataModule
    if case.guard == "pe":
        data = PEDataModule(images, 1.0, batch_size=1, cache_dir=Path(folder, "cache"), method={"images": 200})
    else:
        # Among many images, a batch of one would need almost no noise.
        private = images.subset(range(200 * seed, 200 * seed + 200)) if case.guard else images
        data = ImageDataModule(private, case.batch, partition="shuffled")
    leakage = Leakage(STEP, seconds if rank == 0 else 0.01, membership_images=0)
    trainer = L.Trainer(
        strategy=WGTStrategy(**case.strategy), accelerator="cpu", devices=case.ranks, max_steps=2 * STEP,
        limit_val_batches=0, callbacks=[leakage, *([DPSGD(1.0)] if case.guard == "dpsgd" else [])],
        default_root_dir=folder, barebones=True,
    )  # fmt: skip
    trainer.fit(Classifier(case.model, optimizer="sgd", lr=1e-3, schedule="constant"), data)
    if rank == 0:
        found.put((leakage.results["inversion"], leakage.pictures["scale_free"]))


def report(name: str, views: list[dict[str, Any]]) -> None:
    cosine, error = (fmean(view[key] for view in views) for key in ("gradient_cosine", "parameter_error"))
    print(f"{name}, {views[0]['adversary']}: gradient cosine {cosine:.3f}, parameter error {error:.1e}")
    for attack_name in inversion.ATTACKS:
        runs = [view[attack_name] for view in views]
        mean = {
            key: fmean(run[key] for run in runs)
            for key in ("psnr", "held_out_psnr", "guess_psnr", "ssim", "label_accuracy")
        }
        print(
            f"  {attack_name:10} {mean['psnr']:5.1f} dB {[round(run['psnr']) for run in runs]}, worst image "
            f"{max(run['worst_psnr'] for run in runs):.1f}, held-out {mean['held_out_psnr']:.1f}, guess "
            f"{mean['guess_psnr']:.1f}, SSIM {mean['ssim']:.2f}, labels {mean['label_accuracy']:.0%}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="MNIST")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=24, help="for the attacks on one transcript")
    parser.add_argument("--pictures", type=Path, help="a folder for originals above the scale-free attack's results")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    console.quiet_lightning()
    torch.set_num_threads(1)
    images, found = read_images(options.data).subset(range(10_000)), multiprocessing.get_context("fork").Queue()
    for name in options.cases:
        case, views = CASES[name], []
        seconds = options.seconds * (2 if case.ranks > 2 else 1)
        for seed in range(options.runs):
            with tempfile.TemporaryDirectory() as folder:
                arguments = (case, images, seed, seconds, folder, found)
                torch.multiprocessing.start_processes(attack, arguments, case.ranks, start_method="fork")
            view, picture = found.get()
            views.append([view, *view["other_adversaries"]])
            if options.pictures:
                picture.save(options.pictures / f"{name}-{seed}.png")
        for same_adversary in zip(*views, strict=True):
            report(name, list(same_adversary))


if __name__ == "__main__":
    main()
