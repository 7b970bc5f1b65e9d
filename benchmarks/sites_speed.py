"""The time and the bytes of a step between sites over TLS, beside gloo in the same run. It needs root."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hosts

from lightning_wgt.peers.identity import create_identity
from lightning_wgt.peers.roster import Roster

CASES = ("WGT over gloo", "WGT over TLS", "DP-SGD under WGT", "DP-SGD, pooled")


def at_a_host(steps: int, turns: int) -> None:
    import lightning as L
    import step_timer
    import torch.distributed as dist

    from lightning_wgt import Sites, WGTStrategy
    from lightning_wgt.callbacks import DPSGD

    class Meter(step_timer.Stopwatch):
        """Counts what the host's network card sends, so TLS, gRPC and TCP are all in it."""

        def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
            self.sent: list[int] = []

        def on_train_batch_end(self, *args: Any) -> None:
            super().on_train_batch_end(*args)
            self.sent.append(int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text()))

    step_timer.quiet()
    first, last, found = step_timer.WARM_UP, step_timer.WARM_UP + steps, {case: [] for case in CASES}
    sites = Sites("../roster.json", f"../site{os.environ['RANK']}")
    for case in CASES[:2] * turns + CASES[2:]:
        meter = Meter()
        if case == CASES[0]:
            step_timer.fit(WGTStrategy(), "cnn", last + 2, meter)
        else:
            private = [DPSGD(1.0, pooled=case == CASES[3], public_size=32 * (last + 2))] * (case in CASES[2:])
            with patch.dict(os.environ, clear=True):  # A site runs with plain python, and sees no launcher.
                step_timer.fit(WGTStrategy(sites=sites), "cnn", last + 2, meter, *private)
        found[case].append([(values[last] - values[first]) / steps for values in (meter.times, meter.sent)])
        dist.barrier()
    print(
        "RESULT",
        json.dumps({case: list(map(statistics.median, zip(*own, strict=True))) for case, own in found.items()}),
    )


def measure(count: int, steps: int, turns: int) -> None:
    with hosts.hosts(count, delay_ms=20) as network, tempfile.TemporaryDirectory() as folder:
        addresses = [f"{hosts.address_of(host)}:7443" for host in range(count)]
        cards = [create_identity(Path(folder, f"site{n}"), f"site{n:03}", own) for n, own in enumerate(addresses)]
        Roster(cards).save(Path(folder, "roster.json"))
        script = [__file__, "--at-a-host", "--steps", str(steps), "--turns", str(turns)]
        found = json.loads(network.torchrun(script, Path(folder))[0].partition("RESULT")[2].splitlines()[0])
        print(f"{count} sites, round trip {network.round_trip_ms():.0f} ms")
    for case, (seconds, sent) in found.items():
        ratio = seconds / found[CASES[0]][0]
        print(f"  {case:17} {1000 * seconds:6.1f} ms  {ratio:.2f} × gloo's  {sent / 1000:5.0f} kB sent", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--at-a-host", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.at_a_host:
        at_a_host(options.steps, options.turns)
    else:
        for number in options.sites:
            measure(number, options.steps, options.turns)
