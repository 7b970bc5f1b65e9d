"""Measure what privacy costs random studies on public data sets, and fit the curves of `lightning-wgt plan` to that."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from scipy.optimize import isotonic_regression

from lightning_wgt import console, read_images
from lightning_wgt.comparison.stand_in import Embedded, balanced_accuracy, drawn, embedded, renumbered
from lightning_wgt.forecast.curves import Study, accuracy_lost, likeliest_loss
from lightning_wgt.privacy.events import Budget

IMAGES, BANDWIDTH = {"train": 6000, "test": 1000}, 0.35
FEWEST_BEYOND = 15
"""A curve is fitted only as far as this many studies have a stronger signal, or one run would decide its end."""
ENDS = {"low": (0.04, 0.6, 0.0), "median": (0.5, 0.8, 0.0), "high": (0.96, 1.0, 0.02)}
"""Each curve's quantile, and its highest and lowest value."""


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


def study_in(point: dict[str, Any]) -> Study:
    return Study(point["patients"], point["classes"], Budget(point["epsilon"], 1e-5), point["rarest"])


def fitted(points: list[dict[str, Any]]) -> dict[str, Any]:
    """The exponents under which studies of one signal lose most alike, and then quantiles of the losses near each."""
    studies = list(map(study_in, points))
    losses = np.array([(own["exact"] - own["private"]) / (1 - 1 / own["classes"]) for own in points])

    def nearness(at: Any, exponents: dict[str, float]) -> Any:
        signals = np.array([study.signal(exponents) for study in studies])
        return np.exp(-0.5 * ((np.reshape(signals if at is None else at, (-1, 1)) - signals) / BANDWIDTH) ** 2)

    def error(exponents: dict[str, float]) -> float:
        weights = nearness(None, exponents) * (1 - np.eye(len(points)))
        return float(np.abs(losses - weights @ losses / weights.sum(axis=1)).mean())

    tried = ({"classes": a / 4, "evenness": b / 4} for a in range(2, 8) for b in range(1, 4))
    exponents = min(tried, key=error)
    own_signals = sorted(study.signal(exponents) for study in studies)
    signals = np.arange(math.ceil(4 * own_signals[0]) / 4, own_signals[-FEWEST_BEYOND], 0.25)
    curves = exponents | {"most_classes": max(own.classes for own in studies)}
    curves["weakest_signal"] = round(own_signals[0], 2)
    # Far below the measurements a model learns nothing. Above them the loss is taken to fall with the signal's square
    # root, which is slower than within them, until only the runs' own spread is left.
    beyond = np.arange(1, 9) / 2
    curves["signals"] = [-1.0, *signals.tolist(), *(signals[-1] + beyond).tolist()]
    for name, (quantile, at_most, at_least) in ENDS.items():
        each = [
            np.quantile(losses, quantile, weights=own, method="inverted_cdf") for own in nearness(signals, exponents)
        ]
        falling = isotonic_regression(each, increasing=False).x
        values = np.array([at_most, *falling, *falling[-1] * np.exp(-beyond / 2)])
        curves[name] = values.clip(at_least, at_most).round(3).tolist()
    return curves


def report(measured: dict[str, list[dict[str, Any]]]) -> None:
    """Each data set is forecast by curves that were fitted to the others. A gain counts as no loss."""
    found = []
    for name, points in measured.items():
        curves = fitted([point for other, own in measured.items() if other != name for point in own])
        for point in points:
            low, high = likeliest_loss(study := study_in(point), curves)
            is_in = low <= max(point["exact"] - point["private"], 0) <= high
            found.append((name, study.patients >= 1000, (low, high) != accuracy_lost(study, curves), is_in, high - low))
    parts = {name: [own for own in found if own[0] == name] for name in measured} | {"all": found}
    parts |= {"from 1,000 patients on": [own for own in found if own[1]], "narrowed": [own for own in found if own[2]]}
    for name, own in parts.items():
        widths = [100 * one[4] for one in own]
        print(
            f"{name}: {sum(one[3] for one in own)} of {len(own)} in range, {np.median(widths):.1f} points wide", end=" "
        )
        print(f"and at most {max(widths, default=0):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="public data sets")
    parser.add_argument("--work", type=Path, required=True, help="a folder for their features and their results")
    parser.add_argument("--studies", type=int, default=32, help="on each data set")
    parser.add_argument("--write", action="store_true", help="replace the curves of the package")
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
    report(measured)
    if flags.write:
        curves = fitted([point for own in measured.values() for point in own])
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in curves.items())
        (Path(__file__).parents[1] / "plugin/forecast/curves.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
