import contextlib
import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom.pixels import apply_color_lut
from support import bars, write_folders

from lightning_wgt import Notice, UsageError, read_images

ROUNDING = 0.51 / 65_535  # Pixels of over 8 bits are kept as 16-bit integers.
SHIPPED = Path(pydicom.__file__).parent / "data" / "test_files"
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/a").mkdir(parents=True)
    return tmp_path / "data/a"


def first(folder, **options):
    return read_images(folder.parent, **options)[0][0].numpy()


def tiff(payload, bits, order="<", sample_format=1, photometric=1):
    """Pillow reads more kinds of TIFF than it writes."""
    tags = {256: 8, 257: 8, 258: bits, 259: 1, 262: photometric, 273: 8, 277: 1, 279: len(payload), 339: sample_format}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(payload))
    return start + payload + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def ramp_as(dtype):
    return (np.iinfo(dtype).min + RAMP * (2 ** (8 * np.dtype(dtype).itemsize) - 1)).round().astype(dtype).tobytes()


TWELVE_BITS = bytes.fromhex("".join(f"{round(4095 * value):03x}" for value in RAMP.flat))


@pytest.mark.parametrize(
    "content",
    [
        tiff(ramp_as("i1"), 8, sample_format=2),
        tiff(TWELVE_BITS, 12),
        tiff(ramp_as(">u2"), 16, ">"),
        tiff(ramp_as("<i2"), 16, sample_format=2),
        tiff(ramp_as(">i2"), 16, ">", sample_format=2),
        tiff(ramp_as("<u4"), 32),
        tiff(RAMP.astype(">f4").tobytes(), 32, ">", sample_format=3),
        tiff((1 - RAMP).astype("<f4").tobytes(), 32, sample_format=3, photometric=0),
        tiff((65535 * (1 - RAMP)).astype("<u2").tobytes(), 16, photometric=0),
        tiff((255 * (1 - RAMP)).round().astype("u1").tobytes(), 8, photometric=0),
        b"P5 8 8 4095 " + (4095 * RAMP).astype(">u2").tobytes(),
    ],
    ids=range(11),
)
def test_every_depth_sign_polarity_and_byte_order_gives_the_same_ramp(folder, content):
    (folder / "ramp.tif").write_bytes(content)
    np.testing.assert_allclose(first(folder)[0], RAMP, atol=3e-3)


@pytest.mark.parametrize("mode", Image.MODES)
def test_white_is_white_in_every_mode(mode):
    if mode.startswith(("I", "F")):
        image = Image.new(mode, (8, 8), 1 if mode == "F" else 65535)
    else:
        image = (
            Image.new("RGB", (8, 8), "white")
            .convert({"La": "LA", "RGBa": "RGBA", "PA": "P"}.get(mode, mode))
            .convert(mode)
        )
    assert read_images([(image, 0)])[0][0].min() > 0.98


def test_a_transparent_value_of_a_palette_or_a_deep_image_is_black(folder):
    Image.new("I;16", (8, 8), 60000).save(folder / "deep.png", transparency=60000)
    Image.new("L", (8, 8), 200).convert("P").save(folder / "palette.png", transparency=200)
    assert read_images(folder.parent).take([0, 1]).max() == 0


def test_further_frames_get_a_notice(folder):
    Image.new("L", (8, 8), 255).save(folder / "stack.tif", save_all=True, append_images=[Image.new("L", (8, 8))])
    with pytest.warns(Notice, match="several frames"):
        assert read_images(folder.parent, size=8)[0][0].min() == 1


def test_class_folders_match_across_splits_in_any_case(tmp_path):
    write_folders(tmp_path / "data/train", bars((2, 2)))
    shutil.copytree(tmp_path / "data/train/class1", tmp_path / "data/Test/CLASS1")
    images = read_images(tmp_path / "data", "test")
    assert (images.classes, images.labels.tolist()) == (["class0", "class1"], [1, 1])


@given(st.sampled_from(["PNG", "TIFF", "JPEG", "GIF", "BMP"]), st.integers(0, 150), st.binary(min_size=1, max_size=3))
def test_a_damaged_file_is_read_in_range_or_named(tmp_path_factory, kind, at, damage):
    content, folder = io.BytesIO(), tmp_path_factory.mktemp("damaged") / "a"
    Image.fromarray((255 * RAMP).astype("u1")).save(content, kind)
    content.seek(at)
    content.write(damage)
    folder.mkdir()
    (folder / "scan.png").write_bytes(content.getvalue())
    with contextlib.suppress(UsageError):
        assert 0 <= first(folder).min() <= first(folder).max() <= 1


