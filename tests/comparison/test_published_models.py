"""A comparison on a pretrained model, the folders that it publishes, and predictions from them."""

import csv
import io
import json
import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from scipy import stats
from sklearn import metrics as reference
from support import bars, scores, weights_of, without_the_check_of_opacus, write_folders

from lightning_wgt import Cohort, Notice, UsageError
from lightning_wgt.cli import commands
from lightning_wgt.cli.arguments import parse
from lightning_wgt.cli.main import main
from lightning_wgt.data.images import ImageSet
from lightning_wgt.privacy.cohort import entries_of

CLASSES = ["=cmd", "path"]
ARMS = ["nonprivate", "pe_wgt", "dpsgd", "opacus"]
pytestmark = pytest.mark.xdist_group("one pretrained comparison")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder, images = tmp_path_factory.mktemp("pretrained"), bars((400, 200))
    images.classes = CLASSES
    flags = "compare --model test_resnet --epsilon 8 --devices 2 --fid-features none --attack-seconds 0.1 --images 200"
    flags += f" --arms {','.join(ARMS)} --out {folder}/out --data {write_folders(folder / 'scans', images)}"
    flags += f" --cohort {Cohort.create(folder / 'cohort', 30).folder} --pretrained {weights_of('test_resnet', folder)}"
    with pytest.MonkeyPatch.context() as patch:
        without_the_check_of_opacus(patch.setattr)
        with redirect_stdout(dry_run := io.StringIO()):
            assert main([*flags.split(), "--dry-run"]) == 0
        assert main(flags.split()) == 0
    (folder / "dry run.txt").write_text(dry_run.getvalue())
    Path(folder, "test_resnet.safetensors").unlink()
    return folder / "out"


@pytest.mark.slow
def test_every_arm_learns_and_is_measured_for_each_class(out):
    results = json.loads((out / "results.json").read_text())
    assert [run["arm"] for run in results["runs"]] == ARMS
    for run in results["runs"]:
        assert run["balanced_accuracy"] == pytest.approx(np.mean([run["recall"][name] for name in CLASSES]))
        assert min(run["balanced_accuracy"], run["auroc"]) > (0.6 if run["arm"] == "pe_wgt" else 0.85)
        assert np.sum(run["confusion"]) == results["data"]["test_images"]
        assert run["leakage"]["inversion"]["scale_free"]["psnr"] > 0
    assert all(table in (out / "report.html").read_text() for table in ('id="recalls"', 'id="confusion-4"'))


@pytest.mark.slow
def test_a_dry_run_foresees_the_heads_statistics_and_the_opacus_arm(out):
    cohort = Cohort(out.with_name("cohort"))
    assert len(entries_of(cohort)) == 3
    # The dry run plans for the true size, and the run for a noisy count of it.
    foreseen = re.search(r"from ε = 0 to ([\d.]+),", out.with_name("dry run.txt").read_text())[1]
    assert float(foreseen) == pytest.approx(cohort.spent, rel=0.02)
    assert json.loads((out / "results.json").read_text())["total_epsilon"] - 0.01 <= cohort.spent


@pytest.mark.slow
def test_the_release_is_made_with_the_same_weights_and_searched_in_their_features(out):
    (run,) = (run for run in json.loads((out / "results.json").read_text())["runs"] if run["arm"] == "pe_wgt")
    assert f"made with {run['pretrained'][0]}" in run["statement"]
    assert run["leakage"]["release"]["in_features"]["copied"] is False
    assert "In the features of the network that made the release: 0 of" in (out / "report.html").read_text()


@pytest.mark.slow
def test_only_private_models_are_published_with_nothing_that_lies_outside_epsilon(out):
    assert sorted(folder.name.split("-")[0] for folder in (out / "models").iterdir()) == sorted(ARMS[1:])
    for folder in (out / "models").iterdir():
        assert {file.name for file in folder.iterdir()} == {
            "MODELCARD.md",
            "model.json",
            "model.onnx",
            "model.pt2",
            "weights.safetensors",
        }
        about = json.loads((folder / "model.json").read_text())
        assert (about["classes"], about["image_shape"], about["epsilon"]) == (CLASSES, [1, 12, 12], 8)
        assert all(words in about["statement"] for words in ("ε = 8", "test_resnet (SHA-256 "))
        assert not {"accuracy", "recall", "auroc"} & about.keys()
        assert not any(str(out.parent).encode() in file.read_bytes() for file in folder.iterdir())
    assert "NOT PRIVATE" in (out / "private/nonprivate-repeat0/MODELCARD.md").read_text()


