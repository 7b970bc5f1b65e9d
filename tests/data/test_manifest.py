import pytest
from support import bars, write_folders

from lightning_wgt import ImageDataModule, Notice, UsageError, read_images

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
        ("path,label\nclass0/0000.png,a\nclass0/0001.png,A\n", "only in case"),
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
    with pytest.warns(Notice, match="1 patients have images in both"):
        ImageDataModule(manifest, val_fraction=0).setup()
