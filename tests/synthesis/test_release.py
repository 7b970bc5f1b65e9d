import errno
import os
import re
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import Net, accuracy, assert_all_refused, bars, on_ranks, trainer, write_folders
from torch import nn

from lightning_wgt import Notice, PEDataModule, Pool, Release, UsageError, Warp, read_images, synthesize
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.synthesis.release.release import ledger_of


@pytest.fixture(scope="module")
def release():
    images = bars((30, 30, 30))
    images.classes = ["<script>", "=1+1", "../x"]
    return synthesize(images, 3.0, 1e-6, images=30)


def contents(images):
    return images.take(range(len(images))).numpy().tobytes(), images.labels.tolist(), images.classes


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True])
def test_a_saved_release_loads_whole_and_is_never_overwritten(release, tmp_path, exists):
    folder = tmp_path / "new/release"
    if exists:
        folder.mkdir(parents=True)
    release.save(folder)
    loaded = Release.load(folder)
    assert (contents(loaded), loaded.epsilon, loaded.delta, loaded.statement) == (
        contents(release),
        3.0,
        1e-6,
        release.statement,
    )
    assert list(map(contents, loaded.rounds)) == list(map(contents, release.rounds))
    with pytest.raises(UsageError, match="already holds a release"):
        synthesize(bars(), 1.0).save(folder)
    assert contents(Release.load(folder)) == contents(release)


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_leaves_no_part_of_a_release(release, tmp_path, monkeypatch, exists):
    write_bytes = Path.write_bytes

    def fill_up(path, content):
        if "DATACARD" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    if exists:
        (tmp_path / "release").mkdir()
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        release.save(tmp_path / "release")
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("release.json", b'"format": 3', b'"format": 4', "Upgrade"),
        ("release.json", b'"epsilon": 3.0', b'"epsilon": 1.0', "not that of its ledger"),
        ("release.json", b"{", b"", "damaged"),
        ("images.safetensors", b"labels", b"lebels", "images.safetensors has changed"),
    ],
)
def test_a_damaged_or_newer_release_is_refused(release, tmp_path, name, old, new, message):
    release.save(tmp_path / "release")
    file = tmp_path / "release" / name
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    with pytest.raises(UsageError, match=message):
        Release.load(tmp_path / "release")


@pytest.mark.slow
def test_a_release_holds_no_path_hash_or_exact_count(tmp_path):
    source = write_folders(tmp_path / "ward7", bars((137, 100)))
    synthesize(source, 1.0, images=50, cache_dir=tmp_path / "cache", insecure_seed=0)
    text = " ".join(
        file.read_text()
        for file in (tmp_path / "cache/release").iterdir()
        if file.suffix not in (".safetensors", ".png")
    )
    assert not re.search(r"ward7|[0-9a-f]{20}|\b137\b|\b237\b|result", text.replace("attack results", ""))


def test_exports_read_back_and_class_names_stay_text(release, tmp_path):
    release.export(tmp_path / "npz", "npz")
    assert contents(read_images(tmp_path / "npz/images.npz", classes=release.classes)) == contents(release)
    release.export(tmp_path / "png")
    folders = ["%3Cscript%3E", "%3D1+1", "%2E.%2Fx"]
    exported = read_images(tmp_path / "png/train", classes=folders)
    found, expected = (sorted((image.tolist(), label) for image, label in own) for own in (exported, release))
    assert found == expected
    assert "ε = 3, δ = 1e-06" in (tmp_path / "png/DATACARD.md").read_text()
    assert (tmp_path / "png/ledger.jsonl").read_text() == ledger_of(release)
    with pytest.raises(UsageError, match="not an empty folder"):
        release.export(tmp_path / "png")


@pytest.mark.slow
def test_the_data_module_trains_and_validates_on_synthetic_images_and_tests_on_real_ones(tmp_path):
    real = bars((200, 200))
    data, model = PEDataModule(real, 8.0, method={"images": 400}, insecure_seed=0), Classifier()
    fitting = trainer(max_epochs=3)
    fitting.fit(model, data)
    assert fitting.test(model, data, verbose=False)[0]["test_accuracy"] > 0.95
    for loader, source in (
        (data.train_dataloader(), data.release),
        (data.val_dataloader(), data.release),
        (data.test_dataloader(), real),
    ):
        assert loader.dataset._pixels is source._pixels
    assert contents(PEDataModule(real, 8.0, method={"images": 400}, insecure_seed=0).release) == contents(data.release)


