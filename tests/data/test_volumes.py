"""Volumes in NIfTI, DICOM and TIFF files."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import shapes
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightning_wgt import UsageError, read_images
from lightning_wgt.data.objections import require_fit_for_privacy
from lightning_wgt.data.readers.volumes import grid_of, read_volume, write_mask
from lightning_wgt.data.volume_sizes import usual_sides

VALUES = np.random.default_rng(0).integers(1000, size=(6, 8, 5)).astype(np.uint16)
TURNED = np.array([[0, -2.0, 0, 9], [0, 0, 3, 1], [0.5, 0, 0, -4], [0, 0, 0, 1]])


def test_a_volume_is_turned_as_nibabel_turns_it_and_its_mask_goes_back_onto_it():
    shapes.save_volume(source := Path("scan.nii.gz"), VALUES, TURNED)
    upright = read_volume([source]).values[0]
    assert np.array_equal(upright, np.asarray(nibabel.as_closest_canonical(nibabel.load(source)).dataobj))
    write_mask(Path("mask.nii.gz"), upright, source)
    written = nibabel.load("mask.nii.gz")
    assert np.array_equal(np.asarray(written.dataobj), VALUES)
    np.testing.assert_allclose(written.affine, TURNED)


def test_a_mask_in_another_orientation_is_read_and_one_in_another_place_is_named():
    shapes.decathlon("data", 4, affine=TURNED)
    wanted = read_images("data", task="segmentation").targets(range(4))
    nibabel.save(nibabel.as_closest_canonical(nibabel.load(file := "data/labelsTr/case1.nii.gz")), file)
    assert torch.equal(read_images("data", task="segmentation").targets(range(4)), wanted)
    shapes.save_volume(file, shapes.ball((12, 16, 12), 1)[1], TURNED + np.eye(4)[0][:, None] * np.eye(4)[3] * 5)
    with pytest.raises(UsageError, match=r"case1\.nii\.gz.*does not lie on"):
        read_images("data", task="segmentation")


def dicom(pixels, patient="P1", **tags):
    file = pydicom.Dataset()
    file.SOPClassUID, file.Modality, file.PatientID = pydicom.uid.MRImageStorage, "MR", patient
    file.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
    file.update({"SeriesInstanceUID": "1.2.3", "PixelSpacing": [2, 0.5], **tags})
    return file


def write_series(folder, heights=range(5), patient="P1", values=VALUES):
    """Neither the files' names nor their instance numbers follow the slices' places."""
    Path(folder).mkdir(parents=True)
    for index, (height, name) in enumerate(zip(heights, "cebda", strict=False)):
        tags = {"ImagePositionPatient": [10, 20, 3 * height], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        file = dicom(values[..., index].T, patient, InstanceNumber=ord(name), **tags)
        file.save_as(Path(folder, f"{name}.dcm"), enforce_file_format=True)
    return Path(folder)


def test_a_series_is_read_in_the_order_of_its_slices_places():
    folder = write_series("series")
    # DICOM's first two axes point left and back, and those of an upright volume right and to the front.
    assert np.array_equal(read_volume([folder]).values[0], VALUES[::-1, ::-1])
    np.testing.assert_allclose(grid_of(folder).affine[:3], [[-0.5, 0, 0, -10], [0, -2, 0, -20], [0, 0, 3, 0]])


@pytest.mark.parametrize("heights", [(0, 1, 2, 4, 5), (0, 1, 1, 2, 3)])
def test_a_series_with_a_missing_or_a_repeated_slice_is_refused(heights):
    with pytest.raises(UsageError, match="slice"):
        read_volume([write_series("series", heights)])


def test_series_in_class_folders_keep_their_patients():
    for n in range(8):
        write_series(f"data/{'ab'[n % 2]}/scan{n}", patient=f"P{n // 2}", values=VALUES + n * (VALUES % 7))
    images = read_images("data", size=(6, 8, 5))
    assert (len(images), images.image_shape, len(set(images._patients))) == (8, (1, 6, 8, 5), 4)


@pytest.mark.parametrize("suffix", [".dcm", ".tif"])
def test_every_frame_of_a_file_is_read(suffix):
    for n in range(4):
        (file := Path(f"data/{'ab'[n % 2]}/{n}{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        frames = (VALUES + n * (VALUES % 7)).T
        if suffix == ".dcm":
            dicom(frames, f"P{n}").save_as(file, enforce_file_format=True)
        else:
            Image.fromarray(frames[0].copy()).save(
                file, save_all=True, append_images=[Image.fromarray(own.copy()) for own in frames[1:]]
            )
    images = read_images("data", intensity_range=(0, 2000))
    np.testing.assert_allclose(images[0][0][0] * 2000, VALUES[::-1, ::-1], atol=0.1)


def test_a_volume_past_the_limit_is_refused_by_its_header():
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    Path("huge.nii").write_bytes(header.binaryblock + bytes(400))
    with pytest.raises(UsageError, match="the limits are"):
        grid_of(Path("huge.nii"))


@given(st.lists(st.tuples(*[st.sampled_from([9, 19, 20, 21, 45])] * 3), min_size=2, max_size=9))
def test_no_accepted_source_has_a_size_that_one_volume_decides(sides):
    found, objection = usual_sides(sides, range(len(sides)), has_masks=True)
    rests = ([*sides[:n], *sides[n + 1 :]] for n in range(len(sides)))
    assert objection or all(usual_sides(rest, range(len(rest)), has_masks=True)[0] == found for rest in rests)


def test_patients_that_are_named_later_need_a_size_if_the_volumes_differ():
    for n in range(10):
        shapes.save_volume(f"data/{'ab'[n % 2]}/{n}.nii.gz", shapes.ball((9, 11, 13) if n < 8 else (8, 8, 8), n)[0])
    require_fit_for_privacy(images := read_images("data"))
    with pytest.raises(UsageError, match="Set size="):
        require_fit_for_privacy(images, np.arange(10) // 2)


def test_the_first_file_does_not_make_volumes_of_flat_ones():
    for n in range(4):
        Path(f"data/{'ab'[n % 2]}").mkdir(parents=True, exist_ok=True)
        page = Image.fromarray(VALUES[..., n].astype(np.uint8))
        page.save(f"data/{'ab'[n % 2]}/{n}.tif", save_all=True, append_images=[page] * (n == 0))
    with pytest.raises(UsageError, match="has several frames, and"):
        read_images("data")
