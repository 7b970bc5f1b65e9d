"""Named columns, the search for a row's file, and what a label cell may hold."""

from pathlib import Path

import numpy as np
import pytest
from layouts import save

from lightning_wgt import Notice, UsageError, read_images


def manifest(text, files=("a.png", "b.png", "c.png")):
    for number, file in enumerate(files):
        save(Path("data", file), number)
    Path("data/list.csv").write_text(text)
    return "data/list.csv"


def with_labels(labels, header="label"):
    rows = "".join(f'{number}.png,"{label}"\n' for number, label in enumerate(labels))
    return manifest(f"path,{header}\n{rows}", [f"{number}.png" for number in range(len(labels))])


@pytest.mark.parametrize("cell", ["scan.1", "scan.1.png", "SCAN.1", "deep/scan.1", "part\\deep\\scan.1.png"])
def test_a_file_is_found_at_any_depth_with_or_without_its_suffix(cell):
    files = ["part/deep/scan.1.png", "part/deep/scan.png", "part/myscan.1.png"]
    expected = read_images(manifest(f"path,label\n{files[0]},a\n", files)).take([0])
    assert read_images(manifest(f"path,label\n{cell},a\n", files)).take([0]).equal(expected)


@pytest.mark.parametrize("files", [("one/scan.png", "two/scan.png"), ("one/scan.png", "one/scan.jpg")])
def test_two_files_that_fit_one_row_are_both_named(files):
    with pytest.raises(UsageError, match="two files fit") as refusal:
        read_images(manifest("path,label\nscan,a\n", files))
    assert all(file in str(refusal.value) for file in files)


def test_image_root_narrows_the_search_and_may_lie_elsewhere():
    source = manifest("path,label\nscan,a\n", ["one/scan.png", "two/scan.png"])
    Path("data/two").rename("elsewhere")
    assert not read_images(source, image_root="elsewhere").take([0]).equal(read_images(source).take([0]))
    with pytest.raises(UsageError, match=r"image_root .* must be a folder"):
        read_images(source, image_root="nowhere")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"path": "Imge", "label": "dx"}}, "no column called 'Imge'.*Did you mean 'Image'"),
        ({"columns": {"file": "Image"}}, "columns must map some of path"),
        ({"columns": {"label": ["dx", "dx"]}}, "twice"),
        ({"columns": {"label": "dx", "patient": "who"}}, "no column called 'who'"),
        ({"uncertain": "maybe"}, "uncertain must be one of"),
        ({"multilabel": "yes"}, "True or False"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        read_images(manifest("Image,dx\na.png,x\n"), **options)


def test_columns_are_refused_for_a_source_that_has_none():
    manifest("")
    with pytest.raises(UsageError, match="Give the CSV as the source"):
        read_images("data", columns={"label": "dx"})


def test_the_order_of_a_label_set_does_not_matter():
    source = with_labels(["A|B", "B | a", "B;A", "B", ""])
    with pytest.raises(UsageError, match=r"Line 2 .*'A\|B'.*multilabel=True"):
        read_images(source)
    with pytest.warns(Notice, match="1 label cells .* no such finding"):
        images = read_images(source, multilabel=True)
    assert images.labels.tolist() == [[1, 1], [1, 1], [1, 1], [0, 1], [0, 0]]
    assert images[3][1].tolist() == [0.0, 1.0]


def test_classes_choose_among_the_findings_and_a_slip_is_refused():
    source = with_labels(["Mass|Nodule", "No Finding", "Nodule"])
    with pytest.warns(Notice, match="left out: No Finding"):
        assert read_images(source, multilabel=True, classes=["Nodule", "Mass"]).labels.tolist() == [
            [1, 1],
            [0, 0],
            [1, 0],
        ]
    with pytest.raises(UsageError, match="not in classes"):
        read_images(source, multilabel=True, classes=["Nodule", "Mas"])


@pytest.mark.parametrize(
    ("cells", "message"),
    [("1,1", "has 2 classes"), ("0,0.0", "has 0 classes"), ("1,2", "'2' under y"), ("NA,1", "missing")],
)
def test_columns_for_single_labels_need_exactly_one_1(cells, message):
    with pytest.raises(UsageError, match=f"Line 3 .*{message}"):
        read_images(manifest(f"path,x,y\na.png,1.0,0\nb.png,{cells}\n"), columns={"label": ["x", "y"]})


@pytest.mark.parametrize("cell", ["NA", "n/a", "nan", "NULL", "<NA>", "?"])
@pytest.mark.parametrize("role", ["label", "patient"])
def test_a_missing_value_is_named_by_its_line(cell, role):
    row = {"label": "x", "patient": "p"} | {role: cell}
    with pytest.raises(UsageError, match=f"Line 3 .* its {role} is missing"):
        read_images(manifest(f"path,label,patient\na.png,y,q\nb.png,{row['label']},{row['patient']}\n"))


def test_a_class_that_is_really_called_na_can_be_listed():
    assert read_images(with_labels(["NA", "K"]), classes=["K", "NA"]).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("label", np.random.default_rng(0).integers(18, 90, 150)),
        ("label", np.random.default_rng(0).normal(25, 4, 150).round(1)),
        ("label", [f"{n % 40 + 18:03}Y" for n in range(150)]),
        ("label", [f"patient {n}" for n in range(150)]),
        ("Age", np.arange(150) % 30),
    ],
)
def test_ages_measurements_and_ids_are_no_class_labels(header, values):
    with pytest.raises(UsageError, match="not like class labels") as refusal:
        read_images(with_labels(values, header), columns={"label": header})
    assert "classes=" in str(refusal.value)


def test_many_numbered_classes_are_class_labels():
    assert len(read_images(with_labels(np.arange(150) % 50)).classes) == 50


@pytest.mark.parametrize("both", ["Mass, Edema", "Mass Edema", "Mass/Edema", "Mass+HIV", "['Mass', 'HIV']"])
def test_findings_that_are_joined_in_another_way_do_not_become_a_class(both):
    with pytest.raises(UsageError, match="Separate an image's labels"):
        read_images(with_labels(["Mass", "Edema", both]), multilabel=True)


def test_a_finding_may_have_another_s_name_in_its_own():
    names = ["Pneumonia", "Viral pneumonia", "Effusion, left"]
    assert set(read_images(with_labels(names), multilabel=True).classes) == set(names)


def test_patients_cannot_be_the_classes_and_one_column_has_no_uncertain_cells():
    source = manifest("path,who,Edema\na.png,7,1\nb.png,7,-1\nc.png,8,0\n")
    with pytest.raises(UsageError, match="both the label and the patient"):
        read_images(source, columns={"label": "who", "patient": "who"})
    with pytest.raises(UsageError, match="a label column for each class"):
        read_images(source, columns={"label": ["Edema"]}, multilabel=True, uncertain="drop")


def test_a_row_whose_file_is_gone_does_not_take_another_patient_s():
    with pytest.raises(UsageError, match=r"two patients.* lost file"):
        read_images(manifest("path,label,patient\n1.png,x,A\nextra/1.png,x,B\n", ["extra/1.png"]))


def test_answers_as_numpy_writes_them():
    source = manifest(f"path,x,y\na.png,{1:.18e},{0:.18e}\nb.png,{-1:.2E},{1:.2E}\n")
    images = read_images(source, columns={"label": ["x", "y"]}, multilabel=True, uncertain="negative")
    assert images.labels.tolist() == [[1, 0], [0, 1]]
