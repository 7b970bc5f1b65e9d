"""Dice or the mean error of the arms of `compare`, with its splits and recipes, and without its attacks."""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from statistics import fmean

from lightning_wgt import compare, console
from lightning_wgt.comparison.fitting import fit_arm
from lightning_wgt.comparison.preparation import prepare
from lightning_wgt.comparison.results import rows
from lightning_wgt.comparison.scoring import scores_of_a_constant, scores_of_the_arm
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.data.options import Columns, ReadOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--number", metavar="COLUMN", help="predict this column in place of the masks")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 8])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sites", type=int, help="compare WGT with DDP on so many processes, in place of DP-SGD")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    console.quiet_lightning()
    task = "regression" if flags.number else "segmentation"
    with tempfile.TemporaryDirectory() as folder:
        if flags.sites:
            options = {"arms": ["nonprivate", "wgt"], "devices": flags.sites, "repeats": flags.repeats}
            outcome = compare(None, flags.data, task=task, epsilon=1, out=folder, attack_seconds=0.01, **options)
            print(*(f"{row.arm}: {row.mean(row.task.ranking.key):.4f}" for row in rows(outcome)), sep="\n")
            return
        reading = ReadOptions(task=task, columns=Columns(label=(flags.number,)) if flags.number else None)
        settings = Settings(
            Path(folder), flags.epsilon, data=flags.data, arms=["dpsgd"], repeats=flags.repeats,
            pretrained=flags.pretrained, reading=reading,
        )  # fmt: skip
        _, runs, _, splits, _ = prepare(settings)
        key = splits.test.task.ranking.key
        print(f"a constant: {scores_of_a_constant(splits)[key]:.4f}", flush=True)
        found: dict[float, list[float]] = {}
        for run in runs:
            assert run.budget is not None
            start, (model, _) = time.monotonic(), fit_arm(run, splits, None, [])
            found.setdefault(run.budget.epsilon, []).append(score := scores_of_the_arm(model.trainer, splits.test)[key])
            print(f"{run.name}: {score:.4f} in {time.monotonic() - start:.0f} s", flush=True)
        print(*(f"mean at ε = {epsilon:g}: {fmean(scores):.4f}" for epsilon, scores in found.items()), sep="\n")


if __name__ == "__main__":
    main()
