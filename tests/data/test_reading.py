import gzip
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from support import bars, write_folders
from torch.utils.data import TensorDataset

from lightning_wgt import Notice, UsageError, read_images
from lightning_wgt.data import decoding
from lightning_wgt.data.images import LazyPixels

IMAGES = bars((3, 2))
PIXELS = IMAGES._pixels[:, 0]


def assert_same(found, expected=IMAGES):
    assert found.labels.tolist() == expected.labels.tolist()
    torch.testing.assert_close(found.take(range(len(found))), expected.take(range(len(expected))))
    image, label = found[0]
    assert (image.dtype, type(label)) == (torch.float32, int)


def one_image(tmp_path, image, name="image.png", save=None, **options):
    (tmp_path / "data/a").mkdir(parents=True)
    image.save(tmp_path / "data/a" / name, **(save or {}))
    return read_images(tmp_path / "data", **options)[0][0]


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def test_class_folders(tmp_path):
    found = read_images(write_folders(tmp_path / "data", IMAGES))
    assert found.classes == IMAGES.classes
    assert_same(found)
    with pytest.raises(UsageError, match="no images in a split called 'test'"):
        read_images(tmp_path / "data", "test")


def test_labels_stay_aligned_when_a_split_lacks_a_class(tmp_path):
    write_folders(tmp_path / "data/Train", IMAGES)
    write_folders(tmp_path / "data/valid", IMAGES.subset([3, 4]))
    assert_same(read_images(tmp_path / "data", "val"), IMAGES.subset([3, 4]))


def test_classes_called_valid_and_invalid_are_classes(tmp_path):
    images = bars((2, 2))
    images.classes = ["invalid", "valid"]
    assert read_images(write_folders(tmp_path / "data", images)).classes == images.classes


def test_numbered_classes_are_in_numeric_order(tmp_path):
    images = bars((1, 1, 1))
    images.classes = ["1", "2", "10"]
    assert_same(read_images(write_folders(tmp_path / "data", images)), images)


def test_given_classes_fix_the_labels(tmp_path):
    root = write_folders(tmp_path / "data", IMAGES)
    assert read_images(root, classes=["absent", "class1", "class0"]).labels.tolist() == [2, 2, 2, 1, 1]
    with pytest.raises(UsageError, match="class1"):
        read_images(root, classes=["class0", "other"])


@pytest.mark.parametrize("layout", [PIXELS, PIXELS[..., None], PIXELS[:, None], PIXELS / 255])
def test_npz(tmp_path, layout):
    np.savez(
        tmp_path / "a.npz",
        train_images=layout,
        train_labels=IMAGES.labels[:, None],
        test_images=layout[3:],
        test_labels=IMAGES.labels[3:],
    )
    assert_same(read_images(tmp_path / "a.npz"))
    assert_same(read_images(tmp_path / "a.npz", "test"), IMAGES.subset([3, 4]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train_images": PIXELS}, "no train_labels"),
        ({"other": PIXELS}, "Name them"),
        ({"train_images": PIXELS, "train_labels": [0, 1]}, "2 labels"),
        ({"train_images": PIXELS, "train_labels": np.eye(5)}, "one class for each"),
        ({"train_images": PIXELS, "train_labels": np.full(5, 0.5)}, "whole numbers"),
        ({"train_images": PIXELS, "train_labels": np.array([object()] * 5)}, "plain numeric"),
        ({"train_images": PIXELS.astype(float), "train_labels": IMAGES.labels}, "intensity_range"),
        ({"train_images": PIXELS * np.nan, "train_labels": IMAGES.labels}, "NaN"),
        ({"train_images": PIXELS[:0], "train_labels": IMAGES.labels[:0]}, "no images"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(UsageError, match=message):
        read_images(tmp_path / "a.npz")


@pytest.mark.parametrize(("folder", "pack", "suffix"), [("raw", gzip.compress, ".gz"), (".", bytes, "")])
def test_idx(tmp_path, folder, pack, suffix):
    (tmp_path / "data" / folder).mkdir(parents=True)
    file = tmp_path / "data" / folder / f"train-images-idx3-ubyte{suffix}"
    file.write_bytes(pack(idx(PIXELS)))
    file.with_name(f"train-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(IMAGES.labels)))
    assert_same(read_images(tmp_path / "data"))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UsageError, match="damaged"):
        read_images(tmp_path / "data")


@given(st.binary(max_size=40))
def test_any_bytes_as_idx_are_read_or_refused(tmp_path_factory, content):
    folder = tmp_path_factory.mktemp("idx")
    (folder / "train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03" + content)
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(np.arange(200) % 2))
    with pytest.raises(UsageError):
        read_images(folder)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(IMAGES.take(range(5)), torch.tensor(IMAGES.labels)),
        [(Image.fromarray(pixels), label) for pixels, label in zip(PIXELS, IMAGES.labels, strict=True)],
        [{"image": pixels, "label": np.array([label])} for pixels, label in zip(PIXELS, IMAGES.labels, strict=True)],
    ],
)
def test_any_dataset(dataset):
    assert_same(read_images(dataset))


@pytest.mark.slow
@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, min_side=5, max_side=9)), st.sampled_from([1, 3]))
def test_bytes_are_read_exactly(pixels, channels):
    image = read_images([(pixels, 0)], channels=channels)[0][0]
    assert np.array_equal((image * 255).round().numpy(), np.broadcast_to(pixels, (channels, *pixels.shape)))


