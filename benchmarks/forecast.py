"""Measure what privacy costs random studies on public data sets, and fit the curves of `lightning-wgt plan` to that."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from lightning_wgt import console, read_images
from lightning_wgt.comparison.stand_in import Embedded, balanced_accuracy, drawn, embedded, renumbered
from lightning_wgt.forecast.curves import Study
from lightning_wgt.privacy.events import Budget

IMAGES = {"train": 6000, "test": 1000}


def records_of(source: str, file: Path) -> Embedded:
    """Of both splits. Each study trains on some of them, and is tested on the rest."""
    if not file.exists():
        found = {}
        for split, most in IMAGES.items():
            images = read_images(source, split)
            own = embedded(images.subset(np.random.default_rng(0).permutation(len(images))[:most]))
            found[split], found[f"{split}_labels"] = own
        save_file(found, file)
    found = load_file(file)
    return Embedded(*(torch.cat([found[split + kind] for split in IMAGES]) for kind in ("", "_labels")))


def random_study(records: Embedded, generator: np.random.Generator) -> dict[str, Any]:
    sizes = records.labels.bincount().numpy()
    count = int(generator.choice([count for count in (2, 2, 3, 4, 4, 6, 10, 10) if count <= len(sizes)]))
    classes, epsilon = generator.permutation(len(sizes))[:count], float(generator.choice([0.5, 1, 1, 1, 2, 3, 8]))
    rarest = (1.0 if generator.random() < 0.5 else generator.uniform(0.15, 0.8)) / count
    shares = Study(100, count, budget := Budget(epsilon, 1e-5), rarest).shares
    patients = round(math.exp(generator.uniform(math.log(40 * count), math.log((0.8 * sizes[classes] / shares).min()))))
    is_in = np.isin(np.arange(len(records.labels)), drawn(records.labels.numpy(), classes, shares, patients, generator))
    train, test = (renumbered(Embedded(*(own[rows] for own in records)), classes.tolist()) for rows in (is_in, ~is_in))
    exact, private = (balanced_accuracy(train, test, own) for own in (None, budget))
    return {
        "patients": patients,
        "classes": count,
        "epsilon": epsilon,
        "rarest": rarest,
        "exact": exact,
        "private": private,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="public data sets")
    parser.add_argument("--work", type=Path, required=True, help="a folder for their features and their results")
    parser.add_argument("--studies", type=int, default=50, help="on each data set")
    flags = parser.parse_args()
    console.quiet_lightning()
    flags.work.mkdir(exist_ok=True)
    measured = {}
    for source in flags.data:
        name = Path(source).stem
        records, file = records_of(source, flags.work / f"{name}.safetensors"), flags.work / f"{name}.json"
        studies = measured[name] = json.loads(file.read_text()) if file.exists() else []
        while len(studies) < flags.studies:
            studies.append(random_study(records, np.random.default_rng([len(studies), *name.encode()])))
            file.write_text(json.dumps(studies))


if __name__ == "__main__":
    main()