class Counted(Warp):
    varied = 0

    def vary(self, samples, scale):
        self.varied += len(samples)
        return super().vary(samples, scale)


def linear():
    return Net(nn.Sequential(nn.Flatten(), nn.Linear(144, 2)))


def fit_on_a_shared_source(rank, folder):
    # Only rank 0 has the source, and no disk is shared.
    generator = Counted()
    data = PEDataModule(
        "missing" if rank else bars((200, 200)), 8.0, cache_dir=folder / str(rank), generator=generator, val_fraction=0
    )
    for _ in range(2):
        trainer(strategy="wgt", devices=3, max_steps=2).fit(linear(), data)
    return contents(data.release), generator.varied


@pytest.mark.slow
def test_all_ranks_share_one_release_and_the_work_on_it(tmp_path):
    releases, work = zip(*on_ranks(3, fit_on_a_shared_source, tmp_path), strict=True)
    assert releases[0] == releases[1] == releases[2]
    assert min(work) > 0.9 * max(work) > 1000
    assert [path.parent.name for path in tmp_path.glob("*/ledger.jsonl")] == ["0"]
    again, work = zip(*on_ranks(3, fit_on_a_shared_source, tmp_path), strict=True)
    assert (again, work) == (releases, (0, 0, 0))


def fit_as_sites(rank, folder, broken=False):
    own = "/scans/Smith" if broken and rank else bars((300, 0) if rank else (0, 300), seed=rank)
    data, module = (
        PEDataModule(own, 8.0, cache_dir=folder, sites=True, val_fraction=0, method={"images": 600}, insecure_seed=0),
        linear(),
    )
    trainer(strategy="wgt", devices=2, max_epochs=5).fit(module, data)
    return contents(data.release), accuracy(module, bars(seed=9))


@pytest.mark.slow
def test_sites_that_each_lack_a_class_evolve_one_population_from_their_own_ledgers(tmp_path):
    first, second = on_ranks(2, fit_as_sites, tmp_path)
    assert first == second
    assert first[1] > 0.95
    ledgers = [(tmp_path / f"site{rank}/ledger.jsonl").read_text().splitlines() for rank in (0, 1)]
    assert len(ledgers[0]) == len(ledgers[1]) > 10
    assert all(one != other for one, other in zip(*ledgers, strict=True))


@pytest.mark.slow
def test_a_site_s_error_reaches_the_others_without_its_paths(tmp_path):
    results = on_ranks(2, fit_as_sites, tmp_path, True, may_fail=True)
    assert_all_refused(results)
    assert ["Smith" in result.message for result in results] == [False, True]


def fit_briefly(rank, folder, order=(0, 1), stop_at=(None, None), **options):
    """The site `order[rank]` has a disk of its own."""
    record = Ledger.record

    def record_or_stop(ledger, name, *args):
        if name == stop_at[rank]:
            raise UsageError("stopped")
        record(ledger, name, *args)

    Ledger.record = record_or_stop
    own, disk = bars((30, 30), seed=order[rank]), folder / f"disk{order[rank]}"
    options = {"sites": True, "votes": "counts", "rounds": 3, "method": {"images": 20}} | options
    data = PEDataModule(own, 1.0, cache_dir=disk, **options)
    trainer(strategy="wgt", devices=2, max_steps=1).fit(linear(), data)
    return contents(data.release)


def answers_under(folder):
    return [len(file.read_text().splitlines()) - 1 for file in sorted(folder.glob("disk*/site*/ledger.jsonl"))]


@pytest.mark.slow
def test_sites_that_a_fault_parted_by_one_answer_go_on(tmp_path):
    assert_all_refused(on_ranks(2, partial(fit_briefly, stop_at=(None, "round 2")), tmp_path, may_fail=True))
    assert answers_under(tmp_path) == [3, 2]
    first, second = on_ranks(2, fit_briefly, tmp_path)
    assert (first, answers_under(tmp_path)) == (second, [4, 4])
    assert "each of 2 sites" in Release.load(tmp_path / "disk1/site1/release").statement


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "stop_at"), [(0, "round 3"), (1, "round 3"), (1, "round 1"), (0, None)])
def test_a_site_that_lost_its_cache_does_not_answer_again(tmp_path, lost, stop_at):
    on_ranks(2, partial(fit_briefly, stop_at=(stop_at, stop_at)), tmp_path, may_fail=True)
    shutil.rmtree(tmp_path / f"disk{lost}")
    before = answers_under(tmp_path)
    assert_all_refused(on_ranks(2, fit_briefly, tmp_path, may_fail=True), f"rank {lost} has lost its cache")
    assert answers_under(tmp_path) == before


