"""The time and memory that reading a manifest takes, on generated files in the layout of NIH ChestX-ray14."""

import argparse
import csv
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from lightning_wgt import read_images
from lightning_wgt.processes import cores

SIZE, FINDINGS, TABLE = 224, ["Effusion", "Mass", "Nodule", "Edema"], "Data_Entry_2017.csv"
COLUMNS = {"path": "Image Index", "label": "Finding Labels", "patient": "Patient ID"}


def write_image(root: Path, side: int, number: int) -> tuple[Path, list[str]]:
    """Smooth shapes under some grain, which compress about as X-rays do. A finding is a bright patch."""
    chance = np.random.default_rng(number)
    coarse, has = chance.normal(100, 20, (8, 8)).astype(np.float32), chance.random(len(FINDINGS)) < 0.2
    coarse[[2, 2, 5, 5], [2, 5, 2, 5]] += 110 * has
    pixels = np.asarray(Image.fromarray(coarse).resize((side, side))) + chance.integers(0, 6, (side, side))
    file = root / f"images_{number % 12 + 1:03}/images/{number // 3 + 1:08}_{number % 3:03}.png"
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, compress_level=1)
    return file, [name for name, own in zip(FINDINGS, has, strict=True) if own] or ["No Finding"]


def write_layout(root: Path, count: int, side: int) -> list[Path]:
    with multiprocessing.get_context("fork").Pool(cores()) as pool:
        written = pool.map(partial(write_image, root, side), range(count))
    with (root / TABLE).open("w", newline="") as table:
        rows = ([file.name, "|".join(findings), int(file.name[:8])] for file, findings in written)
        csv.writer(table).writerows([COLUMNS.values(), *rows])
    return [file for file, _ in written]


def decode_and_resize(file: Path) -> None:
    with Image.open(file) as image:
        np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BILINEAR))


def seconds_of_a_bare_loop(files: list[Path]) -> float:
    start = time.perf_counter()
    with multiprocessing.get_context("fork").Pool(cores()) as pool:
        pool.map(decode_and_resize, files, chunksize=32)
    return time.perf_counter() - start


def seconds_to_read(root: Path, *, then_an_epoch: bool = False) -> float:
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    images = read_images(root / TABLE, size=SIZE, columns=COLUMNS, multilabel=True, pixel_cache=root.with_name("cache"))
    seconds = time.perf_counter() - start
    for _ in images.batches() if then_an_epoch else ():
        pass
    return seconds


def anonymous_bytes(process: int) -> int:
    """Of a process and its workers. Pages that they share count once, and mapped files do not count."""
    total = 0
    with suppress(OSError, IndexError):
        total += 1024 * int(Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0])
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(anonymous_bytes(int(child)) for child in children.read_text().split())
    return total


def speed(root: Path) -> None:
    files, times = write_layout(root, 3000, 1024), []
    for _ in range(3):
        shutil.rmtree(root.with_name("cache"), ignore_errors=True)
        times.append((seconds_of_a_bare_loop(files), seconds_to_read(root), seconds_to_read(root)))
    print(f"{len(files):,} files of 1,024 pixels. A bare loop: {median(own[0] for own in times):.1f} s")
    print(f"  first read over the bare loop: {median(first / bare for bare, first, _ in times):.2f}")
    print(f"  second start over the first: {median(second / first for _, first, second in times):.1%}")


def scale(root: Path) -> None:
    for count in (10_000, 100_000):
        shutil.rmtree(root.with_name("cache"), ignore_errors=True)
        write_layout(root, count, 64)
        for start in ("first read", "second start"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                reading, peak = pool.submit(seconds_to_read, root, then_an_epoch=True), 0
                while not reading.done():
                    peak = max(peak, sum(anonymous_bytes(own.pid or 0) for own in multiprocessing.active_children()))
                    time.sleep(0.25)
            each = 1000 * reading.result() / count
            print(f"{count:,} files, {start}: {each:.3f} ms a file, peak {peak / 1e9:.2f} GB", flush=True)


def compare(root: Path) -> None:
    write_layout(root, 900, 64)
    flags = f"compare --pretrained --multilabel --epsilon 8 --devices 2 --size 56 --data {root / TABLE} --pixel-cache"
    flags += (
        f" {root.with_name('cache')} --out {root.with_name('out')} --arms nonprivate,pe_wgt,dpsgd --attack-seconds 5"
    )
    columns = [word for role, header in COLUMNS.items() for word in (f"--columns.{role}", header)]
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("lightning-wgt"), *flags.split(), *columns], check=True)
    report = root.with_name("out") / "report.html"
    print(f"A report of {report.stat().st_size:,} bytes after {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, scale, compare)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        parts[parser.parse_args().part](Path(folder, "nih"))
