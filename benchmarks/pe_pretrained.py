"""Balanced accuracy of four learners on releases that are made with public networks, and the time to make one."""

import argparse
import hashlib
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from scoring import scores_of

from lightning_wgt import Diffusion, Pool, Release, console, synthesize
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.fitting import fit_arm
from lightning_wgt.comparison.preparation import with_the_model_s_recipe
from lightning_wgt.comparison.recipes import RECIPES
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import with_val_in_training
from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.partition import hold_out
from lightning_wgt.data.splits import Splits
from lightning_wgt.privacy.events import Budget
from lightning_wgt.synthesis.spaces.networks import PublicNetwork

LEARNERS = {
    "cnn": ("cnn", False),
    "efficientnet": ("efficientnet_b0.ra_in1k", True),
    "resnet50": ("resnet50.a1_in1k", True),
    "dinov2": ("cnn", True),
}


def remembering(embed: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Only the first release then pays for embedding the private images, so only its time is a user's."""
    known: dict[tuple[str, bytes], torch.Tensor] = {}

    def once(network: PublicNetwork, images: torch.Tensor) -> torch.Tensor:
        keys = [(network.name, hashlib.sha256(image.contiguous().numpy()).digest()) for image in images.detach()]
        if new := [index for index, key in enumerate(keys) if key not in known]:
            known.update(zip([keys[index] for index in new], embed(network, images[new]), strict=True))
        return torch.stack([known[key] for key in keys])

    return once


def balanced_accuracy(release: Release, splits: Splits, model: str, device: str, *, pretrained: bool) -> float:
    """By the recipe of `pe_wgt`, on one rank."""
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(Path(folder), [1], model=model, pretrained=pretrained)
        run = Run(ARMS["pe_wgt"], 0, Budget(release.epsilon, release.delta), RECIPES["pe_wgt"], 1, device, settings)
        trained, _ = fit_arm(with_the_model_s_recipe(run, splits.train) if pretrained else run, splits, release, [])
    return 100 * scores_of(trained, splits.test)["balanced_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 8], help="repeat a value for another run")
    parser.add_argument("--diffusion", type=int, metavar="POOL", help="start from a pool of google/ddpm-cifar10-32")
    parser.add_argument("--pool", help="a source, or a number of training images that are taken out of the private set")
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--effort", type=float)
    parser.add_argument("--no-networks", action="store_true", help="make the releases without pretrained=")
    parser.add_argument("--test-images", type=int, help="score on only this many")
    parser.add_argument("--validation", action="store_true", help="score on a fifth of the training split, for tuning")
    parser.add_argument("--keep", type=Path, help="a folder for the releases")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"), help="for the release and the learners")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    console.quiet_lightning()
    splits = with_val_in_training(Splits.read(options.data, ReadOptions(), 0.0, 0.2))
    train, test = hold_out(splits.train, 0.2, "tuning") if options.validation else (splits.train, splits.test)
    splits = Splits(
        train, test.subset([]), test.subset(np.random.default_rng(0).permutation(len(test))[: options.test_images])
    )
    generator: Any = Diffusion("google/ddpm-cifar10-32", pool=options.diffusion) if options.diffusion else None
    if options.pool and options.pool.isdecimal():
        is_public = np.random.default_rng(1).permutation(len(train)) < int(options.pool)
        generator, train = Pool(train.subset(is_public)), train.subset(~is_public)
    elif options.pool:
        generator = Pool(options.pool)
    method = {"pretrained": not options.no_networks, "generator": generator, "effort": options.effort}
    embed_once = remembering(PublicNetwork.__call__)
    for number, epsilon in enumerate(options.epsilon):
        start = time.monotonic()
        with patch.object(PublicNetwork, "__call__", embed_once):
            release = synthesize(train, epsilon, device=options.device, **method)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"ε = {epsilon:g}: {len(release)} images in {time.monotonic() - start:.0f} s, peak {peak:.1f} GB",
            flush=True,
        )
        if options.keep:
            release.save(options.keep / f"release{number}")
        for name in options.learners:
            model, pretrained = LEARNERS[name]
            score = balanced_accuracy(release, splits, model, options.device, pretrained=pretrained)
            print(f"  {name}: {score:.1f}", flush=True)


if __name__ == "__main__":
    main()
