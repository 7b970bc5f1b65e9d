"""Patients that are named by DICOM headers or by paths."""

from pathlib import Path

import pydicom
import pytest
from layouts import save

from lightning_wgt import ImageDataModule, Notice, UsageError, read_images, synthesize
from lightning_wgt.data.images import groups_of

SLICE = Path(pydicom.__file__).parent / "data/test_files/MR_small.dcm"


def slices(patients):
    file = pydicom.dcmread(SLICE)
    for number, patient in enumerate(patients):
        file.PatientID, file.PixelData = patient, (file.pixel_array + 1).tobytes()
        Path(f"data/class{number % 2}").mkdir(parents=True, exist_ok=True)
        file.save_as(f"data/class{number % 2}/{number:03}.dcm")
    return "data"


@pytest.mark.parametrize("pixel_cache", [False, "cache"])
def test_patient_ids_group_the_images_only_on_request(pixel_cache):
    source = slices(["A1", "B2", "a1 ", "C3"])
    with pytest.warns(Notice, match="patients='dicom'"):
        assert groups_of(read_images(slices(["A1", "B2", "A1", "C3"]), pixel_cache=pixel_cache)) is None
    first, third, second, fourth = groups_of(read_images(source, patients="dicom", pixel_cache=pixel_cache))
    assert first == third
    assert len({first, second, fourth}) == 3


def test_a_hold_out_and_a_release_cover_whole_patients():
    source = slices([f"P{number // 3}" for number in range(90)])
    data = ImageDataModule(source, patients="dicom", size=8, intensity_range=(0, 2500))
    data.setup()
    train, test = (groups_of(data.private_images_for_audit(split)).tolist() for split in ("train", "test"))
    assert {*map(train.count, train), *map(test.count, test)} == {3}
    assert not {*train} & {*test}
    assert "one patient" in synthesize(source, 8, patients="dicom", size=8, rounds=1, images=4).statement


@pytest.mark.parametrize("patient", ["", "UNKNOWN"])
def test_a_file_without_a_patient_id_is_refused(patient):
    with pytest.raises(UsageError, match=r"001\.dcm: it has no DICOM PatientID"):
        read_images(slices(["A1", patient]), patients="dicom")


def test_an_expression_finds_the_patient_below_the_source_only():
    for number, name in enumerate(["a/p1_left.png", "a/p2_left.png", "b/p1_right.png"]):
        save(Path("p7_study", name), number)
    one, two, again = groups_of(read_images("p7_study", patients=r"(p\d+)_\w+"))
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
    assert len(set(groups_of(read_images("d/list.csv", patients=r"patient\d+")))) == 1
