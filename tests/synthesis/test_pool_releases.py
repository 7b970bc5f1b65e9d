"""Releases from a public pool, in the features of one of timm's tiny test models with random weights."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import bars, bars_for_findings, weights_of, write_folders
from test_synthesis import independent_epsilon, pixels, usefulness

from lightning_wgt import Notice, PEDataModule, Pool, Release, UsageError, synthesize
from lightning_wgt.cli.main import main
from lightning_wgt.data.images import ImageSet
from lightning_wgt.data.release_files import family_numbers
from lightning_wgt.synthesis.pretrained.teacher import Teacher, _damping
from lightning_wgt.synthesis.queries import CONSTANT_PART, FEATURE_PART, ErrorVotes
from lightning_wgt.synthesis.release.release import facts_of, ledger_of


def unlabelled(*parts):
    joined = np.concatenate([part._pixels if isinstance(part, ImageSet) else part for part in parts])
    return ImageSet(joined, np.zeros(len(joined)), ["public"])


def release_from(pool, private=None, **options):
    options = {"pretrained": f"test_resnet={weights_of('test_resnet', '.')}", "images": 120, "steps": 4, **options}
    return synthesize(bars((100, 100)) if private is None else private, 50.0, generator=Pool(pool), **options)


def ancestors(release, pool):
    """The index of each image's picture in the pool."""
    numbers = family_numbers(pool.take(range(len(pool))).numpy()).tolist()
    return np.array(list(map(numbers.index, release.families)))


def test_the_teacher_labels_the_wanted_pictures_within_the_budget():
    public, junk = bars((20, 20), seed=1), np.random.default_rng(0).integers(256, size=(40, 1, 12, 12), dtype="u1")
    release = release_from(pool := unlabelled(public, junk))
    assert independent_epsilon(ledger_of(release)) == pytest.approx(50.0, rel=2e-3)
    found = ancestors(release, pool)
    assert np.mean(found < 40) > 0.95, "the votes choose against the junk"
    assert np.mean(public.labels[found[found < 40]] == release.labels[found < 40]) > 0.95
    assert (np.bincount(release.labels).tolist(), len(np.unique(pixels(release), axis=0))) == ([60, 60], 120)
    assert np.array_equal(release.probabilities.argmax(axis=1), release.labels)
    assert release.probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert len(np.unique(release.probabilities[:, 0])) > 10
    assert (usefulness(release, bars(seed=2)) > 0.95, facts_of(release)["plan"]["population"]) == (True, 0)


@pytest.mark.slow
def test_a_darker_pool_takes_on_the_private_tones():
    public = bars((20, 20), seed=1)
    release = release_from(unlabelled((public._pixels * 0.6).astype("u1")))
    assert facts_of(release)["plan"]["pool_pictures"] == 40
    assert pixels(release).mean() == pytest.approx(pixels(public).mean(), rel=0.15)


@pytest.mark.slow
def test_a_class_that_the_pool_lacks_gets_moved_pictures():
    with pytest.warns(Notice, match="few pictures of class2"):
        release = release_from(pool := unlabelled(bars((20, 20), seed=1)), bars((100, 100, 100)), population=4)
    assert np.bincount(release.labels).tolist() == [40, 40, 40]
    assert np.array_equal(release.probabilities.argmax(axis=1), release.labels)
    assert len(set(ancestors(release, pool)[release.labels == 2])) == 4
    assert independent_epsilon(ledger_of(release)) == pytest.approx(50.0, rel=2e-3)


@pytest.mark.slow
def test_a_pool_of_other_things_only_gives_starting_images():
    junk = np.random.default_rng(0).integers(256, size=(40, 1, 12, 12), dtype="u1")
    with pytest.warns(Notice, match="too unlike"):
        release = release_from(unlabelled(junk), population=4)
    assert (facts_of(release)["plan"]["pool_pictures"], usefulness(release, bars(seed=2)) > 0.95) == (0, True)
    assert independent_epsilon(ledger_of(release)) == pytest.approx(50.0, rel=2e-3)


@pytest.mark.slow
def test_multi_label_pictures_get_their_own_combinations():
    public = bars_for_findings(80, seed=1)
    release = release_from(pool := unlabelled(public), bars_for_findings(400))
    assert np.mean(public.labels[ancestors(release, pool)] == release.labels) > 0.85
    assert np.mean(release.labels.sum(axis=1) > 1) > 0.2
    assert independent_epsilon(ledger_of(release)) == pytest.approx(50.0, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pictures", "options"), [(1, {}), (2, {"labelled": False}), (9, {"groups": np.arange(200) // 4})]
)
def test_tiny_pools_one_class_and_patients(pictures, options):
    release = release_from(unlabelled(bars((pictures,), seed=1)), population=2, images=12, **options)
    assert (len(release), len(set(release.labels))) == (12, len(release.classes))
    assert independent_epsilon(ledger_of(release)) == pytest.approx(50.0, rel=2e-3)


@pytest.mark.slow
def test_a_run_that_was_cut_short_gives_the_same_release():
    pool = unlabelled(bars((20, 20), seed=1))
    first, ledger = release_from(pool, cache_dir="cache"), Path("cache/ledger.jsonl").read_bytes()
    shutil.rmtree("cache/release")
    assert np.array_equal(pixels(release_from(pool, cache_dir="cache")), pixels(first))
    assert Path("cache/ledger.jsonl").read_bytes() == ledger


