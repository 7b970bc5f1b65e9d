"""Test accuracy of the `dpsgd` arm's recipe, or of changes to it, by our DP-SGD or by Opacus."""

import argparse
import itertools
import json
import tempfile
import time
import warnings
from pathlib import Path

import torch
from scoring import scores_of

from lightning_wgt import console, read_images
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.fitting import fit_arm
from lightning_wgt.comparison.recipes import recipes_for
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.data.partition import hold_out
from lightning_wgt.data.splits import Splits
from lightning_wgt.privacy.events import Budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a source with a test split")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 3])
    parser.add_argument("--arms", nargs="+", choices=["dpsgd", "opacus"], default=["dpsgd"])
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--recipe", type=json.loads, default={}, help="changes, such as '{\"epochs\": 20}'")
    parser.add_argument("--validation", action="store_true", help="score on a tenth of the training split, for tuning")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    console.quiet_lightning()
    torch.set_num_threads(1)
    train = read_images(options.data)
    train, test = hold_out(train, 0.1, "tuning") if options.validation else (train, read_images(options.data, "test"))
    recipes = recipes_for(options.arms, {"dpsgd": options.recipe})
    for epsilon, (arm, recipe) in itertools.product(options.epsilon, recipes.items()):
        for repeat in range(options.runs):
            with tempfile.TemporaryDirectory() as folder:
                run = Run(ARMS[arm], repeat, Budget(epsilon, 1e-5), recipe, 1, "cpu", Settings(Path(folder), [epsilon]))
                run = run.sized(train)
                start = time.monotonic()
                model, _ = fit_arm(run, Splits(train, test.subset([]), test), None, [])
            seconds = time.monotonic() - start
            accuracy = scores_of(model, test)["accuracy"]
            print(f"{arm} at ε = {epsilon:g}: {100 * accuracy:.2f} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
