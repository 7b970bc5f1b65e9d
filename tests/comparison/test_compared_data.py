"""Which images a comparison trains on, and what it may know of them when they have patients."""

import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import bars, steps_in, trainer, write_folders

from lightning_wgt import ImageDataModule, UsageError
from lightning_wgt.callbacks import DPSGD
from lightning_wgt.cli.main import main
from lightning_wgt.comparison.arms import ARMS
from lightning_wgt.comparison.preparation import prepare
from lightning_wgt.comparison.recipes import RECIPES
from lightning_wgt.comparison.runs import Run
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.comparison.splits import with_val_in_training
from lightning_wgt.data.images import ImageSet, patients_of
from lightning_wgt.data.splits import Splits
from lightning_wgt.models import Classifier
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.ledger import Ledger

SPLITS = ("train", "val", "test")


def image_set(shades, patients=None):
    pixels = np.array(shades, np.uint8).reshape(-1, 1, 1, 1)
    groups = None if patients is None else np.array(patients, np.uint64)
    return ImageSet(pixels, np.array(shades) % 2, ["even", "odd"], patients=groups)


def shades_of(images):
    return (255 * images.take(range(len(images)))).round().long().flatten().tolist()


def test_val_images_train_unless_they_are_copies():
    splits = with_val_in_training(Splits(image_set([1, 2]), image_set([2, 3, 4, 4, 5]), image_set([5, 6])))
    train = pickle.loads(pickle.dumps(splits.train))
    assert (shades_of(train), train.labels.tolist(), shades_of(splits.test)) == ([1, 2, 3, 4], [1, 0, 1, 0], [5, 6])


def test_a_patient_stays_whole_and_no_test_patient_trains():
    given = Splits(image_set([1, 2], [7, 8]), image_set([3, 4, 5], [7, 9, 10]), image_set([6], [9]))
    train = with_val_in_training(given).train
    assert (shades_of(train), patients_of(train).tolist()) == ([1, 2, 3, 5], [7, 8, 7, 10])


RECORDS = st.tuples(st.sampled_from(SPLITS), st.integers(0, 3), st.integers(0, 2))


def trained_on(records, *, with_patients):
    parts = [[record for record in records if record[0] == split] for split in SPLITS]
    sets = [image_set([r[1] for r in part], [r[2] for r in part] if with_patients else None) for part in parts]
    train = with_val_in_training(Splits(*sets)).train
    return Counter(
        zip(shades_of(train), patients_of(train).tolist(), strict=True) if with_patients else shades_of(train)
    )


@given(st.lists(RECORDS, min_size=4, max_size=20))
def test_one_image_or_patient_decides_nothing_for_the_others(records):
    whole, without = (trained_on(some, with_patients=False) for some in (records, records[1:]))
    assert (whole - without).total() + (without - whole).total() <= 1
    others = trained_on([record for record in records if record[2]], with_patients=True)
    assert others == {record: n for record, n in trained_on(records, with_patients=True).items() if record[1]}


@pytest.mark.parametrize(("arm", "ranks"), [("dpsgd", 1), ("dpsgd_wgt", 2)])
def test_the_schedule_of_dpsgd_counts_patients(arm, ranks):
    run = Run(ARMS[arm], 0, Budget(1, 1e-5), RECIPES[arm], ranks, "cpu", Settings(Path(), [1], dry_run=True))
    sets = [image_set([0] * n, np.arange(n) % 400) for n in (400, 1500)]
    one_each, several = (run.sized(images).schedule(images) for images in sets)
    assert one_each == several
    assert (several.batch_size, several.epochs, several.averaged_steps) == (80, 60, pytest.approx(15))


def manifest(folder, patients, site_of=lambda patient, image: patient % 2):
    """Three images a patient. Of every five patients, one is for testing and one for validation."""
    files = sorted(write_folders(folder, bars((3 * patients // 2,) * 2)).glob("*/*.png"))
    lines = ["path,label,patient,site,split"]
    for image, file in enumerate(files):
        patient = image // 3
        split = {0: "test", 1: "val"}.get(patient % 5, "train")
        lines.append(f"{file.relative_to(folder)},{file.parent.name},p{patient},s{site_of(patient, image)},{split}")
    (folder / "scans.csv").write_text("\n".join(lines))
    return str(folder / "scans.csv")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_patients_at_two_sites(tmp_path, capsys):
    flags = (
        "--epsilon 2 --arms dpsgd,dpsgd_wgt --accelerator cpu --attack-seconds 0.2 --outsiders 0 --out ../out --recipes"
    )
    recipes = json.dumps({arm: {"epochs": 2} for arm in ("dpsgd", "dpsgd_wgt")})
    assert main(["compare", "--data", manifest(tmp_path / "scans", 180), *flags.split(), recipes]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [results["data"][name] for name in ("unit", "train_patients", "train_images")] == ["patient", 144, 432]
    for run in results["runs"]:
        assert 32 < run["recipe"]["batch_size"] < 68, "it is 4√n, for a noisy count n of the 144 patients"
        assert "The number of patients is protected too" in run["statement"]
        assert "432" not in run["statement"]
        assert None not in (run["leakage"][attack] for attack in ("membership", "inversion", "inversion_as_trained"))
    ledgers = [Ledger.copy_of(file) for file in tmp_path.glob("out/private/*/ledgers/*/*.jsonl")]
    assert [0.2 < steps_in(ledger)[-1].sampling_rate < 1 for ledger in ledgers] == [True] * 3
    assert "adding or removing one patient" in capsys.readouterr().out
    assert "number of patients" not in (tmp_path / "out/summary.html").read_text(), "it is not treated as public"


@pytest.mark.parametrize(
    ("arm", "source", "words"),
    [
        ("opacus", {"patients": 40}, "covers single images"),
        ("dpsgd_wgt", {"patients": 10}, "training patients are too few"),
        ("dpsgd_wgt", {"patients": 40, "site_of": lambda patient, image: image % 2}, "would not hold for them"),
    ],
)
def test_what_cannot_cover_these_patients_is_refused_before_any_arm_spends(tmp_path, capsys, arm, source, words):
    data = manifest(tmp_path / "scans", **source)
    assert main(f"compare --data {data} --epsilon 1 --arms pe_wgt,{arm} --out ../out".split()) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_test_image_that_also_trains_is_not_scored():
    write_folders("scans/train", bars())
    write_folders("scans/test", bars((5, 5), seed=1))
    shutil.copy("scans/train/class0/0000.png", "scans/test/class0/again.png")
    splits = prepare(Settings(Path("out"), [1], data="scans", arms=["dpsgd"], outsiders=0.0)).splits
    assert (len(splits.train), len(splits.test), splits.findings["dropped"]) == (80, 10, {"test": 1})


def test_a_class_that_one_image_would_publish_costs_nothing(capsys):
    write_folders("scans", bars((40, 40, 1)))
    assert main(["compare", "--data", "scans", "--epsilon", "1", "--arms", "dpsgd", "--out", "out"]) == 2
    assert "--classes" in capsys.readouterr().err
    with pytest.raises(UsageError, match="rests on a single image"):
        trainer(max_steps=1, callbacks=[DPSGD(1.0)]).fit(Classifier(), ImageDataModule("scans"))
    assert not list(Path().rglob("*.jsonl"))
