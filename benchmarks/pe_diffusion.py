"""A small real run of count votes with google/ddpm-cifar10-32, on images that it was not trained on."""

import argparse
from pathlib import Path

import numpy as np
import torch

from lightning_wgt import Diffusion, read_images, synthesize
from lightning_wgt.data.pictures import contact_sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Fashion-MNIST; its second class (trousers) is used")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--picture", type=Path, default=Path("pe-diffusion.png"))
    options = parser.parse_args()
    images = read_images(options.data)
    private = images.subset(np.flatnonzero(images.labels == 1))
    generator = Diffusion("google/ddpm-cifar10-32", steps=6)
    release = synthesize(
        private,
        1.0,
        labelled=False,
        generator=generator,
        votes="counts",
        rounds=options.rounds,
        population=8,
        scales=[0.15, 0.3, 0.3],
        images=8,
    )
    real = private.some(1000)[0].flatten(1)
    populations = torch.stack([population.take(range(8)) for population in release.rounds])
    for number, population in enumerate(populations):
        print(
            f"round {number}: {torch.cdist(real, population.flatten(1)).min(dim=1).values.mean():.2f} to the nearest "
            "candidate"
        )
    contact_sheet(populations.transpose(0, 1)).save(options.picture)


if __name__ == "__main__":
    main()
