"""Files are decoded once, and a cache never changes what is read."""

import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import save
from PIL import Image
from support import PROCESSES, on_ranks

from lightning_wgt import Notice, UsageError, read_images
from lightning_wgt.cli.main import main
from lightning_wgt.data import decoding
from lightning_wgt.data.images import fingerprints_of
from lightning_wgt.data.readers import catalog

FILES = 150
DECODE = catalog.decode_file


def logging_decoder(seconds=0.0):
    """It notes each file and process on disk, so that the workers' calls count too."""

    def decode(path):
        with Path("decoded.log").open("a") as log:
            log.write(f"{path.name} {os.getpid()}\n")
        time.sleep(seconds)
        return DECODE(path)

    return decode


def decoded():
    """The files since the last call, without the first one, which every read tries for its size."""
    lines = Path("decoded.log").read_text().splitlines()
    Path("decoded.log").unlink()
    return sorted(line.split()[0] for line in lines if not line.startswith("000.png"))


@pytest.fixture(autouse=True)
def _files(_own_folder_and_seed, monkeypatch):
    monkeypatch.setattr(catalog, "decode_file", logging_decoder())
    for number in range(FILES):
        save(Path(f"data/class{number % 2}/{number:03}.png"), number)


def pixels(pixel_cache="cache", size=10):
    images = read_images("data", size=size, pixel_cache=pixel_cache)
    return images.take(range(len(images)))


def shards():
    return sorted(Path("cache").rglob("*.shard"))


@pytest.mark.slow
def test_each_file_is_decoded_once_and_the_cache_changes_nothing():
    first = pixels()
    assert decoded() == [f"{number:03}.png" for number in range(1, FILES)]
    assert pixels().equal(first)
    assert decoded() == []
    assert pixels(False).equal(first)
    cached, plain = (read_images("data", size=10, pixel_cache=place) for place in ("cache", False))
    assert fingerprints_of(cached).tolist() == fingerprints_of(plain).tolist()
    assert pixels(size=12).shape[2:] == (12, 12)


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_several_processes_decode(monkeypatch):
    monkeypatch.setattr(catalog, "decode_file", logging_decoder(0.005))
    pixels()
    assert len({int(line.split()[1]) for line in Path("decoded.log").read_text().splitlines()} - {os.getpid()}) >= 2


@pytest.mark.slow
def test_by_default_it_is_private_and_announced_and_off_writes_nothing(tmp_path):
    pixels(False)
    assert not (tmp_path / ".cache").exists()
    with pytest.warns(Notice, match="private copy .*lightning-wgt/pixels"):
        pixels(None)
    kept = [tmp_path / ".cache/lightning-wgt/pixels", *tmp_path.glob(".cache/lightning-wgt/pixels/**/*")]
    assert len(kept) > 3
    assert not any(own.stat().st_mode & 0o077 for own in kept)


@pytest.mark.slow
def test_changed_and_removed_files_are_noticed_and_leave_no_pixels_behind():
    before = read_images("data", pixel_cache="cache")
    gone = [(255 * before.take([index])).round().byte().numpy().tobytes() for index in (1, 2)]
    assert all(any(own in shard.read_bytes() for shard in shards()) for own in gone)
    changed = Path("data/class0/002.png")
    status = changed.stat()
    os.utime(save(changed, 999), ns=(status.st_atime_ns, status.st_mtime_ns))
    Path("data/class0/004.png").unlink()
    save(Path("data/class1/new.png"), 998)
    decoded()
    after = pixels(size=None)
    assert decoded() == ["002.png", "new.png"]
    assert after.equal(pixels(False, None))
    assert not any(own in shard.read_bytes() for shard in shards() for own in gone)


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 30, -1])
def test_a_shard_that_was_cut_short_is_made_again(length):
    first = pixels()
    shards()[0].write_bytes(shards()[0].read_bytes()[:length])
    decoded()
    assert pixels().equal(first)
    assert 0 < len(decoded()) < FILES / 2


@pytest.mark.slow
@pytest.mark.parametrize("start", [40, -1200])
def test_damage_inside_a_shard_is_noticed_and_repaired(start):
    first, content = pixels(), bytearray(shards()[0].read_bytes())
    content[start : start + 1000] = bytes(1000)
    shards()[0].write_bytes(content)
    assert pixels().equal(first)
    assert pixels().equal(first)
    decoded()
    assert pixels().equal(first)
    assert decoded() == []


def copies():
    return {shard.parent for shard in shards()}


@pytest.mark.slow
def test_a_copy_goes_when_its_source_is_renamed_or_read_otherwise_but_not_while_it_is_in_use():
    live = read_images("data", size=12, pixel_cache="cache")
    pixels()
    assert len(copies()) == 2
    del live
    pixels()
    (before,) = copies()
    Path("data").rename("renamed")
    read_images("renamed", size=10, pixel_cache="cache")
    assert len(copies() - {before}) == len(copies()) == 1


