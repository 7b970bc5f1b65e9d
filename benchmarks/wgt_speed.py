"""WGT's step time and memory beside DDP's, in one run. The `delay` and `bandwidth` cases need root."""

import argparse
import json
import multiprocessing
import operator
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import hosts

TIMER = str(Path(__file__).with_name("step_timer.py"))
BASELINES = ("ddp", "ddp-fp16")
LOCAL = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def report(title: str, printed: str) -> None:
    """Each strategy ran several times, in turn with the others. A ratio is the median of those within one turn."""
    seconds = json.loads(printed.partition("RESULT")[2].splitlines()[0])
    print(title)
    for name, turns in seconds.items():
        ratios = {base: sorted(map(operator.truediv, seconds[base], turns)) for base in BASELINES if base in seconds}
        speeds = [f"{statistics.median(r):.2f} × {base} ({r[0]:.2f} to {r[-1]:.2f})" for base, r in ratios.items()]
        print(f"  {name:11} {1000 * statistics.median(turns):7.1f} ms a step, speed", ", ".join(speeds), flush=True)


def on_this_host(ranks: int, *arguments: str) -> str:
    command = [*LOCAL, "--nproc-per-node", str(ranks), TIMER, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def loopback() -> None:
    for optimizer, others in (("momentum", ["ddp-fp16", "powersgd-4", "wgt-equal"]), ("adam", [])):
        printed = on_this_host(2, "resnet18", "8", "5", "ddp", "wgt", *others, "--optimizer", optimizer)
        report(f"ResNet-18 with {optimizer}, 2 ranks on loopback", printed)


def gpu() -> None:
    import torch

    if not (ranks := torch.cuda.device_count()):
        raise SystemExit("The case 'gpu' needs a GPU, and torch finds none.")
    for optimizer in ("momentum", "adam"):
        strategies = ["ddp", "ddp-fp16", "powersgd-4", "wgt", "wgt-equal", "wgt-8", "wgt-2"]
        printed = on_this_host(
            ranks, "resnet18", "50", "3", *strategies, "--optimizer", optimizer, "--accelerator", "cuda"
        )
        report(f"ResNet-18 with {optimizer}, {ranks} × {torch.cuda.get_device_name()}", printed)


def delay() -> None:
    strategies = ["ddp", "ddp-fp16", "powersgd-4", "wgt", "wgt-staggered"]
    with hosts.hosts(4, delay_ms=20) as network, tempfile.TemporaryDirectory() as folder:
        printed = network.torchrun([TIMER, "cnn", "20", "3", *strategies], Path(folder))[0]
        report(f"Small CNN, 4 hosts, round trip {network.round_trip_ms():.0f} ms", printed)


def bandwidth() -> None:
    with hosts.hosts(4, megabits=100) as network, tempfile.TemporaryDirectory() as folder:
        for title, *arguments in (
            ("", "4", "1", "ddp", "ddp-fp16", "wgt", "wgt-16", "wgt-8"),
            (", compressed further", "10", "3", "ddp-fp16", "powersgd-4", "wgt-4", "wgt-2", "no-exchange"),
        ):
            printed = network.torchrun([TIMER, "mobilenet_v3_small", *arguments], Path(folder))[0]
            report(f"MobileNetV3-Small, 4 hosts at 100 Mbit/s{title}", printed)


def _peak_bytes(strategy: str, optimizer: str, rank: int, ranks: int, peaks: multiprocessing.Queue) -> None:
    import step_timer

    if ranks > 1:
        os.environ.update(
            LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="29511"
        )
    step_timer.quiet()
    step_timer.fit(strategy if ranks == 1 else step_timer.STRATEGIES[strategy](), "resnet18", 5, optimizer=optimizer)
    peaks.put(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def memory() -> None:
    from lightning_wgt.models.networks import build_network

    copy = sum(parameter.nbytes for parameter in build_network("resnet18", (3, 32, 32), 10).parameters())
    # Freed tensors go back to the system at once, so that the peak is of what was really in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    context = multiprocessing.get_context("spawn")

    def peak(strategy: str, optimizer: str, ranks: int) -> int:
        queue = context.Queue()
        jobs = [(strategy, optimizer, rank, ranks, queue) for rank in range(ranks)]
        processes = [context.Process(target=_peak_bytes, args=job) for job in jobs]
        for process in processes:
            process.start()
        largest = max(queue.get(timeout=300) for _ in processes)
        for process in processes:
            process.join()
        return largest

    for optimizer, strategies in (("momentum", ("ddp", "wgt", "wgt-equal", "wgt-8", "wgt-2")), ("adam", ("wgt",))):
        alone = peak("auto", optimizer, 1)
        print(f"ResNet-18 with {optimizer}, peak resident memory of one of 2 ranks over that of one process")
        for strategy in strategies:
            print(f"  {strategy:11} {(peak(strategy, optimizer, 2) - alone) / copy:.2f} copies of the parameters")


CPU_CASES = {case.__name__: case for case in (loopback, delay, bandwidth, memory)}
CASES = CPU_CASES | {"gpu": gpu}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all but gpu)")
    for name in parser.parse_args().cases or CPU_CASES:
        CASES[name]()