def test_damping_whitens_and_can_be_folded_into_the_head():
    directions = torch.nn.functional.normalize(torch.randn(500, 6) * torch.tensor([9.0, 3, 1, 1, 1, 1]))
    damping, floor = _damping(directions, 1500.0), 0.01
    variances, axes = torch.linalg.eigh(directions.T @ directions / 500)
    expected = axes * (floor / (variances + floor)).sqrt() @ axes.T
    torch.testing.assert_close(torch.eye(6) - damping @ damping.T, expected, atol=1e-4, rtol=0)
    head = torch.nn.functional.pad(torch.randn(3, 6), (0, 1))
    teacher = Teacher(ErrorVotes("", [torch.zeros(1, 6)] * 3, True, head, damping))
    plain = torch.nn.functional.pad(FEATURE_PART * directions, (0, 1), value=CONSTANT_PART)
    assert (plain @ teacher.undamped_head(directions).T).argmax(1).equal(teacher.logits(directions).argmax(1))


def scans(count, seed):
    coarse = torch.rand(count, 1, 6, 6, generator=torch.Generator().manual_seed(seed))
    smooth = torch.nn.functional.interpolate(coarse, 48, mode="bilinear")
    return ImageSet((255 * smooth).byte().numpy(), np.arange(count) % 2, "ab")


def as_jpeg(picture):
    Image.fromarray(picture[0]).save(file := io.BytesIO(), "jpeg", quality=80)
    return np.asarray(Image.open(file))[None]


@pytest.mark.parametrize("alter", [np.copy, as_jpeg, lambda picture: picture // 2 + 20])
def test_a_pool_with_a_private_image_is_refused_before_any_budget_is_spent(alter):
    private = scans(30, 0)
    with pytest.raises(UsageError, match="holds 1 of the private images"):
        release_from(unlabelled(scans(9, 1), alter(private._pixels[7])[None]), private, cache_dir="cache")
    assert not any(len(file.read_text().splitlines()) > 1 for file in Path().rglob("ledger.jsonl"))


def test_a_compressed_frame_of_a_film_is_recognised_among_its_like():
    frames = scans(5, 0)._pixels.repeat(12, axis=0) + np.random.default_rng(0).integers(
        2, size=(60, 1, 48, 48), dtype="u1"
    )
    with pytest.raises(UsageError, match="holds 1 of the private images"):
        release_from(unlabelled(as_jpeg(frames[7])[None]), ImageSet(frames, np.arange(60) % 2, "ab"))


@pytest.mark.parametrize("command", ["synthesize", "compare --arms pe_wgt"])
@pytest.mark.parametrize("split", ["test", "val"])
def test_the_commands_refuse_a_pool_that_is_a_split_of_the_source(command, split, capsys):
    for seed, name in enumerate(("train", "test", "val")):
        write_folders(f"scans/{name}", bars((20, 20), seed=seed))
    assert main(f"{command} --data scans --epsilon 5 --out out --generator pool:scans/{split}".split()) == 2
    assert "of the private images, and the release would copy them" in capsys.readouterr().err
    assert not list(Path().rglob("ledger.jsonl"))


def test_synthesize_refuses_a_pool_that_holds_the_test_split_of_its_source():
    write_folders("scans/train", bars())
    with pytest.raises(UsageError, match="holds 20 of the private images"):
        synthesize("scans", 1.0, generator=Pool(write_folders("scans/test", bars((10, 10), seed=1))))


def test_a_pool_may_not_hold_the_private_test_images_either():
    data = PEDataModule(private := scans(30, 0), 1.0)
    held_out = data.real_splits().test.take([0]).mul(255).round().byte().numpy()
    for own in (data.real_splits().train.take([0]).mul(255).round().byte().numpy(), held_out):
        with pytest.raises(UsageError, match="holds 1 of the private images"):
            PEDataModule(private, 1.0, generator=Pool(unlabelled(scans(9, 1), own)), cache_dir="cache").setup()


@pytest.mark.slow
def test_the_command_names_the_pool_and_refuses_one_that_cannot_be_read(capsys):
    write_folders("scans", bars((100, 100)))
    write_folders("atlas <1>", bars((20, 20), seed=1))
    for folder in ("empty", "broken"):
        Path(folder).mkdir()
    Path("broken/1.png").write_text("no picture")
    flags = ["--data", "scans", "--epsilon", "50", "--out", "out", "--effort", "0.1"]
    flags += ["--pretrained", f"test_resnet={weights_of('test_resnet', '.')}", "--generator"]
    for pool, cause in (("empty", "no images"), ("broken", "1.png"), ("missing", "does not exist")):
        assert main(["synthesize", *flags, f"pool:{pool}"]) == 2
        assert cause in capsys.readouterr().err
    assert not list(Path().rglob("ledger.jsonl"))
    assert main(["synthesize", *flags, f"pool:{Path('atlas <1>').absolute()}"]) == 0
    card = Path("out/DATACARD.md").read_text()
    assert all(words in card for words in ("pool are in this release", r"atlas \<1\>, with 40 pictures (SHA-256"))
    assert str(Path.cwd()) not in card + Path("out/release.json").read_text()
    assert (len(Release.load("out")), json.loads(Path("out/release.json").read_text())["plan"]["effort"]) == (60, 0.1)
    assert "atlas &lt;1&gt;" in Path("out.private-review/summary.html").read_text()
