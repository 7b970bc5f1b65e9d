"""The attacks count their work in seconds on one idle core. This shows how long such a second takes here."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

from lightning_wgt.audit.inversion import Attacker, dlg, scale_free, twice_differentiable
from lightning_wgt.audit.membership_audit import train_reference
from lightning_wgt.audit.transcript import Transcript
from lightning_wgt.models import Classifier

CASES = [("lenet", (1, 12, 12)), ("cnn", (1, 28, 28)), ("cnn", (1, 112, 112)), ("resnet18", (3, 64, 64))]


def timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="few enough that no attack ends before")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    print("Seconds on the clock for each second of work")
    for name, shape in CASES:
        network = Classifier(name, num_classes=4, image_shape=shape, group_norm=True)
        images, labels = torch.rand(64, *shape), torch.arange(64) % 4
        network.task.loss(network(images), labels).backward()
        named = dict(network.named_parameters())
        transcript = Transcript("update", {}, {key: p.grad.clone() for key, p in named.items()}, [], 1)
        works = {
            f"{run.__name__} on {count}": partial(run, Attacker(network, shape, (0, 1), count, seconds), transcript)
            for run, count in ((dlg, 1), (scale_free, 1), (scale_free, 16))
        } | {"reference model": partial(train_reference, network, (images, labels), 10**6, seconds)}
        with twice_differentiable():
            print(f"{name}, {shape}:", ", ".join(f"{key} {timed(work) / seconds:.2f}" for key, work in works.items()))


if __name__ == "__main__":
    main()
