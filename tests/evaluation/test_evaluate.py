"""`evaluate`, against scikit-learn and MONAI."""

import csv
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import shapes
import torch
from browser import VIEWS, in_a_browser
from monai import metrics as monai
from PIL import Image
from sklearn import metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_wgt.cli.main import main
from lightning_wgt.evaluation import resampling

STORED = Path(__file__).parents[1] / "formats"


def write(file, rows, **dialect):
    with Path(file).open("w", newline="", encoding=dialect.pop("encoding", "utf-8")) as content:
        csv.writer(content, **dialect).writerows(rows)


def study(classes=("benign", "malignant"), patients=40, each=3, noise=1.0):
    """A patient's images are all predicted alike. Returns the labels, the probabilities and the sexes."""
    generator = np.random.default_rng(0)
    labels = np.arange(patients) % len(classes)
    logits = 1.5 * np.eye(len(classes))[labels] + noise * generator.normal(size=(patients, len(classes)))
    chances = torch.tensor(logits).softmax(dim=1).numpy().round(6)
    labels, chances, people = (own.repeat(each, axis=0) for own in (labels, chances, np.arange(patients)))
    sexes = np.where(people % 5 < 2, "F", "M")
    Path("scans").mkdir()
    for number, label in enumerate(labels):
        Image.new("L", (8, 8), 50 + 130 * (int(label) % 2)).save(f"scans/{number}.png")
    rows = [
        (f"scans/{n}.png", classes[labels[n]], f"p{people[n]}", sexes[n], 20 + people[n]) for n in range(len(labels))
    ]
    write("data.csv", [("path", "label", "patient", "sex", "age"), *rows])
    found = [(f"/elsewhere/scans/{n}.png", classes[own.argmax()], *own) for n, own in enumerate(chances)]
    write("found.csv", [("path", "label", *classes), *found[::-1]])
    return labels, chances, sexes


def lines_of(file="found.csv"):
    return list(csv.reader(Path(file).read_text().splitlines()))


@pytest.fixture
def evaluate(capsys, monkeypatch):
    """The results, or the refusal."""
    monkeypatch.setattr(resampling, "_MOST_DRAWS", 50)

    def run(*flags, data="data.csv"):
        flags = flags if {"--model", "--predictions"} & set(flags) else ("--predictions", "found.csv", *flags)
        status = main(["evaluate", "--data", str(data), "--out", "out", *map(str, flags)])
        assert status in (0, 2)
        return capsys.readouterr().err if status else json.loads(Path("out/results.json").read_text())

    return run


def test_two_classes_and_their_subgroups(evaluate):
    labels, chances, sexes = study()
    results = evaluate("--by", "sex", "--prevalence", "2%")
    for found, rows in ((results, slice(None)), (results["by"]["sex"]["F"], sexes == "F")):
        true, answers = labels[rows], chances[rows].argmax(axis=1)
        sensitivity, specificity = metrics.recall_score(true, answers), metrics.recall_score(true, answers, pos_label=0)
        wanted = {
            "accuracy": metrics.accuracy_score(true, answers),
            "balanced_accuracy": metrics.balanced_accuracy_score(true, answers),
            "auroc": metrics.roc_auc_score(true, chances[rows, 1]),
            "sensitivity": sensitivity,
            "specificity": specificity,
            "ppv": 0.02 * sensitivity / (0.02 * sensitivity + 0.98 * (1 - specificity)),
            "npv": 0.98 * specificity / (0.98 * specificity + 0.02 * (1 - sensitivity)),
            "calibration_error": multiclass_calibration_error(torch.tensor(chances[rows]), torch.tensor(true), 2, 10),
        }
        assert {name: found[name] for name in wanted} == pytest.approx(
            {k: float(v) for k, v in wanted.items()}, abs=1e-5
        )
        assert all(low <= found[name] <= high <= 1 for name, (low, high) in found["intervals"].items())
        assert metrics.auc(*found["curves"]["roc"].values()) == pytest.approx(wanted["auroc"], abs=1e-5)
    assert (results["positive"], results["patients"], results["images"]) == ("malignant", 40, 120)
    assert Path("out/report.html").stat().st_mode & 0o077 == 0


def test_a_column_of_remarks_is_passed_over(evaluate):
    study()
    plain, (header, *rows) = evaluate(), lines_of()
    write("found.csv", [[*header, "remarks"], *([*row, "checked"] for row in rows)])
    assert evaluate()["auroc"] == plain["auroc"]


def test_a_stored_evaluation_has_today_s_fields_and_may_be_replaced(evaluate):
    study()
    stored = json.loads((shutil.copytree(STORED / "evaluation1", Path("out")) / "results.json").read_text())
    results = evaluate("--by", "sex")
    for old, new in ((stored, results), (stored["by"]["sex"]["F"], results["by"]["sex"]["F"])):
        assert old.keys() <= new.keys()
        numbers = {name: value for name, value in old.items() if isinstance(value, int | float)}
        assert {name: new[name] for name in numbers} == pytest.approx(numbers)


