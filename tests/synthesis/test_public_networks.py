"""Releases that are made in the features of public networks, here timm's tiny test models with random weights."""

import hashlib
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import assert_all_refused, bars, on_ranks, trainer, weights_of, write_folders
from test_release import linear
from test_synthesis import independent_epsilon, pixels, usefulness

from lightning_wgt import PEDataModule, Release, UsageError, synthesize
from lightning_wgt.audit.copies import audit_features
from lightning_wgt.cli.main import main
from lightning_wgt.data.images import ImageSet
from lightning_wgt.privacy.events import Budget
from lightning_wgt.synthesis.candidates import CandidateSource
from lightning_wgt.synthesis.method import Method
from lightning_wgt.synthesis.noisy_queries import NoisyQueries
from lightning_wgt.synthesis.pretrained import targets
from lightning_wgt.synthesis.pretrained.engine import plan_pretrained
from lightning_wgt.synthesis.queries import CONSTANT_PART, FEATURE_PART
from lightning_wgt.synthesis.release.release import ledger_of
from lightning_wgt.synthesis.spaces.networks import DEFAULT_NETWORKS, PublicNetwork, chosen_networks

CPU = torch.device("cpu")
BRIEF = {"population": 2, "steps": 2, "rounds": 2}


def tiny(folder, name="test_resnet"):
    return f"{name}={weights_of(name, folder)}"


def stripes(count, seed=0):
    """Fine stripes at any phase, which run across or down. The classes' mean images are equal."""
    generator, labels = np.random.default_rng(seed), np.arange(count) % 2
    waves = np.sin(np.arange(24) * np.pi / 3 + generator.uniform(0, 2 * np.pi, (count, 1, 1, 1))).repeat(24, axis=2)
    waves = np.where(labels[:, None, None, None], waves, waves.swapaxes(2, 3))
    return ImageSet(
        (0.5 + 0.3 * waves + generator.normal(0, 0.02, waves.shape)).astype("f4"), labels, ["down", "across"]
    )


@pytest.mark.slow
def test_the_network_s_votes_alone_teach_a_texture_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "_PLAIN_WEIGHTS", dict.fromkeys(targets._PLAIN_WEIGHTS, 0.0))
    release = synthesize(stripes(600), 4.0, pretrained=tiny(tmp_path), population=4)
    assert independent_epsilon(ledger_of(release)) == pytest.approx(4.0, rel=2e-3)
    network, real = PublicNetwork(tiny(tmp_path), (1, 24, 24), CPU), stripes(100, seed=1)
    features = network(release.take(range(len(release))))
    means = torch.stack([features[release.labels == label].mean(dim=0) for label in (0, 1)])
    guesses = torch.cdist(network(real.take(range(100))), means).argmin(dim=1)
    assert np.mean(guesses.numpy() == real.labels) > 0.9


