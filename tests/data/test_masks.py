"""Masks and numbers, as people save them."""

from pathlib import Path

import numpy as np
import pytest
import shapes
import torch
from PIL import Image
from torchvision.transforms import v2

from lightning_wgt import ImageDataModule, UsageError, read_images
from lightning_wgt.cli.main import main
from lightning_wgt.data.objections import objections_to
from lightning_wgt.data.patches import by_windows, random_patch
from lightning_wgt.publishing.masks import _save_picture

COLOURS = np.array([[0, 0, 0], [0, 200, 0], [200, 0, 0]], np.uint8)


def with_palette(mask):
    (picture := Image.fromarray(mask)).putpalette(COLOURS.flatten().tolist())
    return picture


FORMS = {
    "numbers": Image.fromarray,
    "greys": lambda mask: Image.fromarray(np.array([0, 128, 255], np.uint8)[mask]),
    "16 bits": lambda mask: Image.fromarray(mask.astype(np.uint16)),
    "palette": with_palette,
    "colours": lambda mask: Image.fromarray(COLOURS[mask]),
    "grey as colour": lambda mask: Image.fromarray(mask).convert("RGB"),
}


def two_structures(n):
    mask = shapes.ball((24, 32), n)[1]
    mask[:3, :5] = 2
    return mask * (n != 3)


@pytest.fixture
def manifest():
    return shapes.pictures("data", 8, patients=False)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_mask_gives_the_same_classes_and_resizing_invents_none(manifest, form):
    for n in range(8):
        FORMS[form](two_structures(n)).save(f"data/masks/{n}.png")
    images = read_images(manifest, task="segmentation")
    assert np.array_equal(images.targets(range(8)), np.stack(list(map(two_structures, range(8)))))
    assert len(images.classes) == 3
    corner = read_images("data", task="segmentation", size=(50, 71)).targets([0])[0, :9, :14]
    assert set(corner.unique().tolist()) <= set(np.unique(two_structures(0)[:5, :7]))


def test_a_black_and_white_mask_survives_jpeg(manifest):
    wanted = read_images("data", task="segmentation").targets(range(8))
    for file in list(Path("data/masks").iterdir()):
        Image.open(file).save(file.with_suffix(".jpg"), quality=90)
        file.unlink()
    assert torch.equal(read_images("data", task="segmentation").targets(range(8)), wanted)


FAULTS = {
    "another size": lambda file: Image.open(file).resize((16, 12)).save(file),
    "missing": Path.unlink,
    "blurred": lambda file: Image.fromarray(np.arange(768, dtype=np.uint8).reshape(24, 32)).save(file),
    "damaged": lambda file: file.write_bytes(b"no picture"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("source", ["data", "data/labels.csv"])
def test_a_mask_that_cannot_be_used_is_named(manifest, fault, source, capsys):
    FAULTS[fault](Path("data/masks/5.png"))
    with pytest.raises(UsageError, match=r"5\.png"):
        read_images(source, task="segmentation")
    main(["inspect", "--data", source, "--task", "segmentation", "--out", "looked"])
    assert "5.png" in "".join(capsys.readouterr())


def test_a_structure_that_one_image_has_must_be_named_by_the_user(manifest):
    for n in range(8):
        Image.fromarray(two_structures(n) if n == 2 else shapes.ball((24, 32), n)[1]).save(f"data/masks/{n}.png")
    assert "rests on a single image" in objections_to(read_images(manifest, task="segmentation"))["classes"]
    named = read_images(manifest, task="segmentation", classes=["ball", "corner"])
    assert (named.classes, objections_to(named)) == (["background", "ball", "corner"], {})


def test_a_transform_moves_the_mask_with_its_image(manifest):
    flipped = ImageDataModule(manifest, task="segmentation", train_transform=v2.RandomHorizontalFlip(1.0))
    images, masks = next(iter(flipped.train_dataloader()))
    assert torch.equal(images[:, 0] > 0.55, masks.bool())
    with pytest.raises(UsageError, match="takes the image and its mask"):
        next(iter(ImageDataModule(manifest, task="segmentation", train_transform=lambda x: x).train_dataloader()))


@pytest.mark.parametrize(("cell", "wanted"), [("41.5", 41.5), ('"41,5"', 41.5), ("−3", -3), ("1e3", 1000)])
def test_numbers_as_spreadsheets_write_them(manifest, cell, wanted):
    Path(manifest).write_text(f"path,age\nimages/0.png,{cell}\nimages/1.png,7\n")
    assert read_images(manifest, task="regression", columns={"label": "age"}).labels.tolist() == [wanted, 7]


@pytest.mark.parametrize("cell", ["", "41 years", "nan", "inf", '"1,200"'])
def test_a_cell_that_is_no_clear_number_is_refused_with_its_line(manifest, cell):
    Path(manifest).write_text(f"path,age\nimages/0.png,7\nimages/1.png,{cell}\n")
    with pytest.raises(UsageError, match=r"[Ll]ine 3"):
        read_images(manifest, task="regression", columns={"label": "age"})


@pytest.mark.parametrize("sides", [(9, 30), (5, 3), (8, 8), (11, 6, 17)])
def test_a_sliding_window_puts_every_pixel_back_in_its_place(sides):
    images, patch = torch.rand(2, 3, *sides), [8] * len(sides)
    torch.testing.assert_close(by_windows(lambda part: 2 * part, images, patch), 2 * images)


def test_a_patch_keeps_its_mask():
    image = torch.rand(1, 20, 30, 10)
    for _ in range(20):
        part, mask = random_patch(image, (image[0] > 0.99).long(), (8, 8, 10))
        assert (part.shape, torch.equal(part[0] > 0.99, mask.bool())) == ((1, 8, 8, 10), True)


@pytest.mark.parametrize("odd", ["no palette", "both values"])
def test_one_mask_cannot_change_what_the_others_mean(manifest, odd):
    for n in range(8):
        ball = shapes.ball((24, 32), n)[1]
        (
            with_palette(two_structures(n)) if odd == "no palette" else Image.fromarray(ball * (255 if n % 2 else 1))
        ).save(f"data/masks/{n}.png")
    assert len(read_images(manifest, task="segmentation").classes) == 2 + (odd == "no palette")
    last = COLOURS[two_structures(7)] if odd == "no palette" else np.array([0, 1, 255], np.uint8)[two_structures(7)]
    Image.fromarray(last).save("data/masks/7.png")
    with pytest.raises(UsageError, match="--classes"):
        read_images(manifest, task="segmentation")


def test_predicted_masks_read_back_as_they_were_written(manifest):
    wanted = [two_structures(n) if n % 2 else shapes.ball((24, 32), n)[1] for n in range(8)]
    for n, mask in enumerate(wanted):
        _save_picture(mask, Path(f"data/masks/{n}.png"))
    assert np.array_equal(read_images(manifest, task="segmentation").targets(range(8)), wanted)