def test_intervals_count_patients_and_a_perfect_score_has_one_too(evaluate):
    study(patients=30, each=9, noise=3)
    widths = [np.ptp(evaluate(*flags)["intervals"]["accuracy"]) for flags in ((), ("--patients", "none"))]
    assert widths[0] / widths[1] == pytest.approx(3, rel=0.3)
    shutil.rmtree("scans"), study(patients=16, each=2, noise=0)
    # Wilson's bound for 8 of 8.
    assert evaluate()["intervals"]["sensitivity"] == pytest.approx([0.676, 1], abs=1e-3)


def test_several_classes_and_ranges_of_age(evaluate):
    labels, chances, _ = study(classes=("=1+1", "label", "c"), each=1)
    write("found.csv", [("path", "label", "'=1+1", "class label", "c"), *lines_of()[1:]])
    results, answers = evaluate("--by", "Age"), chances.argmax(axis=1)
    assert results["auroc"] == pytest.approx(
        metrics.roc_auc_score(labels, chances / chances.sum(1)[:, None], multi_class="ovr")
    )
    assert [own["ppv"] for own in results["by_class"].values()] == pytest.approx(
        metrics.precision_score(labels, answers, average=None)
    )
    assert list(results["by"]["Age"]) == ["20 to 29", "30 to 39", "40 to 49", "50 to 59"]


def test_findings(evaluate):
    study(each=1)
    truth, chances = np.random.default_rng(1).random((2, 40, 3))
    truth, chances = truth < 0.4, (chances + (truth < 0.4)) / 2 * 0.9

    def named(rows):
        return ["|".join(np.array(list("abc"))[row]) for row in rows]

    write("data.csv", [("path", "label"), *((f"scans/{n}.png", own) for n, own in enumerate(named(truth)))])
    rows = ((f"{n}.png", own, *chances[n]) for n, own in enumerate(named(chances > 0.5)))
    write("found.csv", [("path", "label", *"abc"), *rows])
    results = evaluate()
    assert results["auroc"] == pytest.approx(metrics.roc_auc_score(truth, chances))
    assert results["sensitivity"] == pytest.approx(metrics.recall_score(truth, chances > 0.5, average="macro"))


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same(evaluate):
    study(patients=12, each=1)
    clean, (header, *rows) = evaluate(), lines_of()
    rows = [
        [f"C:\\{own[0].upper().replace('/', chr(92))}", own[1].title(), *(p.replace(".", ",") for p in own[2:])]
        for own in rows
    ]
    write(
        "found.csv", [[name.title() for name in header[:2]] + header[2:], *rows, []], delimiter=";", encoding="utf-16"
    )
    assert evaluate() | {"notes": []} == clean | {"notes": []}
    write("found.csv", [header[:2], *(own[:2] for own in rows)])
    assert (evaluate()["accuracy"], evaluate()["auroc"]) == (clean["accuracy"], None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows[:-1], "no prediction for scans/0.png"),
        (
            lambda rows: [*rows, ["scans/77.png", *rows[1][1:]]],
            "extra predictions, for images that the data lacks: scans/77.png",
        ),
        (lambda rows: [*rows, ["other/0.png", *rows[1][1:]]], "lacks: other/0.png"),
        (lambda rows: [*rows[:-1], ["other/0.png", *rows[1][1:]]], "no prediction for scans/0.png"),
        (lambda rows: [*rows, rows[-1]], "two predictions for scans/0.png"),
        (lambda rows: [["path", "label", "benign", "dog"], *rows[1:]], "benign, dog, and the data has malignant"),
        (lambda rows: [*rows[:-1], [rows[-1][0], "dog", 0.5, 0.5]], "Line 7 of found.csv has the label 'dog'"),
        (lambda rows: [*rows[:-1], [*rows[-1][:2], "", 0.5]], "Line 7 of found.csv has '' for 'benign'"),
        (lambda rows: [*rows[:-1], [*rows[-1][:2], 3.2, -1]], "no probability"),
        (lambda rows: [*rows[:-1], [*rows[-1][:2], 0.9, 0.9]], "do not add up to 1"),
        (lambda rows: rows[:1], "a line for each image"),
    ],
)
def test_predictions_that_do_not_fit_are_named(evaluate, change, words):
    study(patients=6, each=1)
    write("found.csv", change(lines_of()))
    assert (words in evaluate(), Path("out").exists()) == (True, False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--by", "sexx"], "Did you mean 'sex'?"),
        (["--prevalence", "5"], "0.05 or as 5%"),
        (["--prevalence", "dog=5%"], "the classes are benign, malignant"),
        (["--split", "test"], "has no test images"),
        (["--model", "m", "--predictions", "found.csv"], "not allowed with"),
    ],
)
def test_mistaken_flags(evaluate, flags, words):
    study(patients=6, each=1)
    assert words in evaluate(*flags)


def test_a_comparison_s_folder_is_not_overwritten(evaluate):
    study(patients=6, each=1)
    Path("out").mkdir(), Path("out/results.json").write_text('{"format": 1, "runs": []}')
    assert "other than an earlier evaluation" in evaluate()