@pytest.mark.slow
def test_two_networks_make_a_balanced_release_that_names_them_and_no_path(tmp_path):
    networks = [tiny(tmp_path, name) for name in ("test_vit", "test_resnet")]
    release = synthesize(bars((400, 100)), 8.0, pretrained=networks, population=2, steps=8, images=20)
    assert np.bincount(release.labels).tolist() == [10, 10]
    assert len(np.unique(pixels(release), axis=0)) == 20
    assert usefulness(release, bars(seed=1)) > 0.95
    release.save(tmp_path / "release")
    card = (tmp_path / "release/DATACARD.md").read_text()
    for name, file in (network.split("=") for network in networks):
        assert f"{name} (SHA-256 {hashlib.sha256(Path(file).read_bytes()).hexdigest()})" in card
    assert all(words in card for words in ("not for diagnosis", "](DATACARD.png)"))
    assert np.asarray(Image.open(tmp_path / "release/DATACARD.png")).std() > 0
    assert str(tmp_path) not in card + (tmp_path / "release/release.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("images", "options"),
    [
        (bars((50,)), {"labelled": False}),
        (bars((50, 0, 1)), {}),
        (bars(channels=3), {"size": (9, 30)}),
        (bars((6, 6)), {"size": 224}),
        (bars(), {"groups": np.arange(80) // 4}),
        (ImageSet(np.zeros((40, 1, 8, 8), "u1"), np.arange(40) % 20, list("abcdefghijklmnopqrst")), {}),
    ],
    ids=["one class", "tiny classes", "colour", "large", "patients", "many blank classes"],
)
@pytest.mark.parametrize("epsilon", [0.01, 50.0])
def test_unusual_data_gives_every_class_its_images_within_the_budget(tmp_path, images, options, epsilon):
    release = synthesize(images, epsilon, pretrained=tiny(tmp_path), **BRIEF, **options)
    assert np.bincount(release.labels).tolist() == [30] * len(images.classes)
    assert pixels(release).std() > 0
    spent = [json.loads(line)["event"]["noise_multiplier"] ** -2 for line in ledger_of(release).splitlines()[1:]]
    assert sum(spent) == pytest.approx(spent[0] / 0.02), "the class counts take 2% of the budget"
    assert ("one patient" in release.statement) == ("groups" in options)


def test_effort_scales_the_public_work_and_not_the_votes():
    queries, sizes = NoisyQueries(None, Budget(1, 1e-5), "gaussian", 2), torch.tensor([1120.0, 1120.0])
    plain, more = (plan_pretrained(Method(pretrained=True), queries, sizes, effort) for effort in (1, 16))
    assert (more.population, more.steps, more.images) == (8 * plain.population, 2 * plain.steps, 8 * plain.images)
    assert more.rounds == plain.rounds


def test_count_votes_are_taken_in_the_features_too(tmp_path):
    release = synthesize(bars(), 8.0, pretrained=tiny(tmp_path), votes="counts", rounds=2, population=4, images=8)
    assert (len(release), "made with test_resnet" in release.statement) == (8, True)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_an_image_s_features_are_exactly_the_same_beside_any_others(tmp_path, name):
    network, images = PublicNetwork(tiny(tmp_path, name), (1, 12, 12), CPU), torch.rand(20, 1, 12, 12)
    others = torch.cat([images[:1] * torch.nan, 100 * torch.rand(2, 1, 12, 12), images[17:]])
    assert network(images)[17:].equal(network(others)[3:])


def test_a_classifier_for_the_class_offsets_is_the_head():
    weights = torch.linalg.qr(torch.randn(30, 4)).Q.T
    head = torch.cat([7 * weights, torch.randn(4, 1)], dim=1)
    offsets, _ = targets.class_offsets(head)
    points = torch.randn(500, 30)
    logits = FEATURE_PART * points @ head[:, :-1].T + CONSTANT_PART * head[:, -1]
    assert torch.cdist(points, offsets).argmin(dim=1).equal(logits.argmax(dim=1))


def test_ways_to_name_the_networks(tmp_path):
    file = weights_of("test_resnet", tmp_path)
    assert (chosen_networks(True), chosen_networks(False)) == (DEFAULT_NETWORKS, ())
    assert chosen_networks(" timm/resnet18, test_vit=a b.pth") == ("resnet18", "test_vit=a b.pth")
    assert chosen_networks(file) == chosen_networks(Path(file)) == (f"{DEFAULT_NETWORKS[0]}={file}",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pretrained": "resnet19"}, "timm model's name"),
        ({"pretrained": 1}, "must be True"),
        ({"pretrained": "test_resnet=missing.pth"}, "do not exist"),
        ({"pretrained": "test_vit=test_resnet.safetensors"}, "does not hold the weights"),
        ({"pretrained": "test_resnet=broken.safetensors"}, "trial before any budget"),
        ({"size": 4}, "at least 8 pixels"),
        ({"embedder": "pixels"}, "Leave out embedder"),
        ({"pretrained": False, "steps": 5}, "steps= needs pretrained="),
        ({"pretrained": False, "effort": 2}, "effort= needs pretrained="),
        *(({"effort": effort}, "from 0.01 to 100") for effort in (0, True, "2", float("nan"), 1e9)),
    ],
)
def test_a_model_that_cannot_serve_is_refused_before_any_budget_is_spent(options, message):
    weights = load_file(weights_of("test_resnet", "."))
    save_file(weights | {"conv1.0.weight": weights["conv1.0.weight"] * torch.nan}, "broken.safetensors")
    with pytest.raises(UsageError, match=message):
        synthesize(bars(), 1.0, **{"pretrained": tiny("."), **options}, cache_dir="cache")
    assert not Path("cache/ledger.jsonl").exists()


def move_until_killed(rank, folder, network, batches):
    descend, moved = CandidateSource.descend, []

    def counted(*arguments):
        if len(moved) == batches:
            os.kill(os.getpid(), signal.SIGKILL)
        moved.append(None)
        return descend(*arguments)

    CandidateSource.descend = counted
    release = synthesize(bars(), 5.0, pretrained=network, population=48, steps=1, images=96, cache_dir=folder)
    return pixels(release), len(moved)


@pytest.mark.slow
def test_a_killed_run_keeps_its_answers_and_its_finished_batches(tmp_path):
    cache, network = tmp_path / "cache", tiny(tmp_path)
    assert on_ranks(1, move_until_killed, cache, network, 2, may_fail=True) == ["no result"]
    ledger, afresh = (cache / "ledger.jsonl").read_bytes(), shutil.copytree(cache, tmp_path / "afresh")
    for file in (afresh / "kept").iterdir():
        file.rename(file.with_name(f"the user's own {file.name}"))

    save_file({name: 2 * w for name, w in load_file(network.split("=")[1]).items()}, tmp_path / "other.safetensors")
    with pytest.raises(UsageError, match="public models"):
        synthesize(
            bars(),
            5.0,
            pretrained=f"test_resnet={tmp_path}/other.safetensors",
            population=48,
            steps=1,
            images=96,
            cache_dir=cache,
        )

    ((resumed, few),), ((whole, all_),) = (on_ranks(1, move_until_killed, f, network, None) for f in (cache, afresh))
    assert len(list((afresh / "kept").iterdir())) == 2
    assert (few, all_, np.array_equal(resumed, whole)) == (1, 3, True)
    assert ((cache / "ledger.jsonl").read_bytes(), (cache / "kept").exists()) == (ledger, False)


def test_a_cache_of_the_first_release_is_not_continued_with_networks(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "formats/version1", tmp_path / "stored")
    with pytest.raises(UsageError, match=r"spent with pretrained=\[\]"):
        synthesize(stored / "scans.npz", 4, images=40, pretrained=tiny(tmp_path), cache_dir=stored / "unfinished")


def fit_together(rank, folder, networks, as_sites):
    descend, moved = CandidateSource.descend, []
    CandidateSource.descend = lambda *arguments: moved.append(None) or descend(*arguments)
    images = bars((200, 0) if rank else (0, 200), seed=rank) if as_sites else bars((200, 200))
    data = PEDataModule(
        images,
        8.0,
        cache_dir=folder,
        sites=as_sites,
        pretrained=networks[rank],
        method={"population": 48, "steps": 2, "images": 192},
    )
    trainer(strategy="wgt", devices=2, max_steps=1).fit(linear(), data)
    return pixels(data.release), usefulness(data.release, bars(seed=9)), len(moved)


@pytest.mark.slow
@pytest.mark.parametrize("as_sites", [False, True])
def test_ranks_and_sites_share_the_gradient_steps(tmp_path, as_sites):
    first, second = on_ranks(2, fit_together, tmp_path / "cache", [tiny(tmp_path)] * 2, as_sites)
    assert np.array_equal(first[0], second[0])
    assert (first[1] > 0.95, first[2], second[2]) == (True, 2, 1)
    ledgers = [file.read_text() for file in (tmp_path / "cache").rglob("ledger.jsonl") if file.parent.name != "release"]
    assert [independent_epsilon(text) for text in ledgers] == pytest.approx([8.0] * (1 + as_sites), rel=2e-3)


@pytest.mark.slow
def test_sites_with_different_weights_answer_nothing(tmp_path):
    network = tiny(tmp_path)
    save_file({name: 2 * w for name, w in load_file(network.split("=")[1]).items()}, tmp_path / "other.safetensors")
    networks = [network, f"test_resnet={tmp_path}/other.safetensors"]
    assert_all_refused(
        on_ranks(2, fit_together, tmp_path / "cache", networks, True, may_fail=True), "different weights"
    )
    assert [len(file.read_text().splitlines()) for file in tmp_path.rglob("ledger.jsonl")] == [1, 1]
    on_ranks(2, fit_together, tmp_path / "cache", [network] * 2, True)


def test_a_copy_that_only_the_features_show_is_found():
    private, held_out, unrelated = (bars(seed=seed) for seed in range(3))
    negatives = ImageSet(255 - private._pixels, private.labels, private.classes)

    def blind_to_sign(images):
        return (images - 0.5).abs().flatten(1)

    assert audit_features(negatives, private, held_out, blind_to_sign)["near_copies"] == len(private)
    assert audit_features(unrelated, private, held_out, blind_to_sign)["copied"] is False


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["--pretrained {}", "--config run.yaml"])
def test_the_command(typed):
    write_folders("scans", bars())
    Path("run.yaml").write_text(f"pretrained:\n  - {tiny('.')}")
    assert main(f"synthesize --data scans --epsilon 8 --out out --images 4 {typed.format(tiny('.'))}".split()) == 0
    assert "made with test_resnet" in Release.load("out").statement
