from pathlib import Path

import numpy as np
import pytest
from layouts import save
from PIL import Image
from support import bars, write_folders

from lightning_wgt import UsageError, read_images
from lightning_wgt.cli.config_files import read_config
from lightning_wgt.cli.main import main
from lightning_wgt.data.inspection import LIST, SHEET


def test_it_lists_all_that_is_wrong_and_spends_nothing(tmp_path, capsys):
    images = bars((3, 2))
    images.classes = ["$\\frac{$ 图", "\x1b[2Jred"]
    train = write_folders(tmp_path / "data/train", images) / images.classes[0]
    write_folders(tmp_path / "data/test", images.subset([0]))
    for number in range(25):
        (train / f"note{number}.txt").write_text("text")
    for name in ("half.jpg", "empty.png"):
        (train / name).write_bytes(b"\xff\xd8")
    Image.new("RGB", (9, 7)).save(train / "other.png")
    assert main(["inspect", "--data", str(tmp_path / "data")]) == 0
    printed = capsys.readouterr().out
    assert "25 × not an image" in printed
    assert Path(LIST).read_text().count(": not an image") == 25
    for words in (
        "train: 6 images",
        "half.jpg",
        "empty.png",
        "7×9 colour: 1",
        "1 identical",
        "--size",
        "\\x1b[2Jred: 2",
    ):
        assert words in printed
    assert "\x1b" not in printed
    assert {file.name for file in Path().iterdir()} == {SHEET, LIST}
    assert Image.open(SHEET).width > 900


def test_many_sizes_take_a_few_lines(capsys):
    for number in range(200):
        save(Path(f"data/class{number % 2}/{number}.png"), number, size=(10 + number, 12))
    assert main(["inspect", "--data", "data"]) == 0
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 25
    assert all(words in printed for words in ("train: 200 images", "195 other forms: 195", "--size"))


def test_a_good_manifest_is_ready(tmp_path, capsys):
    root = write_folders(tmp_path / "data", bars((1, 1)))
    (root / "list.csv").write_text("path,label,patient,site\nclass0/0000.png,a,1,north\nclass1/0001.png,b,2,north\n")
    assert main(["inspect", "--data", str(root / "list.csv"), "--out", "sheets", "--classes", "a,b"]) == 0
    printed = capsys.readouterr().out
    assert "train: 2 images, 2 patients, 1 sites" in printed
    assert "Ready for training" in printed
    assert not Path("sheets", SHEET).stat().st_mode & 0o077
    assert main(["inspect", "--data", "nowhere"]) == 2


def test_every_missing_file_of_a_manifest_is_listed(tmp_path, capsys):
    root = write_folders(tmp_path / "data", bars((1, 1)))
    (root / "list.csv").write_text("image_name,target\nlost.png,a\nclass0/0000.png,a\ngone.png,b\nclass1/0001.png,b\n")
    assert main(["inspect", "--data", str(root / "list.csv")]) == 0
    printed = capsys.readouterr().out
    assert all(
        words in printed for words in ("train: 2 images", "names lost.png", "names gone.png", "repair or remove")
    )
    with pytest.raises(UsageError, match=r"Line 2 .* names lost\.png.* all 2 such"):
        read_images(root / "list.csv")


def test_it_takes_the_reading_keys_of_another_command_s_config_and_keeps_commas_in_names(tmp_path, capsys):
    np.savez("scans.npz", train_images=np.eye(3, dtype=np.uint8).reshape(3, 1, 3), train_labels=[0, 1, 1])
    Path("run.yaml").write_text('data: scans.npz\nepsilon: 1\nout: release\nclasses: ["normal, benign", no]\n')
    assert main(["inspect", "--config", "run.yaml"]) == 0
    assert "  normal, benign: 1\n  no: 2\n" in capsys.readouterr().out
    assert not Path("release").exists()
    assert read_config("run.yaml")["classes"] == ["normal, benign", "no"]
