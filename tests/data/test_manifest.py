import contextlib
import csv
import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import bars, write_folders

from lightning_wgt import ImageDataModule, Notice, UsageError, read_images
from lightning_wgt.data.partition import split_across_sites

PLAIN = "path,label\nclass0/0000.png,größer\nclass0/0001.png,größer\nclass1/0002.png,klein\n"


@pytest.fixture
def manifest(tmp_path):
    return write_folders(tmp_path / "data", bars((2, 1))) / "list.csv"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("er\n", "er\0\n", 1).encode(),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.encode("utf-32"),
        unicodedata.normalize("NFD", PLAIN).replace("\n", "\r").encode(),
        PLAIN.replace("1.png,größer", "1.PNG,Größer\u00a0").replace("class1", "CLASS1").encode(),
        PLAIN.replace("1.png,größer", "1.png,Ｇrößer.").encode(),
        (PLAIN + "# checked, March\n").encode(),
        ("sep=;\n" + PLAIN.replace(",", ";")).encode(),
        ("Scans, March\n\n" + PLAIN.replace("\n", "\r\n,\r\n")).encode(),
        PLAIN.replace("path,label", "File Name,CLASS").replace(",", " , ").replace("/", "\\").encode(),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(manifest, content):
    manifest.write_bytes(content)
    images = read_images(manifest)
    assert (images.classes, images.labels.tolist()) == (["größer", "klein"], [0, 0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class0/0000.png,a\n", "no header"),
        ("path,label\n", "no images"),
        ("path,label\nclass0/0000.png,\n", "Line 2 .* no label"),
        ("path,label\nnone.png,a\n", "Line 2 .*none.png"),
        ("path,label,split\nclass0/0000.png,a,later\n", "later"),
        ("path,label\nclass0/0000.png,a\nclass0/0000.png,b\n", "Line 3 .* and Line 2 .* two labels"),
        ('path,label,note\nclass0/0000.png,a,"dark\nclass0/0001.png,a,\n', "Line 2 .* opens a quote"),
        ('path,label,note\nclass0/0000.png,a,"\nclass0/0001.png,a,"\n', "Line 2 .* opens a quote"),
        ("path,label,patient\nclass0/0000.png,a,1.23E+15\n", "Line 2 .* value was lost"),
        ("path,label\nclass0/0000.png,#N/A\n", "Line 2 .* value was lost"),
        ("path,label,Label\nclass0/0000.png,a,b\n", "2 columns called label"),
        ("path,label\nclass0/0000.png,mild,left\n", "Line 2 .* more cells"),
    ],
)
def test_what_is_wrong_is_named(manifest, text, message):
    manifest.write_text(text)
    with pytest.raises(UsageError, match=message):
        read_images(manifest)


def test_a_patient_in_train_and_test_is_reported(manifest):
    manifest.write_text(
        "path,label,split,patient\nclass0/0000.png,a,train,P1\nclass0/0001.png,a,Test,p1\nclass1/0002.png,b,train,P2\n"
    )
    with pytest.warns(Notice, match="1 patients .* more than one split.*'p1' is in train and test"):
        ImageDataModule(manifest, val_fraction=0).setup()


def test_numbers_are_one_class_however_a_spreadsheet_wrote_them(manifest):
    manifest.write_text("path;label\nclass0/0000.png;2,0\nclass0/0001.png;10\nclass1/0002.png;10.0\n")
    images = read_images(manifest)
    assert (images.classes, images.labels.tolist()) == (["2", "10"], [0, 1, 1])


def test_a_name_that_could_mean_two_files_is_refused(manifest):
    for name in ("scan.png", "Scan.png"):
        (manifest.parent / name).touch()
    manifest.write_text("path,label\nSCAN.png,a\n")
    with pytest.raises(UsageError, match="could mean"):
        read_images(manifest)


def test_the_site_column_deals_images_to_ranks(manifest):
    manifest.write_text("path,label,Site\nclass0/0000.png,a,Oslo\nclass0/0001.png,b,Bergen\nclass1/0002.png,c,oslo \n")
    assert [site.labels.tolist() for site in split_across_sites(read_images(manifest), 2, "site")] == [[1], [0, 2]]
    with pytest.raises(UsageError, match="names 2 sites"):
        split_across_sites(read_images(manifest), 3, "site")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("manifests"), bars((1, 1)))


@pytest.mark.slow
@given(
    st.text("aß图é,;|\"'=<", min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_what_the_csv_module_writes_is_read_back(folder, label, delimiter, encoding, quoting):
    text = io.StringIO()
    rows = [["note", "label", "path"], [label, label, "class0/0000.png"], ["", "other", "class1/0001.png"]]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    (folder / "list.csv").write_bytes(text.getvalue().encode(encoding))
    # A bar separates several labels, unless the class is listed.
    images = read_images(folder / "list.csv", classes=[label, "other"] if "|" in label else None)
    assert [images.classes[number] for number in images.labels] == [label, "other"]


@given(st.binary(max_size=30))
def test_any_bytes_in_a_manifest_are_read_or_refused(folder, content):
    (folder / "list.csv").write_bytes(b"path,label\nclass0/0000.png,a\n" + content)
    with contextlib.suppress(UsageError):
        assert "a" in read_images(folder / "list.csv").classes


def test_no_row_s_label_depends_on_how_other_rows_are_spelt(manifest):
    manifest.write_text(
        'path,label,note\nclass0/0000.png,dog,"two\nlines"\nclass0/0001.png,Dog,\nclass1/0002.png,cat,\n'
    )
    with pytest.warns(Notice, match="not used: note"):
        assert read_images(manifest).labels.tolist() == [1, 1, 0]
    assert read_images(manifest, classes=["dog", "Dog", "CAT"]).labels.tolist() == [0, 1, 2]
