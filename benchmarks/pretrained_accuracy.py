"""Balanced accuracy of the arms in one process under `compare --pretrained`, without the attacks."""

import argparse
import json
import tempfile
import time
import warnings
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from scoring import scores_of
from torchvision.transforms.v2 import RandomAffine

from lightning_wgt import console
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.fitting import fit_arm
from lightning_wgt.comparison.preparation import with_the_model_s_recipe
from lightning_wgt.comparison.recipes import RECIPES
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import with_val_in_training
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.partition import hold_out
from lightning_wgt.data.splits import Splits
from lightning_wgt.privacy.events import Budget


def as_patients(images: ImageSet, count: int) -> ImageSet:
    """Each of `count` images becomes a patient with 1 to 8 copies, slightly turned, shifted and scaled."""
    torch.manual_seed(0)
    generator, alter = np.random.default_rng(0), RandomAffine((-8, 8), (0.04, 0.04), (0.95, 1.05))
    chosen = generator.permutation(len(images))[:count]
    patients = np.repeat(chosen, generator.integers(1, 9, len(chosen)))
    pixels = torch.stack([alter(images[patient][0]) for patient in patients]).numpy()
    return ImageSet(pixels, images.labels[patients], images.classes, patients=patients.astype(np.uint64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="cnn", help="a timm name (default: that of --pretrained)")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3, 8])
    parser.add_argument("--arms", nargs="+", choices=["nonprivate", "dpsgd", "opacus"], default=["dpsgd", "nonprivate"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--recipes", type=json.loads, default={}, help="as for compare")
    parser.add_argument("--patients", type=int, help="train on this many made-up patients")
    parser.add_argument("--images", type=int, nargs=2, help="use only this many training and test images")
    parser.add_argument("--validation", action="store_true", help="score on a fifth of the training split, for tuning")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    console.quiet_lightning()
    splits = with_val_in_training(Splits.read(options.data, ReadOptions(), 0.0, 0.2))
    train, test = hold_out(splits.train, 0.2, "tuning") if options.validation else (splits.train, splits.test)
    if options.images:
        order = np.random.default_rng(0).permutation
        train, test = (part.subset(order(len(part))[:n]) for part, n in zip((train, test), options.images, strict=True))
    train = as_patients(train, options.patients) if options.patients else train
    for arm in options.arms:
        for budget in [Budget(epsilon, 1e-5) for epsilon in options.epsilon] if ARMS[arm].is_private else [None]:
            found, start = [], time.monotonic()
            for repeat in range(options.runs if budget else 1):
                with tempfile.TemporaryDirectory() as folder:
                    settings = Settings(
                        Path(folder), [1], model=options.model, pretrained=True, recipes=options.recipes
                    )
                    run = Run(ARMS[arm], repeat, budget, RECIPES[arm], 1, "cpu", settings)
                    run = with_the_model_s_recipe(run.sized(train), train)
                    model, _ = fit_arm(run, Splits(train, test.subset([]), test), None, [])
                found.append(scores_of(model, test))
            each = [100 * run["balanced_accuracy"] for run in found]
            lowest = min(fmean(run["recall"][name] for run in found) for name in test.classes)
            print(
                f"{arm} at ε = {budget and budget.epsilon}: {fmean(each):.1f} ({min(each):.1f} to {max(each):.1f}), "
                f"lowest recall {100 * lowest:.0f}, AUROC {fmean(run['auroc'] for run in found):.3f}, "
                f"{time.monotonic() - start:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
