"""Balanced accuracy under `compare --pretrained` of uneven sites, beside that of a trusted centre, without attacks."""

import argparse
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from scoring import scores_of

from lightning_wgt import Release, console
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.fitting import fit_arm
from lightning_wgt.comparison.launch import launch, release_of_sites
from lightning_wgt.comparison.preparation import with_the_model_s_recipe
from lightning_wgt.comparison.recipes import RECIPES
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import with_val_in_training
from lightning_wgt.data.images import ImageSet, fingerprints_of, patients_of
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.partition import split_across_sites
from lightning_wgt.data.splits import Splits
from lightning_wgt.models import Classifier, LinearHead
from lightning_wgt.privacy.events import Budget
from lightning_wgt.synthesis.private.cache import digest_of
from lightning_wgt.synthesis.private.job import Job
from lightning_wgt.synthesis.private.running import run_alone

CHOICES = ["dpsgd", "dpsgd_pooled", "dpsgd_wgt", "single sites", "pe_wgt", "pe_pooled"]


class HeadRun(Run):
    """Trains the same head on features that were computed before, which is far quicker."""

    def module(self, images: ImageSet) -> Classifier:
        model = Classifier(optimizer=self.recipe.optimizer, lr=self.recipe.lr)
        model.hparams.update(num_classes=len(images.classes), image_shape=list(images.image_shape))
        model.network = torch.nn.Sequential(torch.nn.Flatten(), LinearHead(images.image_shape[2], len(images.classes)))
        return model


@torch.no_grad()
def as_features(images: ImageSet, model: str, folder: Path) -> ImageSet:
    if not (file := folder / f"{model} {digest_of(images)[:16]}.npy").exists():
        backbone = Classifier(model, num_classes=2, image_shape=images.image_shape, pretrained=True).network.backbone
        np.save(file, torch.cat(list(map(backbone, images.batches()))).numpy())
    features = np.load(file)[:, None, None]
    return ImageSet(
        features, images.labels, images.classes, fingerprints=fingerprints_of(images), patients=patients_of(images)
    )


def fit_and_score(run: Run, splits: Splits, release: Release | None = None) -> None:
    warnings.simplefilter("ignore")
    console.quiet_lightning()
    model, _ = fit_arm(run, splits, release, [])
    if run.local_rank == 0:
        run.folder.mkdir(parents=True, exist_ok=True)
        found = scores_of(model, splits.test)
        (run.folder / "score").write_text(str(100 * found["balanced_accuracy"]))


def measure(title: str, arm: str, splits: Splits, sites: int, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings, budget = (
            Settings(Path(folder), [1], model=options.model, pretrained=True),
            Budget(options.epsilon, 1e-5),
        )
        first = (Run if ARMS[arm].synthetic else HeadRun)(
            ARMS[arm], 0, budget, RECIPES[arm], sites, "cpu", settings, partition="dirichlet"
        )
        runs = [replace(first, repeat=number).sized(splits.train) for number in range(options.runs)]
        runs = [with_the_model_s_recipe(run, splits.train) for run in runs]
        if ARMS[arm].synthetic:
            job = Job(budget, settings.evolution.method(settings.networks()), pooled=ARMS[arm].pooled)
            for run in runs:
                release = release_of_sites(run, job, splits.train) if job.pooled else run_alone(job, splits.train, None)
                fit_and_score(replace(run, ranks=1), splits, release)
        else:
            launch(runs, splits, fit_and_score)
        each = [float((run.folder / "score").read_text()) for run in runs]
    error = stdev(each) / len(each) ** 0.5 if len(each) > 1 else float("nan")
    print(f"{title}: {fmean(each):.1f} ± {error:.1f} (standard error of {len(each)} runs)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--arms", nargs="+", choices=CHOICES, default=CHOICES[:4])
    parser.add_argument("--model", default="cnn", help="a timm name (default: that of --pretrained)")
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--sites", type=int, default=8)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--features", type=Path, help="a folder that keeps the images' features for a later call")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    splits = with_val_in_training(Splits.read(options.data, ReadOptions(), 0.0, 0.2))
    parts = split_across_sites(splits.train, options.sites, "dirichlet")
    print(
        "Images of each class at each site:",
        [torch.tensor(part.labels).bincount().tolist() for part in parts],
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        embedded = partial(as_features, model=options.model, folder=options.features or Path(folder))
        for arm in options.arms:
            own = splits if arm.startswith("pe_") else Splits(embedded(splits.train), splits.val, embedded(splits.test))
            if arm == "single sites":
                for rank, part in enumerate(split_across_sites(own.train, options.sites, "dirichlet")):
                    measure(f"site {rank} alone", "dpsgd", replace(own, train=part), 1, options)
            else:
                measure(arm, arm, own, 1 if arm in ("dpsgd", "pe_wgt") else options.sites, options)


if __name__ == "__main__":
    main()
