"""The cost of voting beside other nearest-neighbour searches, and how a whole run grows with the number of images."""

import argparse
import multiprocessing
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from lightning_wgt import Notice, synthesize
from lightning_wgt.synthesis.private.terms import terms_of, weighted_sum
from lightning_wgt.synthesis.queries import Votes


def voting() -> None:
    rows, candidates, weights = torch.randn(6000, 512), torch.randn(10_000, 512), torch.ones(6000, dtype=torch.float64)
    product = torch.empty(6000, 10_000)
    votes = Votes("", [candidates], False)
    searches: dict[str, Callable[[], object]] = {
        "matrix product": lambda: torch.mm(rows, candidates.T, out=product),
        "voting": lambda: weighted_sum(votes, 0, terms_of(votes, 0, rows), weights),
        "cdist and topk": lambda: torch.cdist(rows, candidates).topk(1, largest=False),
        "scikit-learn": lambda: NearestNeighbors(n_neighbors=1).fit(candidates.numpy()).kneighbors(rows.numpy()),
    }
    best = dict.fromkeys(searches, np.inf)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for _ in range(3):
            for name, search in searches.items():
                start = time.perf_counter()
                search()
                best[name] = min(best[name], time.perf_counter() - start)
    for name, seconds in best.items():
        print(f"{name:15} {seconds:.2f} s  {seconds / best['matrix product']:.2f} ×")


def _synthesize(source: Path) -> tuple[float, int]:
    warnings.simplefilter("ignore", Notice)
    torch.set_num_threads(1)
    start = time.process_time()
    synthesize(source, 1.0)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measure(title: str, source: Path) -> float:
    """In a process of its own, for a true peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, kilobytes = pool.submit(_synthesize, source).result()
    print(f"{title}: {seconds:.0f} s of one core, {kilobytes / 2**20:.1f} GB", flush=True)
    return seconds


def many() -> None:
    seconds = []
    for count in (60_000, 600_000):
        with tempfile.TemporaryDirectory() as folder:
            pixels = np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype=np.uint8)
            np.savez(Path(folder, "images.npz"), train_images=pixels, train_labels=np.arange(count) % 10)
            del pixels
            seconds.append(_measure(f"{count} grey images of 28×28", Path(folder, "images.npz")))
    print(f"Ten times the images take {seconds[1] / seconds[0]:.1f} × the time")


def large() -> None:
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(20_000):
            Path(folder, str(index % 4)).mkdir(exist_ok=True)
            coarse = Image.fromarray(generator.integers(256, size=(14, 14, 3), dtype=np.uint8))
            coarse.resize((224, 224), Image.Resampling.BILINEAR).save(Path(folder, str(index % 4), f"{index}.jpg"))
        _measure("20,000 colour JPEG files of 224×224", Path(folder))


CASES = {case.__name__: case for case in (voting, many, large)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    for name in parser.parse_args().cases or CASES:
        CASES[name]()
