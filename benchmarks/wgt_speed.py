"""WGT's step time and memory beside DDP's, in one run. The `delay` and `bandwidth` cases need root."""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import hosts

TIMER = str(Path(__file__).with_name("step_timer.py"))
LOCAL = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def report(title: str, printed: str) -> None:
    seconds = json.loads(printed.partition("RESULT")[2].splitlines()[0])
    print(title)
    for name, value in seconds.items():
        print(
            f"  {name:10} {1000 * value:7.1f} ms a step  {value / seconds['ddp']:.2f} × DDP's time  "
            f"{seconds['ddp'] / value:.2f} × its speed"
        )


def loopback() -> None:
    command = [*LOCAL, "--nproc-per-node", "2", TIMER, "resnet18", "10", "3", "ddp", "wgt", "wgt-plain"]
    report("ResNet-18, 2 ranks on loopback", subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def delay() -> None:
    with hosts.hosts(4, delay_ms=20) as network, tempfile.TemporaryDirectory() as folder:
        printed = network.torchrun([TIMER, "cnn", "40", "1", "ddp", "wgt"], Path(folder))[0]
        report(f"Small CNN, 4 hosts, round trip {network.round_trip_ms():.0f} ms", printed)


def bandwidth() -> None:
    with hosts.hosts(4, megabits=100) as network, tempfile.TemporaryDirectory() as folder:
        printed = network.torchrun(
            [TIMER, "mobilenet_v3_small", "6", "1", "ddp", "ddp-fp16", "wgt", "wgt-16", "wgt-8"], Path(folder)
        )[0]
        report("MobileNetV3-Small, 4 hosts at 100 Mbit/s", printed)


def _peak_bytes(strategy: str, rank: int, ranks: int, peaks: multiprocessing.Queue) -> None:
    import lightning as L
    import step_timer

    if ranks > 1:
        os.environ.update(
            LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="29511"
        )
    step_timer.quiet()
    step_timer.fit(strategy if ranks == 1 else step_timer.STRATEGIES[strategy](), "resnet18", 5, L.Callback())
    peaks.put(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def memory() -> None:
    from lightning_wgt.models.networks import build_network

    copy = sum(parameter.nbytes for parameter in build_network("resnet18", (3, 32, 32), 10).parameters())
    # Freed tensors go back to the system at once, so that the peak is of what was really in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    context, peaks = multiprocessing.get_context("spawn"), {}
    for strategy, ranks in (("auto", 1), ("ddp", 2), ("wgt", 2), ("wgt-8", 2)):
        queue = context.Queue()
        processes = [context.Process(target=_peak_bytes, args=(strategy, rank, ranks, queue)) for rank in range(ranks)]
        for process in processes:
            process.start()
        peaks[strategy] = max(queue.get(timeout=300) for _ in processes)
        for process in processes:
            process.join()
    print("ResNet-18, peak resident memory of a rank over that of one process")
    for strategy in list(peaks)[1:]:
        print(f"  {strategy:10} {(peaks[strategy] - peaks['auto']) / copy:.1f} copies of the parameters")


CASES = {case.__name__: case for case in (loopback, delay, bandwidth, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    for name in parser.parse_args().cases or CASES:
        CASES[name]()
