"""How near a private model's own threshold comes to the best one, in small and uneven studies of two classes."""

import argparse
from pathlib import Path

import numpy as np
from forecast import records_of
from sklearn.metrics import roc_curve

from lightning_wgt import console
from lightning_wgt.comparison.stand_in import Embedded, drawn, logits_after_training
from lightning_wgt.privacy.events import Budget

CASES = {"not calibrated": {"calibrate": False}, "calibrated": {}, "a sensitivity of 90%": {"sensitivity": {1: 0.9}}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a public data set of two classes")
    parser.add_argument("--work", type=Path, required=True, help="a folder for its features")
    parser.add_argument("--patients", type=int, default=300)
    parser.add_argument("--share", type=float, default=0.2, help="of the second class")
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--runs", type=int, default=10)
    flags = parser.parse_args()
    console.quiet_lightning()
    flags.work.mkdir(exist_ok=True)
    records = records_of(flags.data, flags.work / f"{Path(flags.data).stem}.safetensors")
    labels, shares = records.labels.numpy(), np.array([1 - flags.share, flags.share])
    for name, options in CASES.items():
        found = []
        for run in range(flags.runs):
            chosen = drawn(labels, [0, 1], shares, flags.patients, np.random.default_rng(run))
            is_in = np.isin(np.arange(len(labels)), chosen)
            train, test = (Embedded(*(own[rows] for own in records)) for rows in (is_in, ~is_in))
            margins = logits_after_training(train, test, Budget(flags.epsilon, 1e-5), **options).diff()[:, 0].numpy()
            false, true, _ = roc_curve(truth := labels[~is_in], margins)
            sensitivity = np.mean(margins[truth == 1] > 0)
            own, best = (sensitivity + np.mean(margins[truth == 0] <= 0)) / 2, (1 + (true - false).max()) / 2
            found.append((own, best, best - own, sensitivity))
        own, best, behind, sensitivity = 100 * np.array(found).T
        print(
            f"{name}: {own.mean():.1f}, at the best threshold {best.mean():.1f}, at most {behind.max():.1f} behind; "
            f"sensitivity {sensitivity.mean():.0f} ({sensitivity.min():.0f} to {sensitivity.max():.0f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