def test_a_model_is_scored_as_its_predictions_are_and_on_the_test_split(evaluate):
    study(classes=("dark", "light"), patients=12, each=1)
    header, *rows = lines_of("data.csv")
    rows[0][1] = "light"
    write("data.csv", [[*header, "split"], *([*own, "train" if n > 7 else "test"] for n, own in enumerate(rows))])
    Path("found.csv").unlink()
    assert main(["predict", "--model", str(STORED / "model3"), "--data", "data.csv", "--out", "found.csv"]) == 0
    direct, saved = evaluate("--model", STORED / "model3"), evaluate()
    assert (direct["accuracy"], direct["images"]) == (saved["accuracy"], saved["images"]) == (7 / 8, 8)
    assert direct["calibration_error"] == pytest.approx(saved["calibration_error"], abs=1e-5)
    assert evaluate("--split", "all")["accuracy"] == 11 / 12


def test_an_array_s_numbered_labels_follow_the_given_classes(evaluate):
    np.savez("data.npz", train_images=np.zeros((4, 8, 8), "u1"), train_labels=[0, 1, 0, 1])
    rows = [(f"image {n} of the train split of /their/data.npz", n % 2, 1 - n % 2) for n in range(4)]
    write("found.csv", [("path", "sick", "well"), *rows])
    assert evaluate("--classes", "well", "sick", data="data.npz")["accuracy"] == 1
    assert "0 for sick, 1 for well" in evaluate(data="data.npz")["notes"][0]


def test_numbers(evaluate):
    manifest = shapes.pictures("data", 30)
    truth = np.array([float(row[2]) for row in lines_of(manifest)[1:]])
    header, *rows = lines_of(manifest)
    write(manifest, [header, *([*row[:2], f"{float(row[2]):.8e}", *row[3:]] for row in rows)])  # As NumPy saves them.
    found = truth + np.random.default_rng(0).normal(3, 5, 30)
    write("found.csv", [("path", "radius"), *((f"images/{n}.png", own) for n, own in enumerate(found))])
    results = evaluate("--columns.label", "radius", data=manifest)
    wanted = metrics.mean_absolute_error(truth, found), metrics.root_mean_squared_error(truth, found), 15
    assert (results["mae"], results["rmse"], results["patients"]) == pytest.approx(wanted, abs=1e-3)


def test_masks_of_volumes_are_scored_in_millimetres(evaluate):
    affine = np.array([[0, 0, 3.0, 0], [-1.0, 0, 0, 0], [0, 2.0, 0, 0], [0, 0, 0, 1]])
    shapes.decathlon("data", 4, affine=affine)
    true = np.stack([np.asarray(nibabel.load(f"data/labelsTr/case{n}.nii.gz").dataobj) for n in range(4)])
    found = np.stack([shapes.ball(true.shape[1:], 9)[1] | own for own in np.roll(true, 1, axis=2)])
    for number, mask in enumerate(found):
        shapes.save_volume(f"masks/case{number}.nii.gz", mask, affine)
    results, pair = (
        evaluate("--predictions", "masks", data="data"),
        [torch.tensor(own)[:, None] for own in (found, true)],
    )
    options = {"include_background": True, "spacing": [1.0, 2.0, 3.0]}
    wanted = {
        "dice": monai.compute_dice(*pair),
        "surface_distance": monai.compute_average_surface_distance(*pair, symmetric=True, **options),
        "hd95": monai.compute_hausdorff_distance(*pair, percentile=95, **options),
    }
    assert [results[name] for name in wanted] == pytest.approx([float(own.mean()) for own in wanted.values()], abs=1e-4)
    assert results["distance_unit"] == "mm"

    shapes.save_volume("masks/case0.nii.gz", 0 * found[0], affine)
    assert evaluate("--predictions", "masks", data="data")["hd95"] > results["hd95"], "missing a structure must not pay"
    Path("masks/case1.nii.gz").unlink()
    assert "no prediction for data/imagesTr/case1.nii.gz" in evaluate("--predictions", "masks", data="data")


def test_a_model_s_masks_are_scored_as_its_saved_ones_are(evaluate):
    model, manifest = STORED / "version3-masks/model", shapes.pictures("data", 8)
    assert main(["predict", "--model", str(model), "--data", manifest, "--out", "masks"]) == 0
    direct, saved = evaluate("--model", model, data=manifest), evaluate("--predictions", "masks", data=manifest)
    assert 0 < direct["dice"] == saved["dice"] < 1
    assert (direct["hd95"], direct["distance_unit"]) == (saved["hd95"], "pixels")


@pytest.mark.slow
def test_the_page_in_a_browser(evaluate):
    classes = ("<script>alert(1)</script>", "$a$ " + "a very long name " * 8 + "$b$", "_c")
    study(classes)
    evaluate("--by", "sex", "age")
    for width, media in VIEWS:
        with in_a_browser(Path("out/report.html"), width, media) as page:
            assert page.locator("#classes tbody th").all_inner_texts() == list(classes)
            assert page.locator("#by-1 tbody th").all_inner_texts() == ["F", "M"]
            assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 6
            assert page.locator("#key-figures").bounding_box()["y"] < 400
