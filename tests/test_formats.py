"""Files that earlier releases wrote, from `scans.npz` beside them. They are never edited, and must always open."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapes
import torch
from PIL import Image
from support import Net, bars, flat, loader, on_ranks, trainer, weights_of

from lightning_wgt import Cohort, ImageDataModule, Pool, Release, UsageError, read_images, synthesize
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.cli.main import main
from lightning_wgt.comparison import results
from lightning_wgt.comparison.report import findings
from lightning_wgt.files import checksum_of
from lightning_wgt.models import Classifier
from lightning_wgt.peers.roster import Card, Roster
from lightning_wgt.privacy.cohort import entries_of
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.spending import total_epsilon
from lightning_wgt.synthesis.release.release import networks_of

COMPARE = "compare --epsilon 4 --devices 1 --arms pe_wgt,dpsgd --model lenet --fid-features none --attack-seconds 1"
COMPARE += ' --votes counts --rounds 1 --images 40 --recipes {"pe_wgt":{"epochs":2},"dpsgd":{"epochs":2}}'


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("formats") / "version1", tmp_path / "stored")


def test_a_release(stored):
    release = Release.load(stored / "comparison/release")
    assert (release.epsilon, release.delta, release.private, release.classes) == (4, 1e-5, True, ["0", "1"])
    assert (len(release), release.image_shape, len(release.rounds)) == (40, (1, 8, 8), 2)
    assert "ε = 4" in release.statement


def test_a_roster_a_card_and_a_ledger_of_pooled_noise():
    folder = Path(__file__).with_name("formats") / "version2/pooled"
    roster, ledger = Roster.load(folder / "roster.json"), Ledger.copy_of(folder / "ledger.jsonl")
    assert (roster.names, roster.listeners, roster.cards[0]) == (["A", "B", "C"], [0, 2], Card.load(folder))
    assert [(terms.roster, terms.colluding) for terms in ledger.terms] == [(roster.members_digest, 1)]
    assert [(name, event.noise_multiplier) for name, event in ledger.entries] == [("votes", 3)]
    assert ledger.result("votes").steps.tolist() == [-1702, 562, 3146]


def test_a_combined_release_with_a_public_model(stored):
    """It is of format 2, and combines the release of format 1 with one that a tiny network made."""
    release = Release.load(Path(__file__).with_name("formats") / "version2/combined")
    assert (release.epsilon, release.classes, len(release), networks_of(release)) == (
        4,
        ["0", "1"],
        44,
        ["test_resnet"],
    )
    assert all(
        words in release.statement for words in ("test_resnet (SHA-256", "combine 2 releases that were declared")
    )
    with pytest.raises(UsageError, match="twice"):
        Release.combine([release, Release.load(stored / "comparison/release")])


def test_a_cache_gives_its_release_and_spends_nothing(stored):
    (cache,) = stored.glob("comparison/private/pe_wgt*/evolution")
    ledger = (cache / "ledger.jsonl").read_bytes()
    release = synthesize(stored / "scans.npz", 4, votes="counts", rounds=1, images=40, cache_dir=cache)
    assert torch.equal(release.take(range(40)), Release.load(stored / "comparison/release").take(range(40)))
    assert (cache / "ledger.jsonl").read_bytes() == ledger


@pytest.mark.parametrize("answers", [3, 8, 100])
def test_an_unfinished_run_of_guided_votes_goes_on_with_the_same_questions(stored, answers):
    def questions():
        return [(entry["name"], entry["event"]) for entry in map(json.loads, ledger.read_text().splitlines()[1:])]

    ledger = stored / "unfinished/ledger.jsonl"
    planned, kept = questions(), "".join(ledger.read_text().splitlines(keepends=True)[: 1 + answers])
    ledger.write_text(kept)
    assert len(synthesize(stored / "scans.npz", 4, images=40, cache_dir=ledger.parent)) == 40
    assert ledger.read_text().startswith(kept)
    assert questions() == [(name, pytest.approx(event)) for name, event in planned]


@pytest.mark.slow
def test_results_and_a_comparison_that_is_resumed(stored):
    before = json.loads((stored / "comparison/results.json").read_text())
    assert "pe_wgt" in results.as_text(before)
    assert {own.membership for _, own in findings.of_each_arm(before)} == {"could not tell"}
    assert "ε = 4" in findings.in_short(before)[0]
    assert main([*COMPARE.split(), "--data", f"{stored}/scans.npz", "--out", f"{stored}/comparison", "--resume"]) == 0
    after = json.loads((stored / "comparison/results.json").read_text())
    assert (after["runs"], after["total_epsilon"]) == (before["runs"], before["total_epsilon"])


@pytest.mark.slow
def test_a_comparison_that_left_out_the_val_split_goes_on_without_it(stored):
    """The first release read a `val` split and used it nowhere, so with one it would have written this same folder."""
    with np.load(stored / "scans.npz") as arrays:
        val = {"val_images": 255 - arrays["train_images"][:10], "val_labels": arrays["train_labels"][:10]}
        np.savez(stored / "with_val.npz", **arrays, **val)
    before = json.loads((stored / "comparison/results.json").read_text())

    def compare(out, *flags):
        assert main([*COMPARE.split(), "--data", f"{stored}/with_val.npz", "--out", f"{stored}/{out}", *flags]) == 0
        return json.loads((stored / out / "results.json").read_text())

    for _ in range(2):
        after = compare("comparison", "--resume")
        assert (after["runs"], after["data"]["train_images"]) == (before["runs"], before["data"]["train_images"])
    for flags in ([], ["--resume"]):
        new = compare("new", "--arms", "dpsgd", *flags)["data"]
        assert (new["train_images"] - 10, new["test_images"]) == tuple(
            before["data"][name] for name in ("train_images", "test_images")
        )


def test_a_cohort(tmp_path):
    """It has a release with Gaussian noise, one with Laplace noise, and DP-SGD at two uneven sites."""
    cohort = Cohort(shutil.copytree(Path(__file__).with_name("formats") / "cohort1", tmp_path / "cohort"))
    spent, runs = cohort.spent, [entry.spending for entry in entries_of(cohort)]
    assert (cohort.epsilon, cohort.delta, len(runs)) == (5, 1e-5, 3)
    assert spent == pytest.approx(total_epsilon(runs, 1e-5), rel=1e-6)
    synthesize(bars(), 1, votes="counts", rounds=1, images=4, cohort=cohort)
    assert spent < cohort.spent < spent + 1


def fit_sites(rank, folder, resume, callbacks=()):
    model = Net(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2)), torch.optim.Adam)
    private = DPSGD(2.0, ledger_dir=folder / "ledgers")
    data = ImageDataModule(folder / "scans.npz", 8, partition="shuffled", val_fraction=0)
    fitting = trainer(strategy="wgt", devices=2, max_steps=6, callbacks=[private, *callbacks])
    fitting.fit(model, data, ckpt_path=resume)
    return fitting.global_step, private.spent, flat(model)


@pytest.mark.slow
def test_a_checkpoint_of_two_sites_under_dpsgd_and_their_ledgers(stored):
    """It was saved after step 3 of 6, and the run died after step 4."""
    first, second = on_ranks(2, fit_sites, stored, stored / "sites.ckpt")
    assert first[:2] == (5, pytest.approx(2, abs=0.01))
    assert np.array_equal(first[2], second[2])


def test_a_classifier_s_checkpoint(stored):
    assert Classifier.load_from_checkpoint(stored / "classifier.ckpt")(torch.zeros(1, 1, 8, 8)).shape == (1, 2)


def test_a_checkpoint_under_dpsgd_with_patients(tmp_path):
    """It is of format 2, and was saved after step 3 of 6."""
    folder = shutil.copytree(Path(__file__).with_name("formats") / "version2/dpsgd", tmp_path / "stored")
    private = DPSGD(2.0, groups=[index // 2 for index in range(64)], ledger_dir=folder / "ledgers")
    fitting = trainer(max_steps=6, callbacks=[private])
    fitting.fit(Net(), loader(), ckpt_path=folder / "patients.ckpt")
    assert (fitting.global_step, private.spent) == (6, pytest.approx(2, abs=0.01))
    assert "one patient" in private.statement


@pytest.mark.slow
def test_an_unfinished_arm_with_a_noisy_count_and_its_cohort(stored):
    """The comparison and the cohort are of format 2, and the ledger and the checkpoint of format 3.

    The run died in its fourth step.
    """
    shutil.copytree(Path(__file__).with_name("formats") / "version3", ".", dirs_exist_ok=True)
    (ledger,) = Path("comparison").rglob("*.jsonl")
    before, flags = ledger.read_text(), '--epsilon 4 --arms dpsgd --model lenet --recipes {"dpsgd":{"epochs":4}}'
    flags += f" --attack-seconds 0.1 --data {stored}/scans.npz --cohort cohort --out comparison"
    assert main(["compare", *flags.split()]) == 0
    outcome = json.loads(Path("comparison/results.json").read_text())
    assert (outcome["total_epsilon"], len(entries_of(Cohort("cohort")))) == (4, 1)
    assert ledger.read_text().startswith(before)
    assert outcome["runs"][0]["recipe"]["steps"] == len(Ledger.copy_of(ledger).entries) - 2


@pytest.mark.parametrize(
    "damage", [lambda c: c["entries"].pop(0), lambda c: c["entries"][1]["spending"].update(sites=[])]
)
def test_a_cohort_without_a_checksum_is_checked_by_its_totals(damage):
    content = json.loads((Path(__file__).with_name("formats") / "cohort1/cohort.json").read_text())
    damage(content)
    Path("cohort.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match="damaged"):
        Cohort(".")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["networks", "findings"])
@pytest.mark.parametrize("answers", [2, 9])
def test_an_unfinished_run_of_format_2_goes_on_with_its_own_questions(kind, answers):
    """One has a public network and a pool, and the other multi-label images. A new run would ask other questions."""

    def questions():
        return {entry["name"]: entry["event"] for entry in map(json.loads, ledger.read_text().splitlines()[1:])}

    folder = shutil.copytree(Path(__file__).with_name("formats") / "version2/unfinished", Path("stored"))
    ledger, run, options = folder / kind / "ledger.jsonl", folder / kind / "run.json", {"multilabel": True}
    planned, kept = questions(), "".join(ledger.read_text().splitlines(keepends=True)[: 1 + answers])
    ledger.write_text(kept)
    if kind == "networks":
        weights = weights_of("test_resnet", ".")  # They are too large to store, so the copy gets the checksum of these.
        run.write_text(re.sub("SHA-256 [0-9a-f]+", f"SHA-256 {checksum_of(Path(weights))}", run.read_text()))
        options = {"pretrained": f"test_resnet={weights}", "generator": Pool(folder / "pool.npz"), "steps": 1}
    assert len(synthesize(folder / f"{kind}.npz", 4, images=8, rounds=2, cache_dir=ledger.parent, **options)) == 8
    assert ledger.read_text().startswith(kept)
    assert questions() == {name: pytest.approx(event) for name, event in planned.items()}


def test_a_release_without_families_and_its_export(stored):
    release = Release.load(stored / "comparison/release")
    assert np.array_equal(release.probabilities, np.eye(2)[release.labels])
    release.save("again")
    Release.load("again").export("kit", val_fraction=0.2)
    assert "did not record which are variations" in Path("kit/DATACARD.md").read_text()
    exported = read_images(Path(__file__).with_name("formats") / "version2/exported")
    assert (exported.classes, np.bincount(exported.labels).tolist()) == (["=a", "b"], [2, 2])


def test_a_release_and_a_cache_of_format_3():
    folder = shutil.copytree(Path(__file__).with_name("formats") / "version3/evolution", Path("stored"))
    release = Release.load(folder / "from_a_pool")
    assert (len(release), release.probabilities.shape, "with 8 pictures" in release.statement) == (12, (12, 2), True)
    assert 0.5 < release.probabilities.max(axis=1).min() < 1 < len(set(release.families)) <= 8
    assert sum(len(read_images(folder / "kit", split)) for split in ("train", "val")) == 12
    ledger = (folder / "findings/ledger.jsonl").read_text()
    source = Path(__file__).with_name("formats") / "version2/unfinished/findings.npz"
    assert len(synthesize(source, 4, images=8, rounds=2, multilabel=True, cache_dir=folder / "findings")) == 8
    assert ("findings together" in ledger, (folder / "findings/ledger.jsonl").read_text()) == (True, ledger)


def test_a_release_and_a_model_with_masks():
    stored = Path(__file__).with_name("formats") / "version3-masks"
    release = Release.load(stored / "release")
    assert (release.classes, release.targets(range(6)).shape) == (["background", "ball"], (6, 24, 24))
    assert main(["predict", "--model", str(stored / "model"), "--data", str(stored / "scans"), "--out", "masks"]) == 0
    found, true = np.asarray(Image.open("masks/scan.png")), shapes.ball((24, 24), 999)[1]
    assert 2 * (found & true).sum() / (found.sum() + true.sum()) > 0.8