@pytest.mark.slow
def test_a_mix_of_grey_and_colour_stays_cached():
    save(Path("data/class1/149.png"), 149, mode="RGB")
    pixels(), decoded(), pixels()
    assert decoded() == []


def test_the_command_drops_what_is_stale_lists_the_rest_and_deletes_only_its_own(capsys):
    def command(*flags):
        return main(["cache", "--pixel-cache", "cache", *flags]), capsys.readouterr().out

    pixels()
    (kept,) = copies()
    idle, first_format = (Path(shutil.copytree(kept, f"cache/test-{digit * 16}")) for digit in "01")
    (first_format / "about.json").unlink()
    for file in idle.iterdir():
        os.utime(file, (0, time.time() - 31 * 86_400))
    foreign = [save(Path("cache", name), 0) for name in ("mine.png", "train-1/mine.png", f"{kept.name}/mine.png")]
    status, printed = command()
    assert (status, copies()) == (0, {kept})
    assert f'{Path("data").resolve()} {{"size": [10, 10]}}' in printed
    live = read_images("data", size=10, pixel_cache="cache")
    assert (command("--clear")[0], copies()) == (2, {kept})
    del live
    assert (command("--clear")[0], copies()) == (0, set())
    assert all(map(Path.exists, foreign))


@pytest.mark.slow
def test_16_bits_stay_16_bits_beside_8():
    values = np.arange(30_000, 30_256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(values).save("data/class0/002.png")
    for _ in range(2):
        assert (65_535 * pixels(size=None)[1, 0].double()).round().tolist() == values.tolist()
    assert len(pixels(size=8)[1].unique()) == 64


@pytest.mark.slow
def test_another_process_maps_the_cache_and_manages_without_it():
    images = read_images("data", size=64, pixel_cache="cache")
    packed, expected = pickle.dumps(images), images.take(range(FILES))
    assert len(packed) < FILES * 64 * 64 / 10
    decoded()
    assert pickle.loads(packed).take(range(FILES)).equal(expected)
    assert not Path("decoded.log").exists()
    shutil.rmtree("cache")
    assert images.take(range(FILES)).equal(expected)
    assert pickle.loads(packed).take(range(FILES)).equal(expected)


def read_slowly(rank, folder, seconds):
    os.chdir(folder)
    catalog.decode_file = logging_decoder(seconds)
    return pixels().numpy()


@pytest.mark.slow
def test_ranks_that_start_together_decode_each_file_once():
    one, other = on_ranks(2, read_slowly, Path.cwd(), 0.003)
    assert len(decoded()) == FILES - 1
    assert np.array_equal(one, other)


def is_running(process):
    try:
        return Path("/proc", process, "stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
def test_a_kill_ends_the_workers_and_loses_only_unfinished_work():
    reader = PROCESSES.Process(target=read_slowly, args=(0, Path.cwd(), 0.05))
    reader.start()
    deadline = time.monotonic() + 60
    while len(shards()) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
    workers = {line.split()[1] for line in Path("decoded.log").read_text().splitlines()}
    os.kill(reader.pid, signal.SIGKILL)
    reader.join()
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_running, workers))
    decoded()
    resumed = pixels()
    assert 0 < len(decoded()) <= FILES - 32
    assert resumed.equal(pixels(False))


@pytest.mark.slow
def test_a_place_that_cannot_serve_is_refused_and_the_default_is_passed_over(monkeypatch):
    Path("file").touch()
    with pytest.raises(UsageError, match="pixel cache cannot be used"):
        pixels("file/cache")
    with pytest.raises(UsageError, match="lies among the images"):
        pixels("data/cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("file").absolute()))
    with pytest.warns(Notice, match="without a pixel cache"):
        assert pixels(None).equal(pixels(False))


@pytest.mark.slow
def test_a_small_first_image_does_not_hide_how_much_memory_the_others_take(monkeypatch):
    """The first file has 8 bits and fits the limit, and the others have 16 and do not."""
    monkeypatch.setattr(decoding, "BYTES_KEPT_IN_MEMORY", FILES * 16 * 16)
    assert isinstance(read_images("data", pixel_cache=False)._pixels, np.ndarray)
    Image.fromarray(np.full((16, 16), 65_535, np.uint16)).save("data/class0/002.png")
    images = read_images("data", pixel_cache=False)
    assert not isinstance(images._pixels, np.ndarray)
    assert images[1][0].equal(torch.ones(1, 16, 16))


def test_a_split_that_shrinks_to_a_few_files_leaves_no_pixels_behind(tmp_path):
    read_images("data")
    before = sum(shard.stat().st_size for shard in tmp_path.glob(".cache/**/*.shard"))
    for file in sorted(Path("data").rglob("*.png"))[10:]:
        file.unlink()
    read_images("data", classes=["class0", "class1"])
    assert 0 < sum(shard.stat().st_size for shard in tmp_path.glob(".cache/**/*.shard")) < before / 10
