"""`predict` with stored models of each format, which tell dark images from light ones."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from layouts import save_dicom
from PIL import Image

from lightning_wgt.cli.main import main
from lightning_wgt.publishing.model_folder import Description

STORED = Path(__file__).parents[1] / "formats"
RIGHT = ["dark", "light"] * 20


def model(format=2, **changes):
    folder = Path(shutil.copytree(STORED / f"model{format}", "model"))
    if changes:
        replace(Description.load(folder), **changes).write(folder)
    return folder


def shades(number):
    return np.random.default_rng(number).random((8, 8)) / 4 + 0.1 + number % 2 / 2


def scans(white=255):
    Path("scans").mkdir()
    for number in range(40):
        Image.fromarray((white * shades(number)).astype("u1" if white == 255 else "u2")).save(f"scans/{number}.png")


@pytest.fixture
def predict(capsys):
    """The labels, or the refusal. Every flag that it mentions must be one of its own."""
    with pytest.raises(SystemExit):
        main(["predict", "--help"])
    known = set(re.findall(r"--[\w.-]*\w", capsys.readouterr().out))

    def run(*flags, data="scans"):
        status = main(["predict", "--model", "model", "--data", data, "--out", "out.csv", *flags])
        said = capsys.readouterr().err
        assert set(re.findall(r"--[\w.-]*\w", said)) <= known
        return said if status else [row["label"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]

    return run


@pytest.mark.parametrize("format", [1, 2, 3])
def test_every_file_gets_a_row_that_only_its_owner_can_read(predict, format):
    model(format), scans()
    Path("scans/test").mkdir()
    shutil.copy("scans/1.png", "scans/test")
    assert predict() == [*RIGHT, "light"]
    assert not Path("out.csv").stat().st_mode & 0o077


@pytest.mark.parametrize(("trained", "white"), [([0, 4095], 255), ([0, 1023], 255), (None, 4095), ([0, 255], 4095)])
def test_files_of_another_depth_are_refused_until_their_range_is_given(predict, trained, white):
    model(intensity_range=trained), scans(white)
    assert "--intensity-range" in predict()
    assert predict("--intensity-range", "0", str(white)) == RIGHT


@pytest.mark.parametrize(("format", "labels"), [(1, ["light"] * 2), (2, ["dark", "light"])])
def test_dicom_is_scaled_as_in_the_model_s_training_and_needs_no_patients(predict, format, labels):
    """Format 1 took the whole signed range, in which both images are light."""
    model(format)
    for number in range(2):
        values = (20_000 + 1000 * shades(number)).astype("i2")
        tags = {"WindowCenter": 20_450, "WindowWidth": 900, "PatientID": "A" * number}
        save_dicom(f"scans/{number}.dcm", values, **tags)
    assert predict() == labels


def test_an_empty_folder_and_a_manifest_get_advice_that_fits(predict):
    model(), scans()
    Path("empty").mkdir()
    assert "no images" in predict(data="empty")
    Path("list.csv").write_text("scan,patient,split\nscans/0.png,NA,later\nscans/1.png,,\nscans/0.png,B,test\n")
    assert "--columns.path scan" in predict(data="list.csv")
    assert predict("--columns.path", "scan", data="list.csv") == ["dark", "light"]


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize(
    "change", [{"classes": ["light", "dark"]}, {"image_shape": [1, 9, 9]}, {"intensity_range": [0, 99]}]
)
def test_a_changed_description_is_refused(predict, format, change):
    file = model(format) / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert "model.json is damaged" in predict()
    if "image_shape" in change:
        file.with_name("MODELCARD.md").unlink()
        assert "model.json is damaged" in predict()


def test_a_changed_program_is_refused(predict):
    (model() / "model.pt2").write_bytes(b"other")
    assert "model.pt2 is damaged" in predict()


def rows_for(*flags):
    Path("out.csv").unlink(missing_ok=True)
    assert main(["predict", "--model", "model", "--out", "out.csv", *flags]) == 0
    return list(csv.DictReader(Path("out.csv").read_text().splitlines()))


def test_one_row_for_each_patient_under_the_name_that_the_user_wrote():
    model(), scans()
    Path("list.csv").write_text("path,patient\nscans/0.png,007\nscans/1.png,=B\nscans/2.png,7\nscans/3.png,007\n")
    light = np.array([float(row["light"]) for row in rows_for("--data", "list.csv")])
    first, second = rows_for("--data", "list.csv", "--per", "patient")
    assert [(row["patient"], row["images"], row["label"]) for row in (first, second)] == [
        ("007", "3", "dark"),
        ("'=B", "1", "light"),
    ]
    assert float(first["light"]) == pytest.approx(light[[0, 2, 3]].mean(), abs=1e-5)
    highest = rows_for("--data", "list.csv", "--per", "patient", "--combine", "max", "--positive", "light")[0]
    assert (highest["label"], float(highest["light"])) == ("light", light[3])
    by_path = rows_for("--data", "scans", "--per", "patient", "--patients", r"(\d)\.png")
    assert [(row["patient"], row["images"]) for row in by_path] == [(str(digit), "4") for digit in range(10)]


def test_dicom_s_own_patients_and_series():
    model(), Path("scans").mkdir()
    for number in range(8):
        tags = {"PatientID": f"p{number // 4}", "SeriesInstanceUID": f"1.2.{number // 4}.{number % 2}"}
        save_dicom(f"scans/{number}.dcm", (255 * shades(number)).astype("u1"), **tags)
    assert [row["patient"] for row in rows_for("--data", "scans", "--per", "patient")] == ["p0", "p1"]
    assert [(row["series"], row["label"]) for row in rows_for("--data", "scans", "--per", "series")] == [
        (f"1.2.{patient}.{kind}", RIGHT[kind]) for patient in (0, 1) for kind in (0, 1)
    ]


def test_an_image_without_a_patient_is_named(predict):
    model(), scans()
    assert "The patient of scans/0.png" in predict("--per", "patient")
