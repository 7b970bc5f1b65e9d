"""Multi-label data from a manifest in NIH's layout to the report and to predictions."""

import csv
import itertools
import json
import shutil
from pathlib import Path

import layouts
import numpy as np
import pytest
from browser import VIEWS, in_a_browser
from sklearn import metrics as reference
from support import bars_for_findings, scores, weights_of

from lightning_wgt.cli.main import main

ARMS = ["nonprivate", "pe_wgt", "dpsgd"]
COLUMNS = ["--columns.path", "Image Index", "--columns.label", "Finding Labels", "--columns.patient", "Patient ID"]
pytestmark = pytest.mark.xdist_group("one multi-label comparison")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multilabel")
    files = [file for file, _, _ in layouts.nih(folder, patients=400)]
    shutil.copy(files[1], files[2])
    flags = "compare --model test_resnet --epsilon 8 --devices 2 --fid-features none --attack-seconds 0.1 --images 200"
    flags += f" --arms {','.join(ARMS)} --out {folder}/out --data {folder}/nih/Data_Entry_2017.csv --multilabel"
    flags += f" --channels 1 --pixel-cache {folder}/pixels --pretrained {weights_of('test_resnet', folder)}"
    assert main([*flags.split(), *COLUMNS]) == 0
    return folder


@pytest.mark.slow
def test_every_arm_learns_each_finding_and_is_attacked(folder):
    results = json.loads((folder / "out/results.json").read_text())
    assert results["data"]["multilabel"]
    assert [run["arm"] for run in results["runs"]] == ARMS
    for run in results["runs"]:
        assert list(run["class_auroc"]) == ["Effusion", "Mass", "No Finding", "Nodule"]
        assert run["auroc"] == pytest.approx(np.mean(list(run["class_auroc"].values())))
        assert run["auroc"] > (0.6 if run["arm"] == "pe_wgt" else 0.8)
        assert 0.3 < run["leakage"]["membership"]["auc"] < 0.7
        assert run["arm"] == "nonprivate" or "one patient" in run["statement"]


@pytest.mark.slow
def test_the_report_has_each_finding_and_the_duplicate(folder):
    page = (folder / "out/report.html").read_text()
    assert all(f'id="{table}"' in page for table in ("aurocs", "recalls", "specificities", "hygiene"))
    assert 'id="confusion' not in page
    for name, view in itertools.product(("report", "summary"), VIEWS):
        with in_a_browser(folder / f"out/{name}.html", *view) as shown:
            assert "Its mean AUROC" in shown.inner_text("#answer")
    assert "1 duplicates in" in page or "1 identical images are in both" in page


@pytest.mark.slow
def test_predict_gives_each_finding_a_probability_of_its_own(folder):
    expected = layouts.nih(".", patients=40)
    (model,) = folder.glob("out/models/dpsgd-*")
    data = ["--data", "nih/Data_Entry_2017.csv", *COLUMNS[:2]]
    assert main(["predict", "--model", str(model), *data, "--out", "predictions.csv"]) == 0
    with Path("predictions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for finding in layouts.NIH_FINDINGS:
        chances = [float(row[finding]) for row in rows]
        assert reference.roc_auc_score([finding in labels for _, labels, _ in expected], chances) > 0.7
        assert [finding in row["label"].split("|") for row in rows] == [chance > 0.5 for chance in chances]
    assert any("|" in row["label"] for row in rows)


def test_the_scores_are_scikit_learn_s():
    images = bars_for_findings(300)
    logits = (2 * images.labels - 1 + 1.5 * np.random.randn(300, 3)).round(1)
    found, has, said = scores(logits, images), images.labels, logits > 0
    assert list(found["class_auroc"].values()) == pytest.approx(reference.roc_auc_score(has, logits, average=None))
    assert list(found["recall"].values()) == pytest.approx(reference.recall_score(has, said, average=None))
    assert list(found["specificity"].values()) == pytest.approx(reference.recall_score(1 - has, ~said, average=None))
    assert found["accuracy"] == pytest.approx(1 - reference.hamming_loss(has, said))
    each = map(reference.balanced_accuracy_score, has.T, said.T)
    assert found["balanced_accuracy"] == pytest.approx(np.mean(list(each)))


@pytest.mark.slow
def test_the_interval_of_an_auroc_covers_the_true_one():
    images, truth = bars_for_findings(100), 0.7602  # Two normal distributions whose means differ by one deviation.
    found = [scores(images.labels + np.random.randn(100, 3), images) for _ in range(200)]
    for intervals in (
        [own["auroc_interval"] for own in found],
        [own["class_auroc_interval"]["class0"] for own in found],
    ):
        assert 0.91 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.995


def test_a_finding_that_no_test_image_has_is_left_out_of_the_mean():
    images = bars_for_findings(100)
    images = images.subset(images.labels[:, 0] == 0)
    found = scores(images.labels - 0.5, images)
    assert list(found["class_auroc"].values()) == [None, 1, 1]
    assert found["auroc"] == found["balanced_accuracy"] == 1
