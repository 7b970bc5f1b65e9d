"""Whole patients as the unit of privacy, and the statement that says so."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from dpsgd.sums import stepping
from lightning.pytorch.callbacks import ModelCheckpoint
from support import Net, assert_noise_level, bars, loader, points, trainer, write_folders
from torch import nn
from torch.utils import data

from lightning_wgt import ImageDataModule, Notice, UsageError, read_images
from lightning_wgt.callbacks import DPSGD


def linear():
    return Net(nn.Sequential(nn.Flatten(), nn.Linear(144, 2)))


def manifest(folder, images_of_a_patient=3):
    files = sorted(write_folders(folder, bars((60, 60))).rglob("*.png"))
    patients = [n // images_of_a_patient for n in range(120)]
    rows = [f"{file},{file.parent.name},p{n},s{int(n % 4 == 0)}" for file, n in zip(files, patients, strict=True)]
    (folder / "list.csv").write_text("\n".join(["path,label,patient,site", *rows]))
    return folder / "list.csv"


def sampling_rates():
    lines = [line for file in Path().rglob("*.jsonl") for line in file.read_text().splitlines()[1:]]
    return Counter(json.loads(line)["event"]["sampling_rate"] for line in lines)


@pytest.mark.slow
def test_patients_are_sampled_whole_up_to_a_limit_and_the_noise_is_divided_by_their_number():
    def step(module, numbers):
        calls.append(numbers.tolist())
        return 0 * module.network.weight.sum()

    def keep(self, optimizer):
        noise.append(self.network.weight.grad.clone())

    sizes = [40, *[1, 2, 5] * 13]
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(40), sizes))
    calls, noise, private = [], [], DPSGD(2.0, groups=groups, public_size=40)
    trainer(max_epochs=10, callbacks=[private]).fit(
        stepping(step, nn.Linear(10, 10), on_before_optimizer_step=keep), loader([(n,) for n in range(len(groups))], 10)
    )
    assert sampling_rates() == {0.25: 40}
    assert all(len(set(groups[c])) == 1 and len(set(c)) == len(c) == min(sizes[groups[c[0]]], 16) for c in calls)
    assert 340 < len(calls) < 460
    assert len({number for call in calls if len(call) == 16 for number in call}) > 30
    assert_noise_level(torch.stack(noise), private.state_dict()["plans"][0]["noise_multiplier"] / 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda images: loader(images, 10),
        lambda images: loader(data.Subset(images, range(119, -1, -1)), 10),
        lambda images: loader(images, 10, sampler=data.SubsetRandomSampler(range(1, 120))),
        lambda images: loader(images.subset(range(0, 120, 2)) + images.subset(range(1, 120, 2)), 10),
        lambda images: ImageDataModule(images, 10, val_fraction=0, test_fraction=0, train_transform=torch.clone),
    ],
)
def test_a_manifest_s_patients_need_no_argument(tmp_path, wrap):
    private = DPSGD(2.0, public_size=40)
    trainer(max_epochs=1, callbacks=[private]).fit(linear(), wrap(read_images(manifest(tmp_path))))
    assert sampling_rates() == {0.25: 4}
    assert "all images of one patient" in private.statement


class Reversed(data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[-1 - index]


def test_patients_that_cannot_be_matched_to_records_are_refused(tmp_path):
    images = read_images(manifest(tmp_path))
    for records, groups, words in (
        (Reversed(images), None, "nothing tells whose"),
        (images + bars((3, 3)), None, "nothing tells whose"),
        (images, [1, 2], "has 120"),
    ):
        with pytest.raises(UsageError, match=words):
            trainer(max_epochs=1, callbacks=[DPSGD(2.0, groups=groups)]).fit(linear(), loader(records))
    for groups in ("patient", [1, None], [1.0, np.nan], {0: "a"}, str, ["a", ""]):
        with pytest.raises(UsageError, match="groups"):
            DPSGD(2.0, groups=groups)
    assert not sampling_rates()


def test_a_run_cannot_be_resumed_with_another_unit():
    def fit(groups, **options):
        callbacks = [DPSGD(2.0, groups=groups), ModelCheckpoint(".", "saved")]
        trainer(max_epochs=1 + len(options), callbacks=callbacks, enable_checkpointing=True).fit(
            Net(), loader(), **options
        )

    fit(None)
    with pytest.raises(UsageError, match="the patients"):
        fit(torch.arange(64), ckpt_path="saved.ckpt")


def test_the_statement_gives_the_budget_the_unit_and_what_was_read_off_the_files(tmp_path):
    folder, private = write_folders(tmp_path / "scans", bars()), DPSGD(1.5, 1e-6)
    assert private.statement.startswith("Training has not begun")
    with pytest.warns(Notice, match="Read off the private files, and treated as public: the class names"):
        trainer(max_steps=1, callbacks=[private]).fit(linear(), ImageDataModule(folder, size=12, channels=1))
    for words in ("ε = 1.5, δ = 1e-06", "removing one image", "number of images", "private files: the class names."):
        assert words in private.statement
    assert not any(words in private.statement for words in ("not begun", "site", "resumed"))
    loaded = DPSGD(1.5, 1e-6)
    loaded.load_state_dict(private.state_dict())
    assert loaded.statement == private.statement
    assert "one patient" in DPSGD(1.0, groups=[1]).statement
    assert DPSGD(1.0, insecure_seed=0).statement.startswith("NOT PRIVATE")


@pytest.mark.slow
@pytest.mark.parametrize("size", [48, 80], ids=["shorter epochs", "longer epochs"])
def test_the_statement_names_earlier_training_without_privacy(size):
    first, private = trainer(max_epochs=1), DPSGD(1.0, public_size=size)
    first.fit(Net(), loader())
    first.save_checkpoint("plain.ckpt")
    trainer(max_epochs=2, callbacks=[private]).fit(Net(), loader(points(seed=1)), ckpt_path="plain.ckpt")
    assert "does not cover the earlier training" in private.statement


def test_the_statement_of_a_checkpoint_is_that_of_its_own_run():
    fitting = trainer(max_steps=1, callbacks=[DPSGD(8.0)])
    fitting.fit(Net(), loader())
    fitting.save_checkpoint("saved.ckpt")
    later = DPSGD(0.5)
    with pytest.raises(UsageError, match="cannot change"):
        trainer(max_steps=2, callbacks=[later]).fit(Net(), loader(), ckpt_path="saved.ckpt")
    assert "ε = 8," in later.statement