@pytest.mark.parametrize(
    ("dtype", "top", "name"),
    [("<u2", 65535, "a.png"), ("<u2", 65535, "a.tif"), (">u2", 65535, "a.tif"), ("f4", 1, "a.tif")],
)
def test_a_deep_ramp_has_the_mean_one_half(tmp_path, dtype, top, name):
    ramp = Image.fromarray(np.linspace(0, top, 256).reshape(16, 16).astype(dtype))
    assert float(one_image(tmp_path, ramp, name).mean()) == pytest.approx(0.5, abs=1e-3)


def test_twelve_bits_in_sixteen_get_a_notice_and_an_option(tmp_path):
    with pytest.warns(Notice, match="intensity_range"):
        one_image(tmp_path, Image.fromarray(np.linspace(0, 4095, 256).reshape(16, 16).astype("u2")))
    assert float(read_images(tmp_path / "data", intensity_range=(0, 4095))[0][0].mean()) == pytest.approx(0.5, abs=1e-3)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert one_image(tmp_path, Image.new("RGB", (20, 40)), "a.jpg", {"exif": exif}).shape == (3, 20, 40)


def test_transparent_pixels_are_black(tmp_path):
    assert one_image(tmp_path, Image.new("RGBA", (8, 8), (255, 0, 0, 0))).max() == 0


@pytest.mark.parametrize(
    ("name", "kind"), [("a.jfif", "JPEG"), ("a.gif", "GIF"), ("a", "PNG"), ("Ärztin 图.PNG", "PNG")]
)
def test_unusual_names_are_read(tmp_path, name, kind):
    assert float(one_image(tmp_path, Image.new("L", (8, 8), 255), name, {"format": kind}).mean()) == 1


def test_litter_is_ignored_and_other_files_are_listed(tmp_path):
    root = write_folders(tmp_path / "data", IMAGES)
    for name in (
        "__MACOSX/a.png",
        "class0/._a.png",
        "class0/.ipynb_checkpoints/a.png",
        "class0/Thumbs.db",
        "class1/notes.txt",
    ):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(b"litter")
    with pytest.warns(Notice, match=r"data: 1 × not an image: class1/notes\.txt\.$"):
        assert_same(read_images(root))


def test_mixed_forms_need_size(tmp_path):
    root = write_folders(tmp_path / "data", IMAGES)
    Image.new("RGB", (30, 20), "red").save(root / "class1/z.png")
    with pytest.raises(UsageError, match=r"z\.png is 20×30 colour.*size="):
        read_images(root)
    assert read_images(root, size=8).take(range(6)).shape == (6, 3, 8, 8)
    assert read_images(root, size=(8, 6), channels=1).take(range(6)).shape == (6, 1, 8, 6)


def test_half_a_jpeg_is_named_at_once(tmp_path):
    root = write_folders(tmp_path / "data", bars((1, 1), side=64))
    Image.open(root / "class1/0001.png").save(root / "class1/half.jpg")
    (root / "class1/half.jpg").write_bytes((root / "class1/half.jpg").read_bytes()[:700])
    with pytest.raises(UsageError, match=r"half\.jpg"):
        read_images(root)


def test_the_same_image_twice_gets_a_notice(tmp_path):
    with pytest.warns(Notice, match="1 of the train images"):
        read_images(write_folders(tmp_path / "data", IMAGES.subset([0, 1, 1, 4])))


def test_images_too_many_for_memory_stream_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BYTES_KEPT_IN_MEMORY", 10)
    found = read_images(write_folders(tmp_path / "data", IMAGES))
    assert isinstance(found._pixels, LazyPixels)
    assert_same(found)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing", {}, "does not exist"),
        ("", {}, "does not exist"),
        (".", {}, "No images"),
        (3, {}, "path or a Dataset"),
        ([], {}, "no images"),
        (IMAGES, {"size": 0}, "size"),
        (IMAGES, {"channels": 2}, "channels"),
        (IMAGES, {"classes": "ab"}, "classes"),
        (IMAGES, {"intensity_range": (5, 1)}, "intensity_range"),
    ],
)
def test_bad_input_names_its_cause(source, options, message):
    with pytest.raises(UsageError, match=message):
        read_images(source, **options)


@pytest.mark.parametrize(
    ("declared", "names"),
    [
        ({"dog": 1, "cat": 0}, ["cat", "dog"]),
        ({1: "dog", 0: "cat"}, ["cat", "dog"]),
        ({"dog": 0, "cat": 1}.keys(), ["dog", "cat"]),
        (np.array(["dog", "cat"]), ["dog", "cat"]),
        *((other, ["0", "1"]) for other in (2, None, "ab", {"dog", "cat"})),
    ],
)
def test_a_dataset_s_own_class_names_in_any_form(declared, names):
    dataset = torch.utils.data.TensorDataset(torch.rand(2, 1, 4, 4), torch.tensor([1, 0]))
    dataset.classes = declared
    images = read_images(dataset)
    assert (images.classes, images.labels.tolist()) == (names, [1, 0])


def test_splits_inside_class_folders_are_refused(tmp_path):
    for number, name in enumerate(("cat", "dog")):
        images = bars((1, 1), seed=number)
        images.classes = ["train", "test"]
        write_folders(tmp_path / "pets" / name, images)
    with pytest.raises(UsageError, match="test images would be trained on"):
        read_images(tmp_path / "pets")