def predict(out, source, *, model=None):
    folder = model or next(out.glob("models/dpsgd-*"))
    return main(["predict", "--model", str(folder), "--data", str(source), "--out", "new/predictions.csv"])


@pytest.mark.slow
def test_predictions_for_a_flat_folder_of_png_and_dicom_files(out):
    images = bars((3, 3), seed=5)
    Path("@flat").mkdir()
    for file in write_folders("sorted", images).rglob("*.png"):
        shutil.copy(file, "@flat")
    shutil.copy(Path(pydicom.__file__).parent / "data/test_files/MR_small.dcm", "@flat/z.dcm")
    assert predict(out, "@flat") == 0
    with Path("new/predictions.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "label", "'=cmd", "class path"]
    assert [row[0] for row in rows] == [*(f"'@flat/{index:04}.png" for index in range(6)), "'@flat/z.dcm"]
    assert [row[1] for row in rows[:6]] == ["'=cmd"] * 3 + ["path"] * 3
    exported = torch.export.load(next(out.glob("models/dpsgd-*/model.pt2"))).module()
    expected = exported(images.take(range(6))).softmax(dim=1).detach()
    np.testing.assert_allclose([list(map(float, row[2:])) for row in rows[:6]], expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("weights.safetensors", "", "damaged"),
        ("model.json", "[", "not a model's folder"),
        ("model.json", '{"format": 9}', "Upgrade"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(out, capsys, file, content, message):
    copy = shutil.copytree(next(out.glob("models/dpsgd-*")), "copy")
    Path(copy, file).write_text(content)
    assert predict(out, write_folders("scans", bars((1, 1))), model=copy) == 2
    assert message in capsys.readouterr().err


def test_the_scores_are_those_of_scikit_learn_and_scipy():
    generator = np.random.default_rng(0)
    labels = generator.choice(3, 300, p=[0.6, 0.3, 0.1])
    predicted = (generator.normal(size=(300, 4)) + np.eye(4)[labels]).round(1)
    predicted = torch.tensor(predicted).log_softmax(dim=1).numpy()
    found = scores(predicted, ImageSet(np.zeros((300, 1, 1, 1)), labels, "abcd"))
    assert found["confusion"] == reference.confusion_matrix(labels, predicted.argmax(axis=1)).tolist()
    assert found["balanced_accuracy"] == pytest.approx(
        reference.recall_score(labels, predicted.argmax(axis=1), labels=[0, 1, 2], average="macro")
    )
    assert found["auroc"] == pytest.approx(
        np.mean([reference.roc_auc_score(labels == c, predicted[:, c]) for c in range(3)])
    )
    interval = stats.binomtest(found["confusion"][2][2], int((labels == 2).sum())).proportion_ci(method="wilson")
    assert (found["recall_interval"]["c"], found["recall"]["d"]) == (pytest.approx(interval, abs=1e-4), None)


@pytest.mark.parametrize(("typed", "meant"), [("true", True), ("No", False), ("my weights.pth", "my weights.pth")])
def test_a_config_switches_pretrained_on_or_names_a_file(typed, meant):
    Path("run.yaml").write_text(f"epsilon: 1\nout: out\npretrained: {typed}")
    assert parse(["compare", "--config", "run.yaml"]).pretrained == meant


def test_a_small_data_set_gets_a_pointer_to_pretrained():
    flags = ["compare", "--data", str(write_folders("scans", bars((4, 4)))), "--epsilon", "1", "--out", "out"]
    with pytest.warns(Notice, match="Add --pretrained"), pytest.raises(UsageError, match="too few"):
        commands.compare(parse(flags))


@pytest.mark.slow
def test_no_other_file_is_overwritten_and_no_part_of_a_name_becomes_a_formula(out):
    next(write_folders("scans", bars((1, 1))).rglob("*.png")).rename("scans/a;=1+1;.png")
    assert [predict(out, "scans") for _ in range(2)] == [0, 0]
    assert "a;'=1+1;.png" in Path("new/predictions.csv").read_text()
    Path("new/predictions.csv").write_text("path,label,patient\n")
    assert predict(out, "scans") == 2
    assert Path("new/predictions.csv").read_text() == "path,label,patient\n"


@pytest.mark.slow
def test_a_published_model_whose_run_was_deleted_stops_a_resume(out, capsys):
    shutil.copytree(out / "models", "other/models")
    assert main(["compare", "--epsilon", "8", "--out", "other", "--resume"]) == 2
    assert "has lost its run" in capsys.readouterr().err
