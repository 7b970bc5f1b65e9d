"""Patients that are named by DICOM headers or by paths."""

from pathlib import Path

import pytest
from layouts import save, slices

from lightning_wgt import ImageDataModule, Pool, UsageError, read_images, synthesize
from lightning_wgt.cli.main import main
from lightning_wgt.data.images import patients_of, unit_of
from lightning_wgt.data.objections import require_fit_for_privacy

QUICK = {"epsilon": 8, "rounds": 1, "images": 4}


@pytest.mark.parametrize("pixel_cache", [False, "cache"])
def test_patient_ids_group_the_images_unless_that_is_switched_off(pixel_cache):
    source = slices(["A1", "B2", "a1 ", "C3"])
    for patients in (None, "dicom"):
        first, third, second, fourth = patients_of(read_images(source, patients=patients, pixel_cache=pixel_cache))
        assert first == third
        assert len({first, second, fourth}) == 3
    assert [patients_of(read_images(source, patients=off)) for off in (False, "none")] == [None, None]


@pytest.mark.slow
def test_hold_outs_and_a_release_cover_whole_patients_by_default():
    source = slices([f"P{number // 10}" for number in range(600)])
    splits = ImageDataModule(source).real_splits()
    train, val, test = (patients_of(images).tolist() for images in (splits.train, splits.val, splits.test))
    assert {own.count(patient) for own in (train, val, test) for patient in own} == {10}
    assert len({*train, *val, *test}) == 60
    assert "one patient" in synthesize(source, **QUICK).statement


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ("AAAAAA", "one DICOM PatientID"),
        ("AAABBB", "may be placeholders"),
        (["Anonymous"] * 6, "one DICOM PatientID"),
        ([*"ABCDE", ""], r"others have none: .*005\.dcm"),
        ([*"ABCDE", "UNKNOWN"], "others have none"),
        (["A", "", "", "", "", ""], "others have none"),
    ],
)
def test_ids_that_tell_nothing_or_not_all_are_refused_with_the_way_out(ids, cause, capsys):
    source = slices(ids)
    for use in (ImageDataModule(source).setup, lambda: synthesize(source, **QUICK)):
        with pytest.raises(UsageError, match=rf"{cause}.*patients=False \(--patients none\)"):
            use()
    require_fit_for_privacy(images := read_images(source, patients=False))
    assert unit_of(images) == "image"
    require_fit_for_privacy(read_images(source), patients=range(6))
    assert len(Pool(source).read((1, 8, 8))) == 6
    for flags, verdict in (([], "--patients none."), (["--patients", "none"], "Ready")):
        assert main(["inspect", "--data", source, "--drop-overlaps", *flags]) == 0
        assert verdict in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(("train", "test"), [("ABCD", [""] * 4), ([""] * 4, "ABCD")])
def test_the_splits_must_agree_on_whether_they_have_ids(train, test):
    slices(train, "data/train"), slices(test, "data/test")
    with pytest.raises(UsageError, match="others have none"):
        ImageDataModule("data").setup()


def test_a_test_split_may_be_one_patient_s():
    slices("ABCD", "data/train"), slices("EE", "data/test")
    assert unit_of(ImageDataModule("data", test_fraction=0, val_fraction=0).real_splits().test) == "patient"


@pytest.mark.parametrize("patient", ["", "UNKNOWN"])
def test_a_file_without_a_patient_id_is_named(patient):
    with pytest.raises(UsageError, match=r"001\.dcm: it has no DICOM PatientID"):
        read_images(slices(["A1", patient]), patients="dicom")


def with_a_column(header):
    rows = "".join(f"{save(Path(f'{number}.png'), number)},{number % 2},{number // 2}\n" for number in range(4))
    Path("list.csv").write_text(f"scan,dx,{header}\n{rows}")
    return {"source": "list.csv", "columns": {"path": "scan", "label": "dx"}}


@pytest.mark.parametrize(
    "header",
    ["Patient Name", "pat_id", "case id", "PID", "Participant No.", "patient_id_deid", "USUBJID", "anon_mrn"],
)
def test_a_column_that_may_name_patients_gets_a_question(header):
    given = with_a_column(header)
    with pytest.raises(UsageError, match=f"Does the column '{header}'.*--columns.patient.*--patients none"):
        synthesize(**given, **QUICK)
    require_fit_for_privacy(read_images(**given, patients=False))
    given["columns"]["patient"] = header
    assert unit_of(read_images(**given)) == "patient"


@pytest.mark.parametrize(
    ("header", "unit"),
    [("PatientID", "patient"), ("subject_id", "patient")]
    + [(header, "image") for header in ("Patient Age", "Patient Gender", "inpatient", "Patient Notes", "pathology")],
)
def test_other_columns_get_none(header, unit):
    require_fit_for_privacy(images := read_images(**with_a_column(header)))
    assert unit_of(images) == unit


def test_an_expression_finds_the_patient_below_the_source_only():
    for number, name in enumerate(["a/p1_left.png", "a/p2_left.png", "b/p1_right.png"]):
        save(Path("p7_study", name), number)
    one, two, again = patients_of(read_images("p7_study", patients=r"(p\d+)_\w+"))
    assert one == again != two
    with pytest.raises(UsageError, match=r"p1_right\.png: .* finds no patient"):
        read_images("p7_study", patients=r"(p\d+)_left")


def test_two_ways_to_name_the_patients_are_refused():
    save(Path("a.png"), 0)
    Path("list.csv").write_text("path,label,patient\na.png,x,1\n")
    with pytest.raises(UsageError, match="Keep one of them"):
        read_images("list.csv", patients="a")
    with pytest.raises(UsageError, match="regular expression"):
        read_images("list.csv", patients="(")


def test_an_absolute_path_under_a_relative_source_has_the_same_patient(monkeypatch):
    files = [save(Path(f"patient2024/d/patient1/{number}.png"), number).absolute() for number in range(2)]
    monkeypatch.chdir("patient2024")
    Path("d/list.csv").write_text(f"path,label\npatient1/0.png,x\n{files[1]},x\n")
    assert len(set(patients_of(read_images("d/list.csv", patients=r"patient\d+")))) == 1
