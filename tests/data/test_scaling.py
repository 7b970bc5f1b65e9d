"""Deep images and DICOM give a right picture, or are refused before anything is spent."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from layouts import save, save_dicom
from PIL import Image, PngImagePlugin
from pydicom import pixels

from lightning_wgt import ImageDataModule, Pool, UsageError, read_images, synthesize
from lightning_wgt.cli.main import main
from lightning_wgt.data.objections import require_fit_for_privacy

RAMP = np.linspace(0, 1, 64).reshape(8, 8)
SAMPLES = Path(pydicom.__file__).parent / "data"


def deep(white, root="data", suffix="png", **saving):
    for number in range(4):
        Path(f"{root}/{number % 2}").mkdir(parents=True, exist_ok=True)
        values = np.roll((white * RAMP).round().astype("u2"), number)
        Image.fromarray(values).save(f"{root}/{number % 2}/{number}.{suffix}", **saving)
    return root


def picture(**options):
    return read_images("data", **options)[0][0].numpy()


@pytest.mark.parametrize(
    ("white", "given", "look"),
    [(4095, None, "flat"), (4095, (0, 65535), "flat"), (4095, (0, 255), "clipped"), (4095, (5000, 6000), "flat")],
)
def test_a_range_that_leaves_no_picture_is_refused(white, given, look, capsys):
    with pytest.raises(UsageError, match=f"come out {look}.*--intensity-range"):
        synthesize(deep(white), 8, intensity_range=given)
    assert main(["inspect", "--data", "data", *(["--intensity-range", *map(str, given)] if given else [])]) == 0
    assert "--intensity-range" in capsys.readouterr().out.splitlines()[-1]
    require_fit_for_privacy(read_images("data", intensity_range=(0, white)))


def test_so_are_arrays_a_pool_a_test_split_and_a_few_files_among_many_of_8_bits():
    np.savez("scans.npz", images=[(4095 * RAMP).astype("u2")] * 4, labels=[0, 0, 1, 1])
    for number in range(40):
        save(Path(f"split/train/{number % 2}/{number}.png"), number, size=(8, 8))
    mixed, _ = deep(4095, shutil.copytree("split/train", "mixed")), deep(4095, "split/test")
    for images in (read_images("scans.npz"), read_images(mixed), ImageDataModule("split").real_splits().train):
        with pytest.raises(UsageError, match=r"4 images of over 8 bits.* flat"):
            require_fit_for_privacy(images)
    with pytest.raises(UsageError, match=r"In the pool.* flat"):
        synthesize("split/train", 8, generator=Pool("scans.npz"))


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_file_that_states_its_depth_is_read_at_it(suffix, white):
    (chunks := PngImagePlugin.PngInfo()).add(b"sBIT", bytes([12]))
    require_fit_for_privacy(read_images(deep(white, suffix=suffix, pnginfo=chunks, tiffinfo={281: 4095})))
    np.testing.assert_allclose(picture()[0], RAMP, atol=2e-4)


@pytest.mark.parametrize("tags", [{}, {"RescaleSlope": 1, "RescaleIntercept": 0}])
def test_signed_ct_is_in_hounsfield_units(tags):
    save_dicom("data/a/scan.dcm", np.array([[-1000, 0]], "i2"), Modality="CT", **tags)
    assert picture().ravel() == pytest.approx([0.006, 0.25], abs=5e-4)


@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_inverse_inverts_once(kind):
    tags = {"PhotometricInterpretation": kind, "PresentationLUTShape": "INVERSE"}
    file = pydicom.dcmread(save_dicom("data/a/scan.dcm", (65535 * RAMP).astype("u2"), **tags))
    np.testing.assert_allclose(picture()[0], pixels.apply_presentation_lut(file.pixel_array, file) / 65535, atol=1e-4)


def test_signed_mr_takes_its_window_or_else_its_values_and_a_given_range_wins():
    values = np.array([[100, 300, 500, -32768]], "i2")
    save_dicom("data/a/scan.dcm", values[:, :3], WindowCenter=500.5, WindowWidth=1001)
    assert picture().ravel() == pytest.approx([0.1, 0.3, 0.5], abs=1e-4)
    assert picture(intensity_range=(0, 500)).ravel() == pytest.approx([0.2, 0.6, 1], abs=1e-4)
    file = pydicom.dcmread(save_dicom("data/a/scan.dcm", values, WindowCenter=5000, WindowWidth=100))
    file.add_new("PixelPaddingValue", "SS", -32768)
    file.save_as("data/a/scan.dcm")
    assert picture().ravel() == pytest.approx([0, 0.5, 1, 0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::pydicom")
def test_every_grey_sample_of_pydicom_is_usable_and_agrees_with_its_pipeline():
    Path("data/a").mkdir(parents=True)
    compared = 0
    for path in filter(Path.is_file, SAMPLES.rglob("*")):
        try:
            values = pixels.pixel_array(file := pydicom.dcmread(path), index=0)
        except Exception:  # pydicom has no picture for it either.
            continue
        is_volume = path.name == "badVR.dcm" or int(file.get("NumberOfFrames") or 1) > 1
        if is_volume or not file.PhotometricInterpretation.startswith("MONO"):
            continue
        shutil.copy(path, "data/a/scan.dcm")
        ours, units = picture()[0], pixels.apply_modality_lut(values, file).astype(float)
        candidates = [units, units.clip(-1024, 3071), pixels.apply_voi_lut(units, file)]
        sign = -1 if file.PhotometricInterpretation == "MONOCHROME1" else 1
        shown = (sign * pixels.apply_presentation_lut(own, file).ravel() for own in candidates if np.ptp(own))
        assert max(np.corrcoef(ours.ravel(), own)[0, 1] for own in shown) > 0.9999, path
        assert np.ptp(ours) >= 0.1, path
        compared += 1
    assert compared >= 60


@pytest.mark.parametrize("syntax", [pydicom.uid.MPEG4HP41, pydicom.uid.HEVCMP51])
def test_video_is_named(syntax):
    file = pydicom.dcmread(SAMPLES / "test_files/SC_rgb_jpeg_dcmtk.dcm")
    file.file_meta.TransferSyntaxUID = syntax
    Path("data/a").mkdir(parents=True)
    file.save_as("data/a/scan.dcm")
    with pytest.raises(UsageError, match="Video is not supported"):
        picture()


def test_no_budget_goes_on_the_first_frame_of_a_stack_but_a_preview_is_no_frame():
    Image.new("L", (8, 8)).save(f"{deep(65535)}/0/large.tif", save_all=True, append_images=[Image.new("L", (2, 2))])
    require_fit_for_privacy(read_images("data"))
    save_dicom("data/0/stack.dcm", np.stack([255 * RAMP] * 3).astype("u1"))
    with pytest.raises(UsageError, match=r"stack\.dcm, have several frames"):
        synthesize("data", 8)