def test_ct_is_in_hounsfield_units(folder):
    shutil.copy(SHIPPED / "CT_small.dcm", folder / "IM0001")
    hounsfield = pydicom.dcmread(SHIPPED / "CT_small.dcm").pixel_array - 1024.0
    np.testing.assert_allclose(first(folder)[0], (hounsfield + 1024) / 4095, atol=ROUNDING)
    windowed = first(folder, intensity_range=(-160, 240))[0]
    np.testing.assert_allclose(windowed, ((hounsfield + 160) / 400).clip(0, 1), atol=ROUNDING)


def test_monochrome1_is_inverted_and_the_stored_bits_set_the_range(folder):
    file = pydicom.dcmread(SHIPPED / "examples_overlay.dcm")
    file.PhotometricInterpretation = "MONOCHROME1"
    file.save_as(folder / "scan.dcm")
    np.testing.assert_allclose(first(folder)[0], 1 - file.pixel_array / 4095, atol=ROUNDING)


def test_transfer_syntaxes_agree(folder):
    for suffix in ("", "_RLE", "_bigendian", "_implicit", "_jp2klossless", "_padded"):
        shutil.copy(SHIPPED / f"MR_small{suffix}.dcm", folder)
    images = read_images(folder.parent, intensity_range=(0, 2145)).take(range(6))
    assert images.max() == 1
    assert torch.equal(images, images[:1].expand_as(images))


def test_colour_dicom(folder):
    shutil.copy(SHIPPED / "SC_ybr_full_422_uncompressed.dcm", folder / "scan.dcm")
    np.testing.assert_allclose(first(folder)[:, 4, 50], [1, 0, 0], atol=0.02)
    shutil.copy(SHIPPED / "examples_palette.dcm", folder / "scan.dcm")
    file = pydicom.dcmread(folder / "scan.dcm")
    np.testing.assert_allclose(
        first(folder).transpose(1, 2, 0), apply_color_lut(file.pixel_array, file) / 65535, atol=1e-6
    )


@pytest.mark.slow
def test_every_file_that_pydicom_ships_is_read_or_named(folder):
    read, refused = 0, {}
    for file in SHIPPED.glob("*.dcm"):
        shutil.copy(file, folder / "scan.dcm")
        try:
            read += first(folder, size=16, channels=3).shape == (3, 16, 16)
        except UsageError as error:
            refused[file.name] = str(error)
    assert read >= 48
    assert all("scan.dcm" in message for message in refused.values())
    assert "Passed over" in refused["rtplan.dcm"]
    assert "cannot be read" in refused["MR_truncated.dcm"]


def test_splits_with_longer_names_are_splits_and_flat_ones_are_refused(tmp_path):
    for name in ("training_set", "Test set"):
        write_folders(tmp_path / "data" / name, bars((2, 2)))
    assert read_images(tmp_path / "data", "test").classes == ["class0", "class1"]
    flat = bars((2, 2))
    flat.classes = ["train", "test"]
    with pytest.raises(UsageError, match="look like splits"):
        read_images(write_folders(tmp_path / "flat", flat))
    assert len(read_images(tmp_path / "flat", classes=flat.classes)) == 4


def test_four_deep_channels_are_not_taken_for_transparency():
    with pytest.raises(UsageError, match="4 deep channels"):
        read_images([(np.ones((8, 8, 4), "u2"), 0)], intensity_range=(0, 4095))


def test_a_palette_of_8_bit_entries_in_16_bit_words_keeps_its_colours(folder):
    file = pydicom.dcmread(SHIPPED / "examples_palette.dcm")
    expected = apply_color_lut(file.pixel_array, file) // 256
    for colour in ("Red", "Green", "Blue"):
        table = file[f"{colour}PaletteColorLookupTableData"]
        table.value = (np.frombuffer(table.value, "<u2") // 256).astype("<u2").tobytes()
    file.save_as(folder / "scan.dcm")
    np.testing.assert_allclose(first(folder).transpose(1, 2, 0), expected / 255, atol=1e-6)


def test_dicom_needs_neither_preamble_nor_suffix(folder):
    content = (SHIPPED / "MR_small.dcm").read_bytes()
    (folder / "IM0001").write_bytes(content)
    expected = first(folder)
    (folder / "IM0001").write_bytes(content[132:])
    assert np.array_equal(first(folder), expected)


def test_a_damaged_volume_and_a_single_one_are_named_with_the_cure(folder):
    (folder / "brain.nii.gz").write_bytes(b"\x1f\x8b")
    for source, words in (
        (folder.parent, "brain.nii.gz: it cannot be read"),
        (folder / "brain.nii.gz", "Give the folder"),
    ):
        with pytest.raises(UsageError, match=words):
            read_images(source)


def test_16_bit_colour_is_refused_with_a_range_that_its_upper_bytes_would_miss(folder):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, 65_535, 4000, 0)
    parts = b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND"
    (folder / "scan.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    np.testing.assert_allclose(first(folder).flatten(), [1, 4000 / 65_535, 0], atol=1 / 255)
    with pytest.raises(UsageError, match=r"scan\.png.*16"):
        first(folder, intensity_range=(0, 4095))