@pytest.mark.slow
def test_a_site_with_another_rank_or_on_its_own_gets_no_second_budget(tmp_path):
    on_ranks(2, partial(fit_briefly, order=(1, 0), stop_at=("census", "census")), tmp_path, may_fail=True)
    on_ranks(2, fit_briefly, tmp_path)
    for changes in ({"order": (1, 0)}, {"order": (1, 0), "test_fraction": 0.5}, {"sites": False}):
        results = on_ranks(2, partial(fit_briefly, **changes), tmp_path, may_fail=True)
        assert_all_refused(results, "would spend a second one")
    with pytest.raises(UsageError, match="would spend a second one"):
        synthesize(bars((30, 30)), 1.0, cache_dir=tmp_path / "disk0")
    assert answers_under(tmp_path) == [4, 0, 0, 4]
    assert not list(tmp_path.glob("disk*/ledger.jsonl"))


@pytest.mark.slow
def test_a_pool_s_overlap_with_a_site_is_counted_only_there(tmp_path):
    results = on_ranks(2, partial(fit_briefly, generator=Pool(bars((30, 30), seed=1))), tmp_path, may_fail=True)
    assert_all_refused(results)
    assert ["The pool holds" in result.message for result in results] == [False, True]


@pytest.mark.slow
def test_ranks_of_one_host_cannot_bring_the_same_images_as_two_sites(tmp_path):
    results = on_ranks(2, partial(fit_briefly, order=(0, 0)), tmp_path, may_fail=True)
    assert_all_refused(results, "would vote twice")
    assert answers_under(tmp_path) == [0, 0]


def fit_with_a_helping_host(rank, folder, fault):
    os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank))
    if fault == "while answering":
        Ledger.record = Mock(side_effect=UsageError("Cannot use Smith.png"))
    source, generator = "/scans/Smith" if fault == "path" else bars(), Pool(bars()) if fault == "pool" else None
    data = PEDataModule(source, 1.0, cache_dir=folder / str(rank), generator=generator)
    trainer(strategy="wgt", num_nodes=2, max_steps=1).fit(linear(), data)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("path", "Smith"), ("pool", "pool holds"), ("while answering", "Smith")])
def test_a_host_that_only_helps_is_not_told_what_is_wrong_with_the_images(tmp_path, fault, words):
    results = on_ranks(2, fit_with_a_helping_host, tmp_path, fault, may_fail=True)
    assert_all_refused(results)
    assert [words in result.message for result in results] == [True, False]


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "RANK", "NODE_RANK", "SLURM_PROCID"])
def test_a_script_s_later_ranks_draw_no_second_release_unawares(tmp_path, monkeypatch, variable):
    draw = partial(synthesize, bars(), 1.0, votes="counts", rounds=1, images=8)
    monkeypatch.setenv(variable, "0")
    first = draw(cache_dir=tmp_path / "shared")
    monkeypatch.setenv(variable, "1")
    with pytest.raises(UsageError, match="cache_dir= that all ranks share"):
        draw()
    assert contents(draw(cache_dir=tmp_path / "shared")) == contents(first)
    with pytest.warns(Notice, match="ε of their releases add up"):
        draw(cache_dir=tmp_path / "own")


@pytest.mark.slow
def test_private_images_in_a_pool_are_found_under_an_intensity_range(tmp_path):
    folder = write_folders(tmp_path / "scans", bars())
    read = read_images(folder, intensity_range=(0, 200))
    for source, options in ((folder, {"intensity_range": (0, 200)}), (read, {}), (read, {"channels": 1})):
        with pytest.raises(UsageError, match="holds 80 of the private images"):
            synthesize(source, 1.0, votes="counts", generator=Pool(folder), **options)


def test_a_cached_release_is_not_returned_for_another_pool(tmp_path):
    draw = partial(synthesize, bars(), 1.0, votes="counts", rounds=1, images=8, cache_dir=tmp_path / "cache")
    assert contents(draw(generator=Pool(bars(seed=1)))) == contents(draw(generator=Pool(bars(seed=1))))
    with pytest.raises(UsageError, match="another pool"):
        draw(generator=Pool(bars(seed=2)))


def test_a_blank_image_in_both_does_not_count_against_a_pool():
    private, public = bars(), bars(seed=1)
    private._pixels[0] = public._pixels[0] = 0
    assert len(synthesize(private, 1.0, votes="counts", rounds=1, images=8, generator=Pool(public))) == 8
